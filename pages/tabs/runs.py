"""Compare's first tab: all runs, and the selected ones side by side."""

from functools import partial

import streamlit as st

from dafl_core.reporting import comparison_views, html, run_views
from dafl_core.storage.run import DEMO_RUN, Run
from dafl_core.storage.run_summary import encode_csv
from pages.shared import deletion
from pages.shared.layout import PageContext
from pages.shared.rendering import (
    render_caption,
    render_figure,
    render_html,
    render_svg_html,
    render_warning,
)
from pages.shared.url_state import render_lazy_tabs
from pages.tabs.run_table import list_run_rows, select_rows


def render_runs_tab(page: PageContext) -> None:
    translate = page.translate
    rows, damaged_ids = list_run_rows(page)
    heading_container = st.container()
    selected_rows = select_rows(page, rows)
    with heading_container:
        render_html(comparison_views.build_comparison_headline(selected_rows, translate))
        if damaged_ids:
            render_warning(translate("compare.damaged", runs=", ".join(damaged_ids[:20])))
    deletion.render_deletion_notices("run", page.store.restore_run, translate)

    displayed_rows = selected_rows[: comparison_views.MAX_RUN_COUNT]
    if displayed_rows:
        runs = [page.store.open_run(row.summary.folder) for row in displayed_rows]
        view, tab = render_lazy_tabs(
            "view", {name: translate(f"compare.{name}") for name in _VIEWS}
        )
        with tab:
            _VIEWS[view](page, runs)
        if len(selected_rows) > len(runs):
            render_caption(translate("compare.too_many", count=len(runs)))
        if warnings := comparison_views.build_row_warnings(displayed_rows):
            render_html(*warnings)
    st.download_button(
        translate("compare.csv"),
        partial(encode_csv, [row.summary for row in rows]),
        "dafl-runs.csv",
        "text/csv",
        icon=":material/download:",
        on_click="ignore",
    )
    page.poll_state()


def _render_differences(page: PageContext, runs: list[Run]) -> None:
    render_svg_html(
        "side_by_side",
        comparison_views.build_histogram_grid(runs, page.translate),
        comparison_views.build_config_diff_table(runs, page.translate),
    )


def _render_curves(page: PageContext, runs: list[Run]) -> None:
    titles = comparison_views.get_curve_titles(runs, page.translate)
    curve = st.segmented_control(
        page.translate("compare.curve"),
        titles,
        format_func=titles.__getitem__,
        default="accuracy",
        required=True,
        label_visibility="collapsed",
    )
    render_figure(comparison_views.create_curves_chart(runs, curve, page.translate))


def _render_management(page: PageContext, runs: list[Run]) -> None:
    """Each run has its own controls, whose keys and callbacks hold its ID."""
    for run in runs:
        with st.container(border=True, gap="xsmall", key=f"manage-{run.id}"):
            _render_run_controls(page, run)


def _render_run_controls(page: PageContext, run: Run) -> None:
    translate, state = page.translate, deletion.get_deletion_state("run")
    label, name_key = run_views.format_run_label(run, translate), f"name-{run.id}"

    def rename_run() -> None:
        # Another browser tab may have deleted the run.
        if run.is_valid():
            state.attempt(lambda: run.rename(st.session_state[name_key].strip()))

    def delete_run() -> None:
        page.store.delete_run(run)
        if st.query_params.get("run") == run.id:
            # The other ticked runs stay ticked under the run that the page falls back to.
            st.session_state[f"compared-{DEMO_RUN.id}"] = st.session_state[f"compared-{run.id}"]
            st.query_params["run"] = DEMO_RUN.id

    render_html(html.build_bold(label))
    with st.container(horizontal=True, horizontal_alignment="right"):
        # A form sends the typed text with the click, even if the text was not committed.
        with st.form(f"rename-{run.id}", border=False), st.container(horizontal=True):
            st.text_input(
                translate("compare.name"),
                run.name,
                max_chars=80,
                placeholder=translate("compare.name"),
                label_visibility="collapsed",
                disabled=run.is_recorded,
                key=name_key,
            )
            st.form_submit_button(
                translate("compare.rename"), on_click=rename_run, disabled=run.is_recorded
            )
        st.download_button(
            translate("compare.archive"),
            run.create_archive,
            f"{run.id}.zip",
            key=f"archive-{run.id}",
            on_click="ignore",
        )
        st.button(
            translate("compare.delete"),
            key=f"delete-{run.id}",
            disabled=run.is_recorded or run.status.state.is_active,
            on_click=state.request,
            args=(run.id,),
        )
    deletion.render_confirmation("run", run.id, label, delete_run, translate)


_VIEWS = {
    "differences": _render_differences,
    "curves": _render_curves,
    "manage": _render_management,
}
