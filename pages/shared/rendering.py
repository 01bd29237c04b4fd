"""Renders HTML and figures. Users' text goes through these functions, never through Markdown."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import streamlit as st
from markupsafe import Markup
from streamlit.delta_generator import DeltaGenerator

from dafl_core.errors import DaflError, Message, describe_os_error
from dafl_core.reporting import html
from dafl_core.reporting.i18n import LANGUAGES, Translator

_REPLACE_CONTENT_SCRIPT = """
export default ({ data, parentElement }) => {
  parentElement.querySelector("div").innerHTML = data;
};
"""


def get_translator() -> Translator:
    """For the URL's language, or else the browser's."""
    language = st.query_params.get("lang") or (st.context.locale or "")[:2]
    return Translator(language if language in LANGUAGES else "en")


def render_html(*elements: Markup) -> None:
    st.html(str(html.build_container("stack", *elements)))


def render_svg_html(key: str, *elements: Markup) -> None:
    """For HTML with SVG, which `st.html` strips. The content changes in place, in one paint."""
    component = st.components.v2.component(
        "charts", html="<div></div>", js=_REPLACE_CONTENT_SCRIPT, isolate_styles=False
    )
    component(key=key, data=str(html.build_container("stack", *elements)))


def render_warning(text: str) -> None:
    render_html(html.build_notice(text, warning=True))


@contextmanager
def display_user_errors() -> Iterator[None]:
    """Renders a DaflError or an OSError as a warning. Each `st.fragment` needs its own."""
    with FieldErrors().display_errors():
        yield


class FieldErrors:
    """Renders an error under the control of its `field`."""

    def __init__(self) -> None:
        self._placeholders: dict[str | None, DeltaGenerator] = {}

    def add_placeholder(self, *fields: str | None) -> None:
        """Call it right after the control of `fields`. The field None receives all other errors."""
        self._placeholders |= dict.fromkeys(fields, st.empty())

    @contextmanager
    def display_errors(self) -> Iterator[None]:
        """Catches a DaflError or an OSError. Without a placeholder, it is rendered in place."""
        try:
            yield
        except DaflError as error:
            self.render_message(error.message)
        except OSError as error:
            self.render_message(describe_os_error(error))

    def render_message(self, message: Message) -> None:
        placeholder = self._placeholders.get(message.field, self._placeholders.get(None))
        with placeholder or nullcontext():
            render_warning(get_translator().format_message(message))


def render_caption(text: str) -> None:
    render_html(html.build_container("note", text))


def render_figure(figure: Any) -> None:
    st.plotly_chart(figure, config={"displayModeBar": False})
