"""Your model: configure a teacher, validate it, distil it, and download the student."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import streamlit as st

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.jobs.export_formats import format_pt2_snippet
from dafl_core.jobs.launcher import estimate_in_worker, evaluate_in_worker
from dafl_core.reporting import html, model_views, run_views
from dafl_core.storage.run import ModelFile, Run
from pages.forms.model_form import FIELD_NAMES, ModelForm
from pages.shared import widgets
from pages.shared.fields import get_field_label
from pages.shared.layout import PageContext, render_page
from pages.shared.navigation import create_page
from pages.shared.rendering import FieldErrors, render_caption, render_html, render_warning


@contextmanager
def display_form_errors(page: PageContext, errors: FieldErrors) -> Iterator[None]:
    """The control of an error may be out of view, so its name also appears at the button."""
    with errors.display_errors():
        try:
            yield
        except DaflError as error:
            if (name := error.message.field) and name in FIELD_NAMES:
                label = get_field_label(name, page.translate)
                render_warning(page.translate("model.see_field", label=label))
            raise


def render_start_controls(
    page: PageContext, form_values: dict[str, object], errors: FieldErrors
) -> None:
    """Start is enabled only for validated `form_values`, so invalid input creates no run."""
    translate = page.translate
    buttons = st.container(horizontal=True)
    if buttons.button(translate("model.check"), icon=":material/fact_check:"):
        st.session_state.pop("validation", None)
        with display_form_errors(page, errors), st.spinner(translate("model.checking")):
            if "teacher" not in form_values:
                raise DaflError(translate("model.need_teacher"), field="teacher")
            config = RunConfig.from_mapping(form_values).with_absolute_paths()
            widgets.check_factories_allowed(config, translate)
            estimate = estimate_in_worker(page.store, config)
            config = replace(config, seconds=estimate.budget_seconds)
            st.session_state["validation"] = form_values, config, estimate
    validated_values, config, estimate = st.session_state.get("validation", (None, None, None))
    is_validated = validated_values == form_values
    is_start_clicked = buttons.button(
        translate("model.start"),
        type="primary",
        icon=":material/play_arrow:",
        disabled=not is_validated,
    )
    # A click can arrive together with the edit that disables the button.
    if is_validated:
        if is_start_clicked:
            with display_form_errors(page, errors):
                widgets.start_run(page, config)
        render_html(*model_views.build_estimate(estimate, translate))


def is_deleted_path(value: object) -> bool:
    """A stored config holds absolute paths; any other value is a name."""
    return isinstance(value, str) and os.path.isabs(value) and not os.path.exists(value)


def create_resume_config(run: Run, form_values: dict[str, object]) -> RunConfig:
    """The run holds its teacher and class names, so only the labeled images are read again."""
    overrides: dict[str, object] = {
        "arch": run.config.arch,
        "student": run.config.student,
    }
    if is_deleted_path(run.config.eval):
        overrides["eval"] = "none"
    overrides |= {name: form_values[name] for name in ("eval", "seconds") if name in form_values}
    if is_deleted_path(path := overrides.get("eval")):
        raise DaflError(t"--eval: {path} does not exist.")
    return run.config.with_resume_overrides(overrides)


def render_run_actions(
    page: PageContext, form_values: dict[str, object], errors: FieldErrors
) -> None:
    run, translate = page.run, page.translate
    seconds = form_values.get("seconds", run.config.budget_seconds)
    with st.container(horizontal=True):
        is_evaluate_clicked = st.button(translate("model.evaluate"))
        is_continue_clicked = st.button(
            translate("model.continue", seconds=seconds)
            if seconds
            else translate("model.continue_steps", steps=run.config.steps),
            key="continue",
        )
    if is_evaluate_clicked:
        with display_form_errors(page, errors), st.spinner(translate("model.evaluating")):
            if "eval" not in form_values:
                raise DaflError(translate("model.need_images"), field="eval")
            evaluate_in_worker(page.store, run, str(form_values["eval"]))
            st.rerun()  # the summary, the warnings and the table show the stored evaluation
    if is_continue_clicked:
        with display_form_errors(page, errors):
            widgets.check_factories_allowed(run.config, translate)
            widgets.start_run(page, create_resume_config(run, form_values), parent=run)
    if "eval" not in form_values and is_deleted_path(run.config.eval):
        render_caption(translate("model.images_deleted"))


def render_result(page: PageContext, form_values: dict[str, object], errors: FieldErrors) -> None:
    run, translate = page.run, page.translate
    render_html(
        html.build_panel(
            translate("model.step_result"),
            run_views.format_run_summary(run, translate),
            html.build_container("note", *run_views.build_run_details(run, translate)),
        ),
        *run_views.build_run_warnings(run, translate),
    )
    if page.state.is_active:
        page.render_live_view_link()
        page.poll_state()
    elif run.has_started and run.has_model_file(ModelFile.STUDENT_WEIGHTS):
        if evaluations := run.list_evaluations():
            render_html(run_views.build_evaluations_table(evaluations, translate))
        # Before the actions, so that the downloads stay while one runs or after it fails.
        with st.container(horizontal=True):
            widgets.render_download_buttons(page)
        st.page_link(
            create_page("deploy"),
            label=translate("model.open_deploy"),
            icon=":material/rocket_launch:",
            query_params=page.get_query_params(),
        )
        render_run_actions(page, form_values, errors)
        if run.can_export_file(ModelFile.STUDENT_PT2):
            render_caption(translate("model.lines"))
            st.code(format_pt2_snippet(run, ModelFile.STUDENT_PT2.value))


with render_page("your_model") as page:
    render_html(
        html.build_headline(page.translate("model.headline"), page.translate("model.safety"))
    )
    errors = FieldErrors()
    form_values = ModelForm(page, errors).render()
    render_start_controls(page, form_values, errors)
    if not page.run.is_recorded:
        st.divider()
        render_result(page, form_values, errors)
