"""Widgets that several pages use."""

import json
import os
import threading
from collections.abc import Callable
from functools import partial

import streamlit as st

from dafl_core.config.run_config import RunConfig
from dafl_core.config.specs import FACTORIES_VARIABLE, is_factory
from dafl_core.errors import DaflError
from dafl_core.jobs.launcher import launch_run
from dafl_core.jobs.model_files import get_model_bytes
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.report import render_report
from dafl_core.storage.queries import filter_valid_runs, list_recent_runs
from dafl_core.storage.run import ModelFile, Run
from pages.shared.layout import PageContext
from pages.shared.settings import bind_setting, get_settings

_STUDENT_FILES = {
    "onnx": ModelFile.STUDENT_ONNX,
    "safetensors": ModelFile.STUDENT_WEIGHTS,
    "pt2": ModelFile.STUDENT_PT2,
}
_WEIGHT_STOPS = {
    "alpha": (0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0),  # logarithmic
    "beta": tuple(index / 2 for index in range(41)),
    "onehot": tuple(index / 20 for index in range(41)),
}
_launch_lock = threading.Lock()


def render_weight_slider(
    name: str,
    translate: Translator,
    *,
    on_change: Callable[[], None] = lambda: None,
    disabled: bool = False,
) -> float:
    """One value for all pages. A value from a run or a link is added to the slider's stops."""
    weight = st.select_slider(
        translate(f"distil.{name}"),
        sorted({*_WEIGHT_STOPS[name], get_settings()[name]}),
        get_settings()[name],
        format_func=lambda value: f"{value:.12g}",
        disabled=disabled,
        **bind_setting(name, on_change),
    )
    return float(weight)


def get_allowed_factories() -> list[str]:
    """The factories that were named with `dafl dashboard --arch`."""
    return list(json.loads(os.environ.get(FACTORIES_VARIABLE, "[]")))


def check_factories_allowed(config: RunConfig, translate: Translator) -> None:
    """A config from a browser or a stored run may name only the command line's factories."""
    for value in (config.arch, config.student):
        if is_factory(value) and value not in get_allowed_factories():
            raise DaflError(translate("model.no_code", factory=value))


def start_run(page: PageContext, config: RunConfig, parent: Run | None = None) -> None:
    """Opens an identical run instead if one is active, so that a double click starts one run."""
    check_factories_allowed(config, page.translate)
    request = config.with_absolute_paths(), parent.id if parent else None
    # The second click's script can start in a new thread before the first one's has ended.
    with _launch_lock:
        identical_runs = filter_valid_runs(
            list_recent_runs(page.store),
            lambda run: (
                (run.config, run.parent_id) == request
                and run.status.state.is_active
                and not run.is_stop_requested()
            ),
        )
        run = identical_runs[0] if identical_runs else launch_run(page.store, config, parent)
    page.open_run(run)


def render_download_buttons(page: PageContext) -> None:
    """Each file is created when its button is clicked."""
    run, translate = page.run, page.translate
    render_button = partial(st.download_button, icon=":material/download:", on_click="ignore")
    render_button(
        translate("download.report"),
        lambda: render_report(page.store, run, translate),
        f"dafl-{run.id}.html",
        "text/html",
    )
    for format_name, model_file in _STUDENT_FILES.items():
        if run.can_export_file(model_file):
            stored_file = run.student_graph_file if format_name == "onnx" else model_file
            get_content = partial(get_model_bytes, run, stored_file)
            render_button(
                translate(f"download.{format_name}"),
                get_content,
                model_file.value,
                "application/octet-stream",
            )
