"""Compare's tabs for sweeps: the α × β grid, and the experiments."""

from typing import Any

import streamlit as st

from dafl_core.config.recipes import RECIPES
from dafl_core.config.sweep_config import EXPERIMENTS, GRID
from dafl_core.reporting import html, sweep_charts, sweep_findings, sweep_views
from dafl_core.reporting.published import PUBLISHED_ACCURACIES
from dafl_core.storage.sweep import Sweep
from dafl_core.storage.sweep_results import (
    SweepResults,
    collect_sweep_results,
    read_recorded_results,
)
from pages.shared.deletion import render_deletion_notices
from pages.shared.fields import get_field_label
from pages.shared.layout import PageContext
from pages.shared.rendering import FieldErrors, render_caption, render_figure, render_html
from pages.shared.url_state import bind_to_query_param
from pages.tabs.sweep_controls import render_start_button, render_sweep_status

_DEFAULT_AXES = {"alpha": "0, 0.1, 1", "beta": "0, 5", "seed": "0, 1"}


def restore_sweep_location(page: PageContext) -> None:
    """Makes Back from a sweep's run return to that sweep.

    `st.switch_page` replaces the query parameters before it leaves, so the history entry has none.
    """
    run_id, sweep_id = st.session_state.get("opened_from_sweep", (None, None))
    if run_id == page.run.id and "tab" not in st.query_params:
        del st.session_state["opened_from_sweep"]
        st.query_params.update(tab="sweep", results=sweep_id)


def render_grid_tab(page: PageContext) -> None:
    translate = page.translate
    render_html(html.build_headline(translate("sweep.headline"), translate("sweep.uses_real_data")))
    side_column, main_column = st.columns([2, 5], gap="medium")
    with side_column:
        sweep, results = _select_sweep(page, GRID)
        with st.form("grid", border=False):
            form_values: dict[str, Any] = {}
            for column, (name, default) in zip(st.columns(3), _DEFAULT_AXES.items(), strict=True):
                form_values[name] = column.text_input(
                    get_field_label(name, translate),
                    default,
                    key=f"grid_{name}",
                    persist_state="session",
                )
            errors = FieldErrors()
            errors.add_placeholder(*_DEFAULT_AXES)
            recipes = [name for name, recipe in RECIPES.items() if recipe.source.uses_generator]
            form_values["recipe"] = st.selectbox(
                get_field_label("recipe", translate), recipes, index=recipes.index("dafl")
            )
            render_start_button(page, GRID, form_values, errors)
    with main_column:
        _render_status(page, sweep)
        if results:
            with st.container(key="wide_chart"):
                _render_heat_map(page, results, sweep)
            render_html(*sweep_views.build_results_notes(results, translate))


def render_experiments_tab(page: PageContext) -> None:
    translate = page.translate
    kind = st.segmented_control(
        translate("compare.experiments"),
        list(EXPERIMENTS),
        format_func=lambda kind: translate(f"experiment.{kind}"),
        required=True,
        label_visibility="collapsed",
        **bind_to_query_param("experiment", {kind: kind for kind in EXPERIMENTS}),
    )
    assert kind is not None
    side_column, main_column = st.columns([2, 5], gap="medium")
    with side_column:
        sweep, results = _select_sweep(page, kind)
        render_caption(translate(f"experiment.about_{kind}"))
        if results and (findings := sweep_findings.describe_findings(results, translate)):
            render_html(html.build_notice(findings))
        with st.popover(translate("experiment.run"), width="stretch"), st.form(kind, border=False):
            form_values: dict[str, Any] = {
                "seed": st.text_input(get_field_label("seed", translate), "0, 1, 2")
            }
            errors = FieldErrors()
            errors.add_placeholder("seed")
            for name in ("train", "proxy") if kind == "comparison" else ():
                form_values[name] = st.text_input(
                    get_field_label(name, translate), placeholder=translate("experiment.path_hint")
                )
            render_start_button(page, kind, form_values, errors)
    with main_column:
        _render_status(page, sweep)
        if results:
            create_figure = (
                sweep_charts.create_compression_chart
                if kind == "compression"
                else sweep_charts.create_variants_chart
            )
            with st.container(key="wide_chart"):
                render_figure(create_figure(results, translate))
            render_html(*sweep_views.build_results_notes(results, translate))


def _select_sweep(page: PageContext, kind: str) -> tuple[Sweep | None, SweepResults | None]:
    """One of the user's sweeps or, without a sweep, recorded results."""
    options: dict[str, Sweep | SweepResults] = {
        sweep.id: sweep for sweep in page.store.list_sweeps(kind)
    }
    recorded_results = read_recorded_results(kind)
    # The paper's own teacher first, where there are published figures.
    recorded_results.sort(
        key=lambda results: (
            (kind, results.teacher) not in PUBLISHED_ACCURACIES or results.teacher != "mnist-paper"
        )
    )
    options |= {results.teacher: results for results in recorded_results}
    selected_name = st.selectbox(
        page.translate("sweep.results"),
        options,
        format_func=lambda name: sweep_views.format_sweep_label(options[name], page.translate),
        **bind_to_query_param("results", {name: name for name in options}),
    )
    selected = options.get(selected_name)
    return (
        (selected, collect_sweep_results(selected))
        if isinstance(selected, Sweep)
        else (None, selected)
    )


def _render_status(page: PageContext, sweep: Sweep | None) -> None:
    def restore_sweep(sweep_id: str) -> None:
        page.store.restore_sweep(sweep_id)
        st.query_params["results"] = sweep_id

    render_deletion_notices("sweep", restore_sweep, page.translate)
    if sweep:
        render_sweep_status(page, sweep)


def _render_heat_map(page: PageContext, results: SweepResults, sweep: Sweep | None) -> None:
    figure = sweep_charts.create_grid_heatmap(
        results, sweep.config if sweep else None, page.translate
    )
    if sweep is None:
        render_figure(figure)
        return
    event = st.plotly_chart(
        figure, config={"displayModeBar": False}, on_select="rerun", selection_mode="points"
    )
    render_caption(page.translate("sweep.click"))
    for point in event["selection"]["points"]:
        if run := page.store.find_run(str(point.get("customdata"))):
            st.session_state["opened_from_sweep"] = run.id, sweep.id
            page.open_run(run)
