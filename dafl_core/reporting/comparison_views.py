"""Tables and charts that compare several runs."""

from dataclasses import dataclass
from itertools import cycle

import pandas as pd
import plotly.graph_objects as go
from markupsafe import Markup

from dafl_core.config.options import format_flag, format_value
from dafl_core.reporting import html, palette
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.plotly_charts import create_line_chart
from dafl_core.reporting.run_views import format_run_label, format_state, format_teacher_name
from dafl_core.reporting.sample_views import build_histogram_panel, read_class_accuracy
from dafl_core.reporting.svg_charts import compute_histogram_limit
from dafl_core.reporting.weight_views import list_labeled_changes
from dafl_core.storage.arrays import Snapshot, read_arrays
from dafl_core.storage.run import Run
from dafl_core.storage.run_summary import RunSummary, summarize_run
from dafl_core.storage.schema import State

MAX_RUN_COUNT = 6


@dataclass(frozen=True, kw_only=True)
class RunRow:
    """A run's row in the table, in one language."""

    summary: RunSummary
    label: str  # as in the charts
    state_label: str
    eval_id: str  # of the images that `summary.accuracy` is from; empty if unknown
    warning: str  # its error and the quality warnings; empty for a good student

    @property
    def is_active(self) -> bool:
        return State(self.summary.state).is_active


def create_run_row(run: Run, translate: Translator) -> RunRow:
    summary = summarize_run(run)
    messages = dict.fromkeys(filter(None, [summary.message, *summary.warnings]))
    evaluation = run.get_primary_evaluation()
    return RunRow(
        summary=summary,
        label=format_run_label(run, translate),
        state_label=format_state(run, translate),
        eval_id=evaluation.eval_id if evaluation else "",
        warning=" ".join(map(translate.format_message, messages)),
    )


def build_comparison_headline(rows: list[RunRow], translate: Translator) -> Markup:
    summaries = [row.summary for row in rows if row.summary.accuracy is not None]
    if len(summaries) < 2:
        return html.build_headline(translate("compare.invitation"))
    datasets = {(summary.eval_name, summary.eval_size) for summary in summaries}
    if len(datasets) > 1 or len({row.eval_id for row in rows if row.eval_id}) > 1:
        note = translate("compare.mixed_sets")
    else:
        name, size = datasets.pop()
        note = translate("run.measured_on", name=name, size=size)
    accuracies = [summary.accuracy or 0 for summary in summaries]
    title = translate(
        "compare.headline", count=len(accuracies), low=min(accuracies), high=max(accuracies)
    )
    if warning_count := sum(bool(row.warning) for row in rows):
        title += " " + translate("compare.with_warnings", count=warning_count)
    return html.build_headline(title, note, " ", translate("compare.invitation"))


def build_row_warnings(rows: list[RunRow]) -> list[Markup]:
    return [
        html.build_notice(f"{row.label}: {row.warning}", warning=True)
        for row in rows
        if row.warning
    ]


def create_runs_dataframe(rows: list[RunRow], translate: Translator) -> pd.DataFrame:
    summaries = [row.summary for row in rows]
    real_data_suffix = f" ({translate('run.not_data_free')})"
    return pd.DataFrame(
        {
            translate("run.run"): [row.label for row in rows],
            translate("live.accuracy"): [item.accuracy for item in summaries],
            translate("compare.warnings"): [row.warning and f"⚠ {row.warning}" for row in rows],
            translate("distil.recipe"): [
                item.recipe + ("" if item.data_free else real_data_suffix) for item in summaries
            ],
            "α": [item.alpha for item in summaries],
            "β": [item.beta for item in summaries],
            translate("distil.seed"): [item.seed for item in summaries],
            translate("compare.seconds"): [round(item.total_seconds, 1) for item in summaries],
            translate("compare.classes"): [
                item.effective_classes and round(item.effective_classes, 1) for item in summaries
            ],
            translate("compare.state"): [row.state_label for row in rows],
            translate("distil.teacher"): [format_teacher_name(item.teacher) for item in summaries],
            translate("compare.steps"): [item.total_steps for item in summaries],
            translate("compare.changes"): [item.weight_changes for item in summaries],
            translate("compare.measured"): [
                item.eval_name and f"{item.eval_name} ({item.eval_size:,})" for item in summaries
            ],
        }
    )


def build_histogram_grid(runs: list[Run], translate: Translator) -> Markup:
    """Each run's last histogram on a shared scale, above its accuracy in each class."""
    results = [
        (run, events[-1], read_arrays(run, Snapshot, len(events) - 1).counts)
        for run in runs
        if (events := run.read_events())
    ]
    y_max = compute_histogram_limit(counts for _, _, counts in results)
    panels = (
        build_histogram_panel(
            counts,
            run.metadata.class_names,
            translate,
            format_run_label(run, translate),
            y_max=y_max,
            class_accuracy=read_class_accuracy(run, event),
        )
        for run, event, counts in results
    )
    return html.build_container("comparison", *panels)


def build_config_diff_table(runs: list[Run], translate: Translator) -> Markup:
    """The config fields that differ between `runs`, with `seconds` and `init` resolved."""
    configs = [
        run.config.to_mapping()
        | {"seconds": run.config.budget_seconds, "init": run.config.requested_recipe.trainer.init}
        for run in runs
    ]
    rows = [
        [
            format_flag(name),
            *("–" if config[name] is None else format_value(config[name]) for config in configs),
        ]
        for name in configs[0]
        if name != "name" and len({config[name] for config in configs}) > 1
    ]
    changes = [
        "; ".join(label for _, label in list_labeled_changes(run, translate)) for run in runs
    ]
    if any(changes):
        rows.append([translate("compare.changes"), *(text or "–" for text in changes)])
    if not rows:
        return Markup()
    header = [translate("compare.setting"), *(format_run_label(run, translate) for run in runs)]
    return html.build_table(header, rows)


def get_curve_titles(runs: list[Run], translate: Translator) -> dict[str, str]:
    """Titles by curve name: `accuracy`, and each loss that any of `runs` reports."""
    loss_titles = {
        name: translate(f"term.{name}") for run in runs for name in run.status.progress.losses
    }
    return {"accuracy": translate("live.accuracy")} | loss_titles


def create_curves_chart(runs: list[Run], curve_name: str, translate: Translator) -> go.Figure:
    is_accuracy = curve_name == "accuracy"
    series = []
    for run in runs:
        points = [
            (event.seconds, value)
            for event in run.read_events()
            if (value := event.accuracy if is_accuracy else event.losses.get(curve_name))
            is not None
        ]
        label = format_run_label(run, translate)
        series.append((label, [x for x, _ in points], [y for _, y in points]))
    y_title = get_curve_titles(runs, translate)[curve_name]
    figure = create_line_chart(series, translate("compare.seconds"), y_title, percent=is_accuracy)
    # A vertical line at each weight change, in the color of its run's curve.
    for run, color in zip(runs, cycle(palette.SERIES)):
        for change, label in list_labeled_changes(run, translate):
            figure.add_vline(
                change.seconds,
                line={"color": color, "dash": "dot", "width": 1.5},
                annotation={"text": label, "textangle": -90},
                annotation_position="bottom left",
            )
    return figure
