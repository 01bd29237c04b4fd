"""Generated data: what the student trained on, at any step of the run."""

import streamlit as st

from dafl_core.evaluation.metrics import compute_effective_classes
from dafl_core.reporting import html, plotly_charts, sample_views, scrubber_views, weight_views
from dafl_core.storage.arrays import (
    RealClassMeans,
    RepresentationAnalysis,
    Snapshot,
    read_arrays,
    read_optional_arrays,
)
from dafl_core.storage.queries import filter_valid_runs
from dafl_core.storage.schema import Event
from pages.shared.layout import PageContext, render_page
from pages.shared.missing_results import render_missing_results
from pages.shared.rendering import render_caption, render_figure, render_html, render_svg_html


def select_step(page: PageContext, steps: list[int]) -> int:
    """The scrubber follows a live run, until it is moved to an earlier step."""
    run, translate = page.run, page.translate
    # The slider is replaced whenever a step is added, so its value is kept outside it.
    selection_key, slider_key = f"scrubbed-{run.id}", f"scrubber-{run.id}-{len(steps)}"

    def store_selection() -> None:
        step = st.session_state[slider_key]
        st.session_state[selection_key] = None if step == steps[-1] else step

    selected_step = st.session_state.get(selection_key)
    step: int = st.select_slider(
        translate("data.scrub"),
        steps,
        selected_step if selected_step in steps else steps[-1],
        format_func=weight_views.format_step_labels(run, steps, translate).__getitem__,
        key=slider_key,
        on_change=store_selection,
    )
    if changes := weight_views.list_labeled_changes(run, translate):
        render_html(scrubber_views.build_change_marks(changes, steps, translate))
    return step


def poll_events(page: PageContext, event_count: int) -> None:
    def rerun_if_changed() -> None:
        page.rerun_if_state_changed()
        if filter_valid_runs([page.run], lambda run: len(run.read_events()) != event_count):
            st.rerun()

    if page.state.is_active:
        st.fragment(rerun_if_changed, run_every=2)()


@st.fragment
def render_snapshot_browser(
    page: PageContext, events: list[Event], last_snapshot: Snapshot
) -> None:
    run, translate, class_names = page.run, page.translate, page.run.metadata.class_names
    # The last snapshot is a larger sample, and replaces an earlier one of the same step.
    snapshot_indices = {event.step: index for index, event in enumerate(events)}
    histogram_column, controls_column = st.columns(
        [2, 3], vertical_alignment="center", gap="medium"
    )
    step = events[-1].step
    if len(snapshot_indices) > 1:
        with controls_column:
            step = select_step(page, list(snapshot_indices))
    snapshot = (
        last_snapshot
        if step == events[-1].step
        else read_arrays(run, Snapshot, snapshot_indices[step])
    )
    with histogram_column:
        histogram = sample_views.build_histogram_panel(snapshot.counts, class_names, translate)
        render_svg_html("histogram", histogram)
    if not sample_views.can_show_training_images(run):
        render_html(html.build_notice(translate("data.given", recipe=run.config.recipe)))
        return
    subtract = controls_column.toggle(
        translate("data.subtract"), key="subtract", persist_state="session"
    )
    start_index, page_size = 0, sample_views.get_page_size(snapshot)
    if len(snapshot.classes) > page_size:
        start_index = controls_column.selectbox(
            translate("data.classes"),
            range(0, len(snapshot.classes), page_size),
            # The names make the list searchable.
            format_func=lambda start: ", ".join(
                class_names[index] for index in snapshot.classes[start : start + page_size]
            ),
        )
    class_slice = slice(start_index, start_index + page_size)
    real_means = read_optional_arrays(run, RealClassMeans)
    means = sample_views.build_class_means_panel(
        snapshot, real_means, class_names, translate, class_slice, subtract_mean=subtract
    )
    samples = sample_views.build_samples_gallery(
        snapshot, class_names, 4, class_slice, show_confidence=True
    )
    samples_panel = html.build_panel(
        translate("data.samples"),
        samples,
        note=translate("data.population", count=snapshot.counts.sum()),
    )
    # The mean of photographs shows little more than a color.
    is_photograph = html.is_photograph(snapshot.examples)
    render_svg_html(
        "samples", *((samples_panel, means) if is_photograph else (means, samples_panel))
    )


def render_feature_space(page: PageContext) -> None:
    run, translate = page.run, page.translate
    expander = st.expander(translate("data.space"), key="space", on_change="rerun")
    if not expander.open:
        return
    with expander:
        if analysis := read_optional_arrays(run, RepresentationAnalysis):
            render_figure(
                plotly_charts.create_feature_space_chart(
                    analysis, run.metadata.class_names, translate
                )
            )
        else:
            render_caption(
                translate("data.space_pending" if page.state.is_active else "data.no_space")
            )


with render_page("generated") as page:
    run, translate = page.run, page.translate
    if events := run.read_events():
        last_snapshot = read_arrays(run, Snapshot, len(events) - 1)
        page.render_heading(
            translate(
                "data.calibration_headline" if run.config.keeps_teacher else "data.headline",
                used=compute_effective_classes(last_snapshot.counts),
                classes=len(last_snapshot.counts),
            )
        )
        if run.metadata.multi_label:
            render_caption(translate("data.multi_label"))
        render_snapshot_browser(page, events, last_snapshot)
        render_feature_space(page)
        if sample_views.can_show_training_images(run):
            render_caption(translate("data.privacy"))
    else:
        render_missing_results(page, translate("data.unavailable"))
    poll_events(page, len(events))
