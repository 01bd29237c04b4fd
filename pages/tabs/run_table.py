"""The table of all runs, and which of them are ticked."""

import os
from functools import lru_cache

import streamlit as st

from dafl_core.errors import DaflError
from dafl_core.reporting import comparison_views
from dafl_core.reporting.comparison_views import RunRow
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.queries import find_previous_run
from dafl_core.storage.run import DEMO_NOISE_RUN, DEMO_RUN, PHOTOGRAPH_RUNS, Run
from pages.shared.layout import PageContext

_MAX_VISIBLE_ROW_COUNT = 6
_ROW_HEIGHT = 30


def list_run_rows(page: PageContext) -> tuple[list[RunRow], list[str]]:
    """The readable runs, newest first and then the recorded ones, and the damaged runs' IDs."""
    rows, damaged_ids = [], []
    for run in [*page.store.list_runs(), DEMO_RUN, DEMO_NOISE_RUN, *PHOTOGRAPH_RUNS.values()]:
        try:
            row = _create_cached_row(run, page.translate, _get_modification_time(run))
            # An active run becomes interrupted without a change to its files.
            if row.is_active:
                row = comparison_views.create_run_row(run, page.translate)
            rows.append(row)
        except DaflError, OSError:
            damaged_ids.append(run.id)
    return rows, damaged_ids


def select_rows(page: PageContext, rows: list[RunRow]) -> list[RunRow]:
    """The selection is kept by run ID, so it survives a rename, a deletion and a new run."""
    run_ids = [row.summary.run for row in rows]
    selection_key = f"compared-{page.run.id}"
    if selection_key not in st.session_state:
        reference_run = (
            DEMO_NOISE_RUN if page.run == DEMO_RUN else find_previous_run(page.store, page.run)
        )
        st.session_state[selection_key] = {run.id for run in (page.run, reference_run) if run}
    selected_ids = st.session_state[selection_key]
    # The widget holds row indices, so it is replaced whenever the rows change.
    table_key = f"runs-{hash((page.run.id, *run_ids))}"

    def store_selection() -> None:
        indices = st.session_state[table_key]["selection"]["rows"]
        st.session_state[selection_key] = {run_ids[index] for index in indices}

    selected_indices = [index for index, run_id in enumerate(run_ids) if run_id in selected_ids]
    st.dataframe(
        comparison_views.create_runs_dataframe(rows, page.translate),
        hide_index=True,
        placeholder="–",
        row_height=_ROW_HEIGHT,
        height=38 + _ROW_HEIGHT * min(len(rows), _MAX_VISIBLE_ROW_COUNT),
        column_config={
            page.translate("live.accuracy"): st.column_config.NumberColumn(format="percent"),
            page.translate("compare.warnings"): st.column_config.TextColumn(width=110),
        },
        on_select=store_selection,
        selection_default={"selection": {"rows": selected_indices}},
        key=table_key,
    )
    return [rows[index] for index in selected_indices]


def _get_modification_time(run: Run) -> int:
    """Of the directory or any entry: appending to a file does not change the directory's time."""
    with os.scandir(run.directory) as entries:
        times = [entry.stat().st_mtime_ns for entry in entries if not entry.name.startswith(".")]
    return max([run.directory.stat().st_mtime_ns, *times])


@lru_cache(maxsize=8192)
def _create_cached_row(run: Run, translate: Translator, _modification_time: int) -> RunRow:
    return comparison_views.create_run_row(run, translate)
