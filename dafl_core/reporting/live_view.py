"""A run's progress, curves and samples. Placeholders prevent layout shift while it trains."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from dafl_core.reporting import html, palette, run_views, sample_views, svg_charts, weight_views
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.svg_charts import Line, XAxis
from dafl_core.storage.arrays import NewestSnapshot, Snapshot, read_arrays, read_optional_arrays
from dafl_core.storage.run import Run
from dafl_core.storage.schema import Event, Progress, Stage, State, WeightChange

_SAMPLE_ROW_COUNT = 2
_STUDENT_LOSS_NAMES = ("distillation", "features", "fsp")
_EMPTY_LINE = "\N{NO-BREAK SPACE}"
_HISTOGRAM_HEIGHT = 90
# As tall as the histogram with the per-class accuracy under it.
_ACCURACY_CHART_SIZE = (320, 190)


@dataclass(frozen=True)
class _ChartData:
    """The events of a run and of the previous run, on an x axis in the unit of the budget."""

    events: list[Event]
    previous_events: list[Event]
    get_x: Callable[[Event | WeightChange], float]
    x_axis: XAxis

    def get_points(
        self, get_value: Callable[[Event], float | None], *, previous: bool = False
    ) -> list[tuple[float, float]]:
        return [
            (self.get_x(event), value)
            for event in (self.previous_events if previous else self.events)
            if (value := get_value(event)) is not None
        ]

    def create_previous_line(self, get_value: Callable[[Event], float | None]) -> Line:
        return Line(self.get_points(get_value, previous=True), palette.BASELINE, faint=True)


def build_live_view(run: Run, previous_run: Run | None, translate: Translator) -> Markup:
    config, losses = run.config, run.status.progress.losses
    data = _read_chart_data(run, previous_run, translate)
    source_loss_names = config.requested_recipe.source.list_loss_names(config.beta)
    student_loss_names = [] if config.keeps_teacher else ["distillation"]
    loss_panels = [
        _build_loss_panel(name, losses.get(name), data, translate)
        for name in dict.fromkeys([*source_loss_names, *student_loss_names, *losses])
        if name != "generator"  # the weighted sum of the source's terms
    ]
    histogram, samples = _build_snapshot_panels(run, data.events, translate)
    legend = translate("live.legend")
    if previous_run:
        legend += " " + translate("live.previous")
    return html.build_container(
        "stack",
        html.build_container("row", histogram, _build_accuracy_panel(run, data, translate)),
        samples,
        html.build_container(
            "small",
            html.build_container("losses", *loss_panels),
            html.build_container("note", legend),
        ),
    )


def build_progress(run: Run, translate: Translator) -> Markup:
    status = run.status
    progress = status.progress
    is_running = status.state == State.RUNNING
    text = (_format_phase if is_running else run_views.format_state)(run, translate)
    if progress.step:
        text += " · " + run_views.format_step_count(progress.step, translate)
    if run.read_weight_changes():
        text += " · " + weight_views.format_weights(run.get_current_weights(), translate)
    note = _EMPTY_LINE
    if run.has_started:
        init = run_views.get_init_name(run)
        note = translate(f"live.from_{init}")
        if run.profile.initial_accuracy is not None and init != "teacher":
            note += " " + translate("live.at_step_zero", accuracy=run.profile.initial_accuracy)
    bar = html.build_progress_bar(1 if status.state == State.FINISHED else progress.fraction)
    return html.build_container(
        "state", html.build_bold(text), bar, html.build_container("note", note)
    )


def _format_phase(run: Run, translate: Translator) -> str:
    """What a running run does now, with the time left if that is known."""
    status = run.status
    progress = status.progress
    if progress.is_paused:
        return translate("live.paused")
    if progress.stage == Stage.EXPORT or status.final_metrics:
        return translate("live.saving")
    phase = "training"
    if progress.is_selecting:
        phase = progress.stage
    elif not progress.seconds:
        phase = "preparing"
    elif run.config.keeps_teacher:
        phase = "calibrating"
    elif not progress.step:
        phase = "learning_images"
    text = translate(f"live.{phase}", fraction=progress.stage_fraction)
    if not progress.remaining_seconds:
        return text
    # A search may choose a student that needs no training.
    is_bound = run.config.searches_student and not run.parent_id and not progress.step
    seconds = math.ceil(progress.remaining_seconds)
    return (
        f"{text} · {translate('live.left_at_most' if is_bound else 'live.left', seconds=seconds)}"
    )


def _read_chart_data(run: Run, previous_run: Run | None, translate: Translator) -> _ChartData:
    config, status = run.config, run.status

    # The budget of a run that keeps its teacher counts generator updates, which no event records.
    step_count = None if config.keeps_teacher else config.steps

    def get_x(record: Event | WeightChange | Progress) -> float:
        return record.step if step_count else record.seconds

    expected_seconds = status.progress.seconds + (status.progress.remaining_seconds or 0)
    x_max = step_count or config.budget_seconds or math.ceil(expected_seconds) or 1
    if status.state not in (State.QUEUED, State.RUNNING, State.FINISHED):
        x_max = math.ceil(get_x(status.progress)) or x_max
    marks = [
        (get_x(change), label)
        for change, label in weight_views.list_labeled_changes(run, translate)
    ]
    return _ChartData(
        events=run.read_events(),
        previous_events=previous_run.read_events() if previous_run else [],
        get_x=get_x,
        x_axis=XAxis(x_max, translate("live.steps" if step_count else "live.seconds"), marks),
    )


def _build_accuracy_panel(run: Run, data: _ChartData, translate: Translator) -> Markup:
    lines = [data.create_previous_line(lambda event: event.accuracy)]
    if not run.has_started:
        title, note = translate("live.accuracy"), _EMPTY_LINE
    elif any(event.agreement_estimate for event in data.events[:-1]):
        return _build_estimate_panel(run, data, translate)
    elif (teacher_accuracy := run.profile.live_teacher_accuracy) is None:
        title, note = translate("live.accuracy_unknown"), translate("live.no_labels")
    else:
        profile = run.profile
        points = data.get_points(lambda event: event.accuracy)
        # A run with a warmup has an event of its own for step 0.
        if profile.initial_accuracy is not None and all(event.step for event in data.events):
            points.insert(0, (0, profile.initial_accuracy))
        teacher_points = [(0, teacher_accuracy), (data.x_axis.maximum, teacher_accuracy)]
        lines += [Line(teacher_points, palette.TEACHER, dashed=True), Line(points, palette.STUDENT)]
        accuracies = {"student": points[-1][1] if points else 0, "teacher": teacher_accuracy}
        # The curve is of a subset. Once the whole set is scored, only that result is stated.
        if (metrics := run.status.final_metrics) and metrics.accuracy is not None:
            accuracies = {"student": metrics.accuracy, "teacher": profile.teacher_accuracy or 0}
        title = translate("live.accuracy_now" if points else "live.accuracy", **accuracies)
        note = translate("live.measured_on", size=profile.live_eval_size, name=profile.eval_name)
    chart = svg_charts.build_accuracy_chart(lines, title, data.x_axis, _ACCURACY_CHART_SIZE)
    return html.build_container("accuracy", html.build_panel(title, chart, note=note))


def _build_estimate_panel(run: Run, data: _ChartData, translate: Translator) -> Markup:
    """The estimated agreement with the teacher, between the bounds of its range."""
    estimates = [
        (data.get_x(event), event.agreement_estimate)
        for event in data.events
        if event.agreement_estimate
    ]
    lines = [
        Line(
            [(x, getattr(item, name)) for x, item in estimates],
            palette.STUDENT,
            faint=name != "expected",
        )
        for name in ("low", "high", "expected")
    ]
    _, latest = estimates[-1]
    title = translate("live.estimate_now", low=latest.low, high=latest.high)
    if evaluation := run.get_primary_evaluation():
        title = translate("live.measured_agreement", agreement=evaluation.agreement)
    chart = svg_charts.build_accuracy_chart(lines, title, data.x_axis, _ACCURACY_CHART_SIZE)
    note = translate("live.estimate_note")
    return html.build_container("accuracy", html.build_panel(title, chart, note=note))


def _build_loss_panel(
    name: str, current_value: float | None, data: _ChartData, translate: Translator
) -> Markup:
    def get_loss(event: Event) -> float | None:
        return event.losses.get(name)

    color = palette.STUDENT if name in _STUDENT_LOSS_NAMES else palette.GENERATED
    lines = [data.create_previous_line(get_loss), Line(data.get_points(get_loss), color)]
    title = translate(f"term.{name}") + ("" if current_value is None else f" {current_value:.2f}")
    return html.build_panel(title, svg_charts.build_loss_chart(lines, title, data.x_axis))


def _build_snapshot_panels(
    run: Run, events: list[Event], translate: Translator
) -> tuple[Markup, Markup]:
    """The histogram and the samples, or placeholders of the same size.

    An active generator's newest images respond to a weight sooner than its replay buffer does.
    """
    is_generating = run.status.state.is_active and run.config.requested_recipe.source.uses_generator
    histogram_title = translate("live.newest_histogram" if is_generating else "data.histogram")
    samples_key = "live.calibration_samples" if run.config.keeps_teacher else "live.samples"
    samples_title = translate("live.newest_samples" if is_generating else samples_key)
    class_names: Sequence[str]
    class_accuracy: Sequence[float | None] | None
    if events:
        newest_snapshot = read_optional_arrays(run, NewestSnapshot) if is_generating else None
        snapshot = newest_snapshot or read_arrays(run, Snapshot, len(events) - 1)
        counts, class_names = snapshot.counts, run.metadata.class_names
        class_accuracy = sample_views.read_class_accuracy(run, events[-1])
        gallery = sample_views.build_run_samples(run, snapshot, _SAMPLE_ROW_COUNT, translate)
    else:
        column_count = sample_views.COLUMN_COUNT
        counts, class_names = np.zeros(column_count), [""] * column_count
        class_accuracy = [None] * column_count if run.config.eval_dataset else None
        rows = [("", [sample_views.IMAGE_PLACEHOLDER] * column_count)] * _SAMPLE_ROW_COUNT
        gallery = html.build_gallery([("", [_EMPTY_LINE]), *rows], column_count)
    histogram = sample_views.build_histogram_panel(
        counts,
        class_names,
        translate,
        histogram_title,
        class_accuracy=class_accuracy,
        height=_HISTOGRAM_HEIGHT,
    )
    return html.build_container("classes", histogram), html.build_panel(samples_title, gallery)
