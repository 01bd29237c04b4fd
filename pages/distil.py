"""Distil: set α and β, start a run, watch it and steer it."""

from collections.abc import Callable
from copy import replace
from functools import partial

import streamlit as st
from msgspec.structs import asdict

from dafl_core.config.presets import PRESETS
from dafl_core.config.run_config import RunConfig
from dafl_core.data.downloads import download_split, get_missing_test_set
from dafl_core.reporting import html, run_views, weight_views
from dafl_core.reporting.live_view import build_live_view, build_progress
from dafl_core.reporting.preview_views import build_preview_panel
from dafl_core.reporting.weight_effects import format_weight_effects
from dafl_core.storage.control import read_control, request_step, update_control
from dafl_core.storage.queries import filter_valid_runs, find_previous_run, list_recent_runs
from dafl_core.storage.run import Run
from dafl_core.storage.schema import LossWeights, State
from pages.shared import settings, widgets
from pages.shared.layout import PageContext, render_page
from pages.shared.rendering import display_user_errors, render_html, render_svg_html
from pages.shared.settings_form import render_settings_form


def get_requested_weights(run: Run) -> LossWeights:
    return read_control(run).weights or run.get_current_weights()


def steer_run(run: Run, name: str) -> None:
    """Sends only the weight that was moved: another tab may have changed the others."""
    weights = replace(get_requested_weights(run), **{name: settings.get_settings()[name]})
    update_control(run, weights=weights)


def render_presets(page: PageContext) -> None:
    with st.container(key="presets"):
        for name, preset in PRESETS.items():
            st.button(
                page.translate(f"distil.preset_{name}"),
                key=f"preset_{name}",
                on_click=settings.apply_preset,
                args=(preset,),
                width="stretch",
                disabled=page.state.is_active,
            )


def render_weight_sliders(page: PageContext, config: RunConfig) -> None:
    """While the selected run is active, they show and change its weights."""
    run, is_active = page.run, page.state.is_active
    if is_active:
        settings.get_settings().update(asdict(get_requested_weights(run)))
    source = (run.config if is_active else config).requested_recipe.source
    for name in weight_views.WEIGHT_NAMES:
        widgets.render_weight_slider(
            name,
            page.translate,
            on_change=partial(steer_run, run, name) if is_active else lambda: None,
            disabled=not source.uses_generator,
        )


def render_start_button(page: PageContext, config: RunConfig) -> bool:
    translate = page.translate
    budget = f"{config.seconds or 0:g} {translate('live.seconds')}"
    if config.steps:
        budget = run_views.format_step_count(config.steps, translate)
    return st.button(
        translate("distil.start", recipe=config.recipe, budget=budget),
        key="start",
        type="primary",
        icon=":material/play_arrow:",
        width="stretch",
        disabled=page.state.is_active,
    )


def render_download_offer(page: PageContext, config: RunConfig) -> None:
    """For a bundled teacher whose labeled images do not ship with the package."""
    translate, directory = page.translate, page.store.downloads_directory
    if (name := get_missing_test_set(config, directory)) and st.button(
        translate("distil.download", name=name),
        key="download_test_set",
        help=translate("distil.download_help"),
        icon=":material/download:",
        width="stretch",
    ):
        with display_user_errors():
            with st.spinner(translate("distil.downloading", name=name), show_time=True):
                download_split(directory, name, "test")
            st.rerun()


def render_preview(page: PageContext, config: RunConfig) -> None:
    translate, run = page.translate, page.run
    if not page.state.is_active:
        preview = build_preview_panel(config, translate)
    elif run.config.requested_recipe.source.uses_generator:
        weights = weight_views.format_weights(get_requested_weights(run), translate)
        preview = html.build_notice(translate("distil.steering", weights=weights))
    else:
        preview = build_preview_panel(run.config, translate)
    render_svg_html("preview", preview)


def render_run_controls(page: PageContext) -> None:
    """Pause and Resume are separate buttons, so that a double click does not undo itself."""
    run, is_paused = page.run, read_control(page.run).is_paused
    buttons: dict[str, tuple[str, Callable[[], None], bool]] = {
        "pause": ("pause", partial(update_control, run, is_paused=True), is_paused),
        "step": ("skip_next", partial(request_step, run), page.state != State.RUNNING),
        "resume": ("play_arrow", partial(update_control, run, is_paused=False), not is_paused),
        "stop": ("stop", run.request_stop, False),
    }
    with st.container(horizontal=True, gap="xsmall"):
        for name, (icon, on_click, is_disabled) in buttons.items():
            st.button(
                page.translate(f"distil.{name}"),
                key=name,
                icon=f":material/{icon}:",
                on_click=on_click,
                disabled=is_disabled,
            )
        if page.state == State.QUEUED:
            running_runs = filter_valid_runs(
                list_recent_runs(page.store), lambda other: other.status.state == State.RUNNING
            )
            if running_runs:
                page.render_live_view_link(running_runs[0], "distil.running_run")


def render_live_view(page: PageContext) -> None:
    run, translate = page.run, page.translate
    previous_run = find_previous_run(page.store, run)
    notices = run_views.build_run_warnings(run, translate)
    if effects := format_weight_effects(run, previous_run, translate):
        notices.insert(0, html.build_notice(effects))

    @st.fragment(run_every=0.7 if page.state.is_active else None)
    def render_fragment() -> None:
        page.rerun_if_state_changed()
        with display_user_errors():
            progress = build_progress(run, translate)
            live_view = build_live_view(run, previous_run, translate)
            notes = run_views.build_run_notes(run, translate)
            render_svg_html("live", *notices, progress, live_view, *notes)

    render_fragment()


with render_page("distil") as page:
    run, translate = page.run, page.translate
    title = (
        translate("distil.invitation")
        if run.is_recorded
        else run_views.format_run_summary(run, translate)
    )
    render_html(
        html.build_container(
            "distil-head", html.build_headline(title, *run_views.build_run_details(run, translate))
        )
    )
    left, right = st.columns([1, 2], gap="medium")
    render_settings_form(page)
    config = settings.create_config(run)

    with left, st.container(key="controls", gap="xsmall"):
        render_presets(page)
        render_weight_sliders(page, config)
        is_start_clicked = render_start_button(page, config)
        start_container = st.container()
        with start_container:
            render_download_offer(page, config)
        render_preview(page, config)

    with right, st.container(gap="xsmall"):
        with st.container():
            if page.state.is_active:
                render_run_controls(page)
        render_live_view(page)

    if is_start_clicked:
        with start_container, display_user_errors():
            widgets.start_run(page, config)
