"""Widgets that several pages use."""

import json
import os
import threading
from collections.abc import Callable
from dataclasses import replace

import streamlit as st

from dafl_core.config.run_config import RunConfig
from dafl_core.config.specs import FACTORIES_VARIABLE, is_factory
from dafl_core.errors import DaflError
from dafl_core.jobs.launcher import launch_run
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.queries import filter_valid_runs, list_recent_runs
from dafl_core.storage.run import Run
from pages.shared.device_setting import get_device
from pages.shared.layout import PageContext
from pages.shared.settings import bind_setting, get_settings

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
    config = replace(config, device=get_device())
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
