"""Filters: the student's filters and feature maps beside its teacher's."""

import streamlit as st

from dafl_core.reporting import filter_views, html, plotly_charts, run_views
from dafl_core.reporting.checkpoint_filters import match_first_filters
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.arrays import (
    LayerComparison,
    RepresentationAnalysis,
    read_arrays,
    read_optional_arrays,
)
from pages.shared.layout import PageContext, render_page
from pages.shared.missing_results import render_missing_results
from pages.shared.rendering import display_user_errors, render_caption, render_figure, render_html
from pages.shared.url_state import render_lazy_tabs


def render_layer_similarity(analysis: RepresentationAnalysis, translate: Translator) -> None:
    rows, columns = (
        (translate("role.teacher"), list(analysis.teacher_layers)),
        (translate("role.student"), list(analysis.student_layers)),
    )
    render_figure(plotly_charts.create_heatmap(analysis.cka, rows, columns, minimum=0))
    render_caption(translate("filters.cka_note"))


def render_matched_filters(page: PageContext, analysis: RepresentationAnalysis) -> None:
    run, translate, layer_names = page.run, page.translate, analysis.layer_names.tolist()
    heading_container = st.container()
    controls = st.container(horizontal=True, vertical_alignment="bottom")
    layer_name = controls.selectbox(translate("filters.layer"), layer_names, width=260)
    comparison = read_arrays(run, LayerComparison, layer_names.index(layer_name))
    with heading_container:
        student, _, untrained = comparison.mean_similarity
        page.render_heading(
            translate("filters.headline", layer=layer_name, student=student, untrained=untrained)
        )
    column_count, filter_count = filter_views.FILTER_COLUMN_COUNT, len(comparison.teacher)
    start_index = 0
    if filter_count > column_count:
        start_index = controls.segmented_control(
            translate("filters.pairs"),
            range(0, filter_count, column_count),
            format_func=lambda start: f"{start + 1}–{min(start + column_count, filter_count)}",
            default=0,
            required=True,
        )
    render_html(
        html.build_container(
            "wide-left",
            filter_views.build_filters_panel(comparison, translate, start_index),
            filter_views.build_similarity_panel(
                comparison, translate, init=run_views.get_init_name(run)
            ),
        )
    )

    view, tab = render_lazy_tabs(
        "view", {name: translate(f"filters.{name}") for name in ("maps", "matrix", "cka")}
    )
    with tab:
        if view == "cka":
            render_layer_similarity(analysis, translate)
        elif view == "matrix":
            rows, columns = (range(1, count + 1) for count in comparison.similarity.shape)
            render_figure(
                plotly_charts.create_heatmap(
                    comparison.similarity,
                    (translate("role.teacher"), rows),
                    (translate("role.student"), columns),
                    minimum=-1,
                )
            )
        elif comparison.student_maps.size:
            image_number = st.segmented_control(
                translate("filters.image"),
                range(1, len(analysis.gallery_images) + 1),
                default=1,
                required=True,
            )
            render_html(
                filter_views.build_feature_maps_panel(
                    comparison,
                    analysis.gallery_images[image_number - 1],
                    image_number - 1,
                    translate,
                )
            )
        else:
            render_caption(translate("filters.no_maps"))


def render_checkpoint_filters(page: PageContext) -> None:
    with display_user_errors():
        if page.run.has_started and (filters := match_first_filters(page.run)):
            render_html(filter_views.build_checkpoint_filters_panel(*filters, page.translate))


with render_page("filters") as page:
    analysis = read_optional_arrays(page.run, RepresentationAnalysis)
    if analysis is None:
        render_missing_results(
            page,
            page.translate("filters.unavailable"),
            st.fragment(
                lambda: render_checkpoint_filters(page),
                run_every=2 if page.state.is_active else None,
            ),
        )
    elif len(analysis.layer_names):
        render_matched_filters(page, analysis)
    else:
        page.render_heading(page.translate("filters.no_pairs"))
        render_layer_similarity(analysis, page.translate)
