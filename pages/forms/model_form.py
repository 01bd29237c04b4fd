"""Your model's form: the teacher, its input, and the student."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import streamlit as st

from dafl_core.config.run_config import OPTIONS
from dafl_core.errors import DaflError, Message, describe_os_error
from dafl_core.reporting import html
from pages.shared import widgets
from pages.shared.fields import get_field_label
from pages.shared.layout import PageContext
from pages.shared.rendering import FieldErrors, render_caption, render_html, render_warning
from pages.shared.uploads import render_uploader

_INPUT_FIELDS = ("input_shape", "mean", "std", "classes")
_ADVANCED_FIELDS = (
    "resize",
    "crop",
    "interpolation",
    "channel_order",
    "pixel_range",
    "entry",
    "output",
    "task",
    "features",
)
DEPLOYMENT_FIELDS = ("precision", "runtime", "latency_batch", "latency_threads")
_FIELD_NAMES = (
    "teacher",
    "arch",
    *_INPUT_FIELDS,
    *_ADVANCED_FIELDS,
    "eval",
    "student",
    "speedup",
    "max_drop",
    "seconds",
    *DEPLOYMENT_FIELDS,
)


@contextmanager
def display_form_errors(page: PageContext, errors: FieldErrors) -> Iterator[None]:
    """The control of an error may be out of view, so its name also appears at the button."""
    with errors.display_errors():
        try:
            yield
        except DaflError as error:
            if (name := error.message.field) and name in _FIELD_NAMES:
                label = get_field_label(name, page.translate)
                render_warning(page.translate("model.see_field", label=label))
            raise


@dataclass(frozen=True)
class ModelForm:
    """Every value persists for the browser session, across pages and languages."""

    page: PageContext
    errors: FieldErrors

    def render(self) -> dict[str, object]:
        """The RunConfig fields that are not empty."""
        values: dict[str, object] = {}
        steps = {
            "teacher": self._render_teacher_step,
            "input": self._render_input_step,
            "student": self._render_student_step,
        }
        for column, (name, render_step) in zip(
            st.columns(3, gap="medium"), steps.items(), strict=True
        ):
            with column:
                render_html(html.build_panel(self.page.translate(f"model.step_{name}")))
                values |= render_step()
        return {name: value for name, value in values.items() if value is not None}

    def _render_teacher_step(self) -> dict[str, object]:
        teacher = self._render_path_input("teacher")
        factories = widgets.get_allowed_factories()
        # Only a selectbox whose default is None can be cleared, so the factory is set as its state.
        if factories and not st.session_state.get("has_preselected_factory"):
            st.session_state.update(model_arch=factories[0], has_preselected_factory=True)
        return {"teacher": teacher, "arch": self._render_choice("arch", factories, is_open=True)}

    def _render_input_step(self) -> dict[str, object]:
        values: dict[str, object] = {name: self._render_text(name) for name in _INPUT_FIELDS}
        return values | self._render_expander("model.advanced", _ADVANCED_FIELDS)

    def _render_expander(self, label_key: str, names: tuple[str, ...]) -> dict[str, object]:
        values: dict[str, object] = {}
        with st.expander(self.page.translate(label_key)):
            for name in names:
                choices = OPTIONS[name].choices
                values[name] = (
                    self._render_choice(name, list(map(str, choices)))
                    if choices
                    else self._render_text(name)
                )
        # Outside the expander, which may be collapsed.
        self.errors.add_placeholder(*names)
        return values

    def _render_student_step(self) -> dict[str, object]:
        students = ["half", "0.25", "0.75", *widgets.get_allowed_factories()]
        values: dict[str, object] = {
            "eval": self._render_path_input("eval"),
            "student": self._render_choice("student", students, is_open=True),
            "speedup": self._render_text("speedup"),
            "max_drop": self._render_text("max_drop"),
            "seconds": st.number_input(
                min_value=1.0, value=None, step=10.0, format="%g", **self._get_arguments("seconds")
            ),
        }
        self.errors.add_placeholder("seconds")
        return values | self._render_expander("model.deployment", DEPLOYMENT_FIELDS)

    def _render_path_input(self, name: str) -> str | None:
        """An upload fills in the path, so the path is the only input that counts."""
        translate, state = self.page.translate, st.session_state
        upload_key, error_key = f"uploaded_{name}", f"upload_error_{name}"

        def replace_path(path: str, file_name: str | None) -> None:
            # A new widget, as a value assigned to an existing one is lost in an interrupted rerun.
            state[upload_key] = (state.get(upload_key, (0,))[0] + 1, path, file_name)

        def store_upload(file_name: str, content: bytes) -> None:
            try:
                replace_path(str(self.page.store.save_upload(file_name, content)), file_name)
            except OSError as error:
                state[error_key] = Message(describe_os_error(error), name)

        def get_widget() -> tuple[str, str, str | None]:
            version, default_path, file_name = state.get(upload_key, (0, "", None))
            return f"model_{name}{version or ''}", default_path, file_name

        render_uploader(translate(f"model.upload_{name}"), f"upload_{name}", store_upload)
        key, upload_path, file_name = get_widget()
        is_upload = file_name is not None and state.get(key, upload_path) == upload_path
        is_deleted = is_upload and not os.path.exists(upload_path)
        if is_deleted:
            replace_path("", None)
            key, upload_path, _ = get_widget()
        path = self._render_text(name, key=key, value=upload_path)
        if message := state.pop(error_key, None):
            self.errors.render_message(message)
        elif is_upload:
            message_key = "model.upload_deleted" if is_deleted else "model.uploaded"
            render_caption(translate(message_key, name=file_name))
        return path

    def _render_text(self, name: str, **widget_arguments: Any) -> str | None:
        text: str = st.text_input(**self._get_arguments(name) | widget_arguments)
        self.errors.add_placeholder(name)
        # Windows's "Copy as path" adds quotes around the whole value.
        text = text.strip()
        return (text.strip('"') if text.count('"') == 2 else text) or None

    def _render_choice(self, name: str, choices: list[str], *, is_open: bool = False) -> str | None:
        """With `is_open`, any other text can be typed."""
        value: str | None = st.selectbox(
            options=choices, index=None, accept_new_options=is_open, **self._get_arguments(name)
        )
        self.errors.add_placeholder(name)
        return value

    def _get_arguments(self, name: str) -> dict[str, Any]:
        translate = self.page.translate
        return {
            "label": get_field_label(name, translate),
            "placeholder": translate(f"model.hint_{name}"),
            "help": translate(f"model.help_{name}"),
            "key": f"model_{name}",
            "persist_state": "session",
        }
