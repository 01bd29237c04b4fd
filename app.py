"""Overview: the selected run's result. Start the dashboard with `streamlit run app.py`."""

import streamlit as st

from dafl_core.reporting import evaluation_views, html, result_panels, run_views, sample_views
from dafl_core.reporting.method_diagram import build_method_diagram
from dafl_core.storage.arrays import read_last_snapshot
from dafl_core.storage.queries import (
    create_noise_config,
    find_noise_baseline,
    supports_noise_baseline,
)
from pages.shared import downloads, widgets
from pages.shared.layout import render_page
from pages.shared.rendering import render_html

with render_page("overview") as page:
    run, translate = page.run, page.translate
    page.render_heading(run_views.format_run_summary(run, translate))
    has_result, baseline = run.status.final_metrics is not None, None
    has_teacher_weights = run_views.has_teacher_weights(run)
    if has_result:
        baseline = find_noise_baseline(page.store, run)
        snapshot = read_last_snapshot(run)
        samples = sample_views.build_run_samples(run, snapshot, 2, translate)
        evaluations = run.list_evaluations()
        samples_key = "overview.generated" if has_teacher_weights else "overview.samples"
        render_html(
            result_panels.build_accuracy_panel(run, baseline, translate),
            html.build_panel(translate(samples_key), samples),
            result_panels.build_cost_panel(run, translate),
        )
        if len(evaluations) > 1:
            render_html(evaluation_views.build_evaluations_table(evaluations, translate))
    else:
        page.render_live_view_link()

    with (button_row := st.container(horizontal=True)):
        is_live_run_clicked = st.button(
            translate("overview.run_live"), type="primary", icon=":material/play_arrow:"
        )
        can_add_baseline = has_result and not baseline and supports_noise_baseline(run)
        is_noise_run_clicked = can_add_baseline and st.button(translate("overview.run_noise"))
    downloads_container = st.container()
    if is_live_run_clicked:
        widgets.start_run(page, run.config)
    if is_noise_run_clicked:
        widgets.start_run(page, create_noise_config(run))

    if not has_teacher_weights:
        render_html(build_method_diagram(translate))
    with downloads_container:  # last, as the first rendering creates the files
        downloads.render_run_downloads(page, button_row)
    page.poll_state()
