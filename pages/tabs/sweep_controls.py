"""Starting, following, stopping and removing a sweep."""

from typing import Any

import streamlit as st

from dafl_core.config.run_config import DEFAULT_SECONDS
from dafl_core.config.sweep_config import SweepConfig
from dafl_core.jobs.launcher import launch_sweep
from dafl_core.reporting import run_views, sweep_views
from dafl_core.storage.queries import get_task_fields
from dafl_core.storage.run_summary import encode_csv, summarize_run
from dafl_core.storage.sweep import Sweep
from pages.shared import deletion, widgets
from pages.shared.device_setting import get_device
from pages.shared.fields import get_field_label
from pages.shared.layout import PageContext
from pages.shared.rendering import (
    FieldErrors,
    display_user_errors,
    render_caption,
    render_html,
    render_warning,
)


def render_start_button(
    page: PageContext, kind: str, form_values: dict[str, Any], errors: FieldErrors
) -> None:
    """The sweep takes its teacher, student and evaluation set from the selected run."""
    translate, config = page.translate, page.run.config
    seconds = st.number_input(
        get_field_label("seconds", translate),
        min_value=0.1,
        value=float(config.budget_seconds or DEFAULT_SECONDS),
        step=5.0,
        format="%g",
    )
    errors.add_placeholder("seconds")
    render_caption(
        translate("sweep.on_teacher", teacher=run_views.format_teacher_name(config.teacher))
    )
    if st.form_submit_button(
        translate("sweep.start"), type="primary", icon=":material/play_arrow:"
    ):
        with errors.display_errors():
            base_values = get_task_fields(config) | {
                "kind": kind,
                "seconds": seconds,
                "device": get_device(),
            }
            _start_sweep(page, SweepConfig.from_mapping(base_values | form_values))


def render_sweep_status(page: PageContext, sweep: Sweep) -> None:
    translate, rendered_status = page.translate, sweep.status
    is_active = rendered_status.state.is_active

    @st.fragment(run_every=1 if is_active else None)
    def render_progress() -> None:
        with display_user_errors():
            status = sweep.status
            if (status.state, status.progress.step) != (
                rendered_status.state,
                rendered_status.progress.step,
            ):
                st.rerun()
            if elements := sweep_views.build_sweep_progress(sweep, translate):
                render_html(*elements)

    # Every button keeps its position, so that a second click on Stop cannot land on Resume.
    with st.container(horizontal=True, horizontal_alignment="right", gap="xsmall"):
        st.button(translate("sweep.stop"), on_click=sweep.request_stop, disabled=not is_active)
        can_resume = not is_active and _has_remaining_trials(sweep)
        is_resume_clicked = st.button(translate("sweep.resume"), disabled=not can_resume)
        st.download_button(
            "CSV",
            lambda: encode_csv(map(summarize_run, sweep.list_runs())),
            f"dafl-{sweep.id}.csv",
            "text/csv",
            icon=":material/download:",
            on_click="ignore",
        )
        st.button(
            translate("sweep.remove"),
            key=f"delete-{sweep.id}",
            disabled=is_active,
            on_click=deletion.get_deletion_state("sweep").request,
            args=(sweep.id,),
        )
    with st.container():
        label = sweep_views.format_sweep_label(sweep, translate)
        deletion.render_confirmation(
            "sweep", sweep.id, label, lambda: page.store.delete_sweep(sweep), translate
        )
        if st.session_state.pop("repeated_sweep", None) == sweep.id:
            render_warning(translate("sweep.already_finished"))
    render_progress()
    if is_resume_clicked and can_resume:
        _start_sweep(page, sweep.config)  # with another device, it would be another sweep


def _has_remaining_trials(sweep: Sweep) -> bool:
    return not sweep.read_trials() or bool(sweep.list_unfinished_indices())


def _start_sweep(page: PageContext, sweep_config: SweepConfig) -> None:
    widgets.check_factories_allowed(sweep_config.base_config, page.translate)
    sweep = page.store.locate_sweep(sweep_config)
    if sweep.exists() and not _has_remaining_trials(sweep):
        st.session_state["repeated_sweep"] = sweep.id
    else:
        launch_sweep(page.store, sweep_config)
    st.query_params["results"] = sweep.id
    st.rerun()
