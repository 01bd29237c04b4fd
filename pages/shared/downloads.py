"""Download buttons for a run's report and for the files that `dafl export` writes."""

import logging
from collections.abc import Collection
from copy import replace
from functools import partial
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from dafl_core.config.choices import INTERFACES, RUNTIME_NAMES, RUNTIMES
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.jobs.export_formats import ExportOptions
from dafl_core.reporting import file_views, html, run_views
from dafl_core.reporting.report import render_report
from dafl_core.storage.run import ModelFile, Run
from pages.shared import file_cache
from pages.shared.fields import get_field_label
from pages.shared.file_cache import FileDescription
from pages.shared.layout import PageContext
from pages.shared.rendering import render_caption, render_html, render_warning

# By key of FILE_CREATORS.
_STUDENT_FILES = {
    "onnx": ModelFile.STUDENT_ONNX,
    "safetensors": ModelFile.STUDENT_WEIGHTS,
    "torch": ModelFile.STUDENT_PT2,
}
_ICON = ":material/download:"


def _remove_user_error_traceback(record: logging.LogRecord) -> bool:
    """Streamlit logs a download's exception, such as that of a run that has just been deleted."""
    cause = record.exc_info[1].__cause__ if record.exc_info and record.exc_info[1] else None
    if isinstance(cause, DaflError | OSError):
        record.msg, record.args, record.exc_info = "A download failed: %s", (cause,), None
    return True


logging.getLogger("streamlit.runtime.backend_operation_handler").addFilter(
    _remove_user_error_traceback
)


def render_onnx_options(page: PageContext, options: ExportOptions) -> ExportOptions:
    """`options` with the chosen interface and runtime, each of which is None if it is the default.

    The choices are kept for each run, across pages.
    """
    run, translate = page.run, page.translate
    with st.spinner(translate("download.creating")):
        defaults = {
            "interface": file_cache.get_default_interface(run),
            "runtime": run.config.runtime,
        }
    values: dict[str, Any] = {}
    with st.container(horizontal=True, gap="xsmall"):
        for name, choices in (("interface", INTERFACES), ("runtime", RUNTIMES)):
            value = st.selectbox(
                get_field_label(name, translate),
                choices,
                choices.index(defaults[name]),
                lambda choice: RUNTIME_NAMES.get(choice, choice),
                key=f"{name}-{run.id}",
                help=translate(f"download.help_{name}"),
                persist_state="session",
                width=140,
            )
            values[name] = None if value == defaults[name] else value
    return replace(options, **values)


def get_interface_name(run: Run, options: ExportOptions) -> str:
    return options.interface or file_cache.get_default_interface(run)


def format_onnx_file_name(stem: str, options: ExportOptions) -> str:
    """Names each choice that is not the default, so that two downloads can be told apart."""
    return ".".join(filter(None, [stem, options.interface, options.runtime, "onnx"]))


def render_file_button(
    page: PageContext,
    format_name: str,
    options: ExportOptions,
    label: str,
    file_name: str,
    **button_arguments: Any,
) -> FileDescription:
    """The button is disabled while its file is being created, and if that fails."""
    run, placeholder = page.run, st.empty()
    request, request_key = (run.id, options), f"requested_{format_name}_file"
    if st.session_state.get(request_key) != request:
        # Until it is replaced, the previous button would download the previous choice.
        placeholder.button(label, key=f"pending_{format_name}", icon=_ICON, disabled=True)
    with st.spinner(page.translate("download.creating"), show_time=True):
        description = file_cache.describe_file(run, format_name, options)
    st.session_state[request_key] = request
    placeholder.download_button(
        label,
        lambda: file_cache.get_file(run, format_name, options).content,
        file_name,
        "application/octet-stream",
        icon=_ICON,
        on_click="ignore",
        disabled=description.error is not None,
        **button_arguments,
    )
    return description


def render_file_warnings(page: PageContext, descriptions: Collection[FileDescription]) -> None:
    """Omits the run's own warnings, which the page has already."""
    errors = [item.error for item in descriptions if item.error]
    displayed = run_views.list_run_messages(page.run)
    warnings = [text for item in descriptions for text in item.warnings if text not in displayed]
    for message in dict.fromkeys(errors + warnings):
        render_warning(page.translate.format_message(message))
    if errors:
        st.button(page.translate("download.retry"), on_click=file_cache.clear_descriptions)


def render_onnx_contract(
    page: PageContext, description: FileDescription, options: ExportOptions
) -> None:
    if description.contract is None:
        return
    run, translate = page.run, page.translate
    notes = [translate(f"download.{get_interface_name(run, options)}")]
    runtime = options.runtime or run.config.runtime
    if {runtime, run.config.runtime} != {RunConfig.runtime}:
        notes.append(translate("download.unmeasured", runtime=runtime, name=RUNTIME_NAMES[runtime]))
    render_html(
        html.build_container(
            "panel",
            file_views.build_contract(description.contract, translate),
            html.build_container("note", " ".join(notes)),
        )
    )


def is_export_requested(run: Run) -> bool:
    return f"export_requested-{run.id}" in st.session_state


def render_export_button(page: PageContext) -> None:
    """For a run whose graphs are not stored. Exporting them takes seconds."""
    request = {f"export_requested-{page.run.id}": True}
    st.button(page.translate("download.export"), on_click=partial(st.session_state.update, request))


def render_run_downloads(
    page: PageContext, button_row: DeltaGenerator, *, has_options: bool = False
) -> None:
    """The buttons of the student's files and of the report, and below `button_row` their notes.

    `has_options` adds the ONNX file's choices and its contract.
    """
    run, translate = page.run, page.translate
    format_names = _list_available_formats(run)
    # Exporting a trial's graphs imports torch, which would slow the trials that still run.
    missing_names = [name for name in format_names if not run.has_model_file(_STUDENT_FILES[name])]
    if is_export_requested(run):
        missing_names = []
    format_names = [name for name in format_names if name not in missing_names]
    options, descriptions = ExportOptions(), {}
    with button_row:
        if has_options and "onnx" in format_names:
            with st.container(width="content"):
                options = render_onnx_options(page, options)
        for name in format_names:
            descriptions[name] = render_file_button(
                page,
                name,
                options if name == "onnx" else ExportOptions(),
                translate(f"download.{name}"),
                format_onnx_file_name("student", options)
                if name == "onnx"
                else _STUDENT_FILES[name].value,
            )
        if missing_names:
            render_export_button(page)
        st.download_button(
            translate("download.report"),
            lambda: render_report(page.store, run, translate),
            f"dafl-{run.id}.html",
            "text/html",
            icon=_ICON,
            on_click="ignore",
        )
    render_file_warnings(page, descriptions.values())
    if has_options and "onnx" in descriptions:
        render_onnx_contract(page, descriptions["onnx"], options)
    if "safetensors" in descriptions:
        _render_weights_note(page)


def _render_weights_note(page: PageContext) -> None:
    """In what the weights differ from the ONNX file, which is the one that was measured."""
    spec, translate = page.run.get_stored_spec("student"), page.translate
    notes = [translate("download.float32_weights")] if spec.precision == "int8" else []
    if spec.resolution != page.run.metadata.input_shape[1:]:
        height, width = spec.resolution
        notes.append(translate("download.resized_weights", height=height, width=width))
    if notes:
        render_caption(" ".join(notes))


def _list_available_formats(run: Run) -> list[str]:
    if not (run.has_started and run.has_model_file(ModelFile.STUDENT_WEIGHTS)):
        return []
    return [name for name, model_file in _STUDENT_FILES.items() if run.can_export_file(model_file)]
