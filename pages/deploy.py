"""Deploy: accuracy against latency in ONNX Runtime, and the file to take away."""

from functools import partial

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from dafl_core.config import limits
from dafl_core.jobs.export_formats import ExportOptions
from dafl_core.jobs.launcher import deploy_in_worker
from dafl_core.onnx_graphs.latency import iterate_throughput_rounds
from dafl_core.pipeline.candidate_files import CandidateFileBuilder
from dafl_core.reporting import deployment_views, html, run_views
from dafl_core.storage.run import ModelFile, Run
from dafl_core.storage.schema import CandidateMetrics, Deployment, LatencySetting
from pages.shared import downloads, file_cache
from pages.shared.fields import get_field_label
from pages.shared.layout import PageContext, render_page
from pages.shared.missing_results import render_missing_results
from pages.shared.rendering import display_user_errors, render_caption, render_html
from pages.shared.url_state import bind_to_query_param, render_lazy_tabs

_RACE_SECONDS = 4.0


def get_variant_name(candidate: CandidateMetrics) -> str:
    spec = candidate.spec
    return f"{spec.model}-{spec.precision}-{max(spec.resolution)}"


def create_export_options(run: Run, candidate: CandidateMetrics) -> ExportOptions:
    spec = candidate.spec
    is_resized = spec.resolution != run.get_stored_spec(spec.model).resolution
    return ExportOptions(
        model=spec.model,
        precision=spec.precision,
        resolution=max(spec.resolution) if is_resized else None,
    )


def render_measure_controls(page: PageContext, setting: LatencySetting) -> None:
    translate = page.translate
    get_label = partial(get_field_label, translate=translate)
    with st.form("deploy_form", border=False):
        with st.container(horizontal=True):
            data = st.text_input(get_label("eval"), placeholder=translate("deploy.own_images"))
            batch_size = st.number_input(
                get_label("latency_batch"), 1, limits.MAX_LATENCY_BATCH_SIZE, setting.batch_size
            )
            thread_count = st.number_input(
                get_label("latency_threads"),
                1,
                limits.MAX_LATENCY_THREAD_COUNT,
                setting.thread_count,
            )
        is_clicked = st.form_submit_button(
            translate("deploy.measure"), type="primary", icon=":material/speed:"
        )
    if is_clicked:
        with display_user_errors(), st.spinner(translate("deploy.measuring"), show_time=True):
            setting = LatencySetting(batch_size, thread_count)
            deploy_in_worker(page.store, page.run, data.strip().strip('"') or None, setting)
            st.rerun()


def render_selection(
    page: PageContext, deployment: Deployment
) -> tuple[CandidateMetrics, DeltaGenerator]:
    """A click on the chart and the list both write the selection to the URL.

    Also returns the column in which the selected file's download belongs.
    """
    translate, candidates = page.translate, deployment.candidates
    format_name = partial(deployment_views.format_candidate, deployment, translate=translate)
    # The run's student is first, and so the default.
    by_name = {get_variant_name(item): item for item in (candidates[1], *candidates)}
    candidate = by_name.get(st.query_params.get("file", ""), candidates[1])
    headline = deployment_views.format_headline(page.run, deployment, candidate, translate)
    render_html(
        html.build_headline(headline, *run_views.build_run_details(page.run, translate)),
        *deployment_views.build_warnings(page.run, deployment, candidate, translate),
    )
    # A new chart for each selection, so that the same point can be clicked again later.
    chart_key = f"deploy_chart_{get_variant_name(candidate)}"

    def select_clicked_point() -> None:
        for point in st.session_state[chart_key].selection.points:
            st.query_params["file"] = get_variant_name(candidates[point["customdata"]])

    chart_column, file_column = st.columns([3, 2], gap="medium")
    with chart_column:
        st.plotly_chart(
            deployment_views.create_tradeoff_chart(
                deployment, candidates.index(candidate), translate
            ),
            key=chart_key,
            on_select=select_clicked_point,
            selection_mode="points",
            config={"displayModeBar": False},
        )
        method_note = deployment_views.format_method_note(deployment, translate)
        render_caption(f"{translate('deploy.chart_note')} {method_note}")
    with file_column:
        labels = {name: format_name(item) for name, item in by_name.items()}
        st.selectbox(
            translate("deploy.file"), labels.values(), **bind_to_query_param("file", labels)
        )
    return candidate, file_column


def render_race(page: PageContext, deployment: Deployment, candidate: CandidateMetrics) -> None:
    translate, racers = page.translate, (deployment.candidates[0], candidate)
    names = [deployment_views.format_candidate(deployment, item, translate) for item in racers]
    is_clicked = st.button(translate("deploy.start_race"), icon=":material/flag:")
    placeholder = st.empty()
    render_caption(translate("deploy.race_note", seconds=_RACE_SECONDS / 2))
    with placeholder:
        render_html(deployment_views.build_race(names, [0, 0], 0, translate))
        if is_clicked:
            builder, input_shape = CandidateFileBuilder(page.run), page.run.metadata.input_shape
            with display_user_errors(), file_cache.convert_file_errors():
                with st.spinner(translate("download.creating"), show_time=True):
                    files = [builder.build_file(item.spec) for item in racers]
                race = iterate_throughput_rounds(
                    files, deployment.setting, _RACE_SECONDS, input_shape
                )
                for progress, counts in race:
                    render_html(deployment_views.build_race(names, counts, progress, translate))


def render_deployment(page: PageContext, deployment: Deployment) -> None:
    (candidate, file_column), translate = render_selection(page, deployment), page.translate
    has_graphs = page.run.has_model_file(ModelFile.STUDENT_ONNX)
    views = ["race", "candidates", "recall", "layers"]
    with file_column:
        if has_graphs or downloads.is_export_requested(page.run):
            options = create_export_options(page.run, candidate)
            options = downloads.render_onnx_options(page, options)
            file_name = downloads.format_onnx_file_name(get_variant_name(candidate), options)
            description = downloads.render_file_button(
                page, "onnx", options, translate("deploy.download"), file_name, type="primary"
            )
            downloads.render_file_warnings(page, [description])
            downloads.render_onnx_contract(page, description, options)
            views.append("code")
        else:
            downloads.render_export_button(page)
    views += ["settings"] * page.run.is_writable
    view, tab = render_lazy_tabs("view", {name: translate(f"deploy.{name}") for name in views})
    with tab:
        match view:
            case "race":
                render_race(page, deployment, candidate)
            case "candidates":
                render_html(deployment_views.build_candidate_table(deployment, translate))
            case "recall":
                render_html(deployment_views.build_recall_panel(deployment, candidate, translate))
            case "layers":
                render_html(deployment_views.build_layer_table(deployment, translate))
            case "code":
                if description.error is None:
                    interface_name = downloads.get_interface_name(page.run, options)
                    st.code(file_cache.get_onnx_snippet(page.run, interface_name, file_name))
            case _:
                render_measure_controls(page, deployment.setting)


with render_page("deploy") as page:
    if not page.run.can_export_file(ModelFile.STUDENT_ONNX):
        render_missing_results(page, page.translate("deploy.unavailable"))
    elif stored_deployment := page.run.read_deployment():
        render_deployment(page, stored_deployment)
    else:
        page.render_heading(run_views.format_run_summary(page.run, page.translate))
        key = "deploy.invitation" if page.run.is_writable else "deploy.read_only"
        render_html(html.build_notice(page.translate(key)))
        if page.run.is_writable:
            render_measure_controls(page, page.run.latency_setting)
