"""Charts of a sweep's results: the α × β heatmap, accuracy by variant, and accuracy by size."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from dafl_core.config.sweep_config import AXES, SweepConfig
from dafl_core.reporting import palette
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.plotly_charts import create_figure, create_labeled_axis, escape_labels
from dafl_core.reporting.published import PUBLISHED_ACCURACIES
from dafl_core.storage.sweep_results import SeedStatistics, SweepResults, TrialResult

WARNING_SIGN = "⚠"
_MIN_ERROR_RATE = 1e-4  # keeps an accuracy of 1 on the log axis
_MAX_ANNOTATED_AXIS_LENGTH = 8
_BASELINE_STYLES = {  # color and marker symbol by compression method
    "pruning": (palette.SERIES[1], "square"),
    "svd": (palette.SERIES[2], "diamond"),
    "clustering": (palette.WARNING, "triangle-up"),
    "binarised": (palette.BASELINE, "x"),
}


def create_grid_heatmap(
    results: SweepResults, sweep_config: SweepConfig | None, translate: Translator
) -> go.Figure:
    """Heatmap cells are not selectable, so each trial is a marker; customdata is its run ID."""
    grid = results.grid
    alphas, betas, seeds = (
        getattr(sweep_config, axis)
        if sweep_config
        else sorted({getattr(trial, axis) for trial in results.scores})
        for axis in AXES
    )
    value_format = ".1f" if results.teacher_accuracy is None else ".2%"
    means = [statistics.mean for statistics in grid.values()]
    is_annotated = max(len(alphas), len(betas)) <= _MAX_ANNOTATED_AXIS_LENGTH
    heatmap = go.Heatmap(
        z=[
            [grid[alpha, beta].mean if (alpha, beta) in grid else None for beta in betas]
            for alpha in alphas
        ],
        # The color range spans at least 1%, so that nearly equal cells have similar colors.
        zmin=min(0.99 * max(means), *means),
        zmax=max(means),
        x=list(range(len(betas))),
        y=list(range(len(alphas))),
        colorscale=[f"rgb{palette.ZERO}", palette.STUDENT],
        colorbar={"tickformat": value_format, "thickness": 12},
        showscale=not is_annotated,
        xgap=3,
        ygap=3,
        hoverinfo="skip",
    )
    trials_by_point = {(trial.alpha, trial.beta, trial.seed): trial for trial in results.scores}
    indices = list(np.ndindex(len(alphas), len(betas), len(seeds)))
    trials = [
        trials_by_point.get((alphas[row], betas[column], seeds[seed_index]))
        for row, column, seed_index in indices
    ]
    markers = go.Scatter(
        x=[column + (seed_index + 0.5) / len(seeds) - 0.5 for _, column, seed_index in indices],
        y=[row for row, _, _ in indices],
        customdata=[(trial and trial.run) or "" for trial in trials],
        hovertext=[
            f"{translate('distil.seed')} {trial.seed}: {trial.value:{value_format}}"
            + _format_hover_warnings([trial], translate)
            if trial
            else "–"
            for trial in trials
        ],
        hoverinfo="text",
        mode="markers",
        marker={
            "color": ["#333" if trial else "rgba(0,0,0,0)" for trial in trials],
            "symbol": ["x" if trial and trial.warnings else "circle" for trial in trials],
            "size": 7,
        },
        showlegend=False,
    )
    x_axis, y_axis = (
        create_labeled_axis(title, [f"{value:g}" for value in values])
        | {"range": [-0.5, len(values) - 0.5]}
        for title, values in (("β", betas), ("α", alphas))
    )
    annotations = [
        {"x": betas.index(beta), "y": alphas.index(alpha), "showarrow": False, "text": text}
        | {"yshift": y_shift, "font": {"color": "#111", "size": font_size}}
        for (alpha, beta), statistics in grid.items()
        for text, y_shift, font_size in (
            (f"{_get_warning_prefix(statistics)}<b>{statistics.mean:{value_format}}</b>", 15, 15),
            (_format_range(statistics, value_format), -14, 11),
        )
        if is_annotated
    ]
    figure = create_figure([heatmap, markers], x_axis, y_axis, height=380)
    # With hoverdistance=-1, a click anywhere in a cell selects the nearest marker.
    figure.update_layout(annotations=annotations, hovermode="closest", hoverdistance=-1)
    return figure


def create_variants_chart(results: SweepResults, translate: Translator) -> go.Figure:
    """Each variant's mean and range over seeds, with the teacher and the published accuracies."""
    assert results.teacher_accuracy is not None
    accuracy = results.teacher_accuracy
    variants = {"teacher": SeedStatistics(accuracy, accuracy, accuracy, [])} | results.rows
    labels, colors = [], []
    for name, statistics in variants.items():
        label = format_variant_label(results.kind, name, translate)
        color = palette.STUDENT if statistics.trials else palette.TEACHER
        if statistics.trials and not statistics.trials[0].data_free:
            label, color = f"{label} ({translate('run.not_data_free')})", palette.REAL
        labels.append(f"{_get_warning_prefix(statistics)}{label}   {statistics.mean:.2%}")
        colors.append(color)
    means = [statistics.mean for statistics in variants.values()]
    measured_trace = go.Scatter(
        x=_compute_error_rates(means),
        y=list(range(len(variants))),
        error_x=_create_error_bars(list(variants.values())),
        hovertext=[
            _format_statistics(statistics) + _format_hover_warnings(statistics.trials, translate)
            for statistics in variants.values()
        ],
        hoverinfo="text",
        marker={"color": colors, "size": 11},
        mode="markers",
        name=translate("experiment.ours"),
    )
    published = PUBLISHED_ACCURACIES.get((results.kind, results.teacher), {})
    published_by_row = {
        row: published[name] for row, name in enumerate(variants) if name in published
    }
    published_trace = go.Scatter(
        x=_compute_error_rates(list(published_by_row.values())),
        y=[row + 0.22 for row in published_by_row],
        text=[f"{value:.2%}" for value in published_by_row.values()],
        # On the side opposite the measured marker, so that they do not overlap.
        textposition=[
            "middle right" if value > means[row] else "middle left"
            for row, value in published_by_row.items()
        ],
        hoverinfo="text",
        marker={"color": palette.BASELINE, "symbol": "diamond-open", "size": 10},
        mode="markers+text",
        name=translate("experiment.paper"),
        cliponaxis=False,
    )
    bounds = [bound for item in variants.values() for bound in (item.minimum, item.maximum)]
    return create_figure(
        [measured_trace, published_trace] if published_by_row else [measured_trace],
        _create_accuracy_axis([*bounds, *published_by_row.values()], translate),
        create_labeled_axis("", labels) | {"autorange": "reversed", "showgrid": True},
        height=400,
    ).update_layout(margin_r=60)  # for the label of a published value at the end of the axis


def create_compression_chart(results: SweepResults, translate: Translator) -> go.Figure:
    """Accuracy against stored size, for the teacher, the students and each compression method."""
    assert results.teacher_accuracy is not None
    accuracy = results.teacher_accuracy
    students = dict(sorted(results.rows.items(), key=lambda item: item[1].trials[0].bytes))
    traces = [
        _create_size_trace(
            translate("role.teacher"),
            [(results.teacher_bytes, accuracy, f"{accuracy:.2%}")],
            line_color=palette.TEACHER,
            marker={"size": 14},
        ),
        _create_size_trace(
            translate("role.student"),
            [
                (
                    item.trials[0].bytes,
                    item.mean,
                    f"{_get_warning_prefix(item)}{name}: {_format_statistics(item)}",
                )
                for name, item in students.items()
            ],
            line_color=palette.STUDENT,
            error_y=_create_error_bars(list(students.values())),
            marker={"size": 12},
        ),
    ]
    for method, (color, symbol) in _BASELINE_STYLES.items():
        points = [
            (baseline.bytes, baseline.accuracy, f"{baseline.setting}: {baseline.accuracy:.2%}")
            for baseline in results.baselines
            if baseline.method == method
        ]
        if points:
            name, marker = translate(f"row.{method}"), {"symbol": symbol, "size": 8}
            traces.append(_create_size_trace(name, points, line_color=color, marker=marker))
    accuracies = [
        accuracy,
        *(baseline.accuracy for baseline in results.baselines),
        *(trial.value for trial in results.scores),
    ]
    size_axis = {
        "title": translate("experiment.size"),
        "type": "log",
        "dtick": "D2",
        "tickformat": ",",
    }
    return create_figure(
        traces, size_axis, _create_accuracy_axis(accuracies, translate), height=400
    )


def format_variant_label(kind: str, variant_name: str, translate: Translator) -> str:
    if variant_name == "teacher":
        return translate("role.teacher")
    if kind == "losses" and variant_name != "none":
        return " + ".join(translate(f"term.{name}") for name in variant_name.split("+"))
    return translate(f"row.{variant_name}")


def _create_size_trace(name: str, points: list[tuple[int, float, str]], **style: Any) -> go.Scatter:
    """Each point is (byte count, accuracy, hover text)."""
    byte_counts, accuracies, hover_texts = zip(*points, strict=True)
    return go.Scatter(
        x=[byte_count / 1000 for byte_count in byte_counts],
        y=_compute_error_rates(accuracies),
        hovertext=escape_labels(hover_texts),
        hovertemplate="%{hovertext}, %{x:,.0f} kB",
        mode="lines+markers",
        name=name,
        **style,
    )


def _get_warning_prefix(statistics: SeedStatistics) -> str:
    return f"{WARNING_SIGN} " if any(trial.warnings for trial in statistics.trials) else ""


def _format_hover_warnings(trials: list[TrialResult], translate: Translator) -> str:
    """The warnings of the first trial that has any. Plotly does not wrap hover text."""
    warnings = next((trial.warnings for trial in trials if trial.warnings), [])
    lines = textwrap.wrap(" ".join(map(translate.format_message, warnings)), width=50)
    return "".join(f"<br>{line}" for line in escape_labels(lines))


def _format_range(statistics: SeedStatistics, value_format: str) -> str:
    return f"{statistics.minimum:{value_format}} – {statistics.maximum:{value_format}}"


def _format_statistics(statistics: SeedStatistics) -> str:
    return f"{statistics.mean:.2%} ({_format_range(statistics, '.2%')})"


def _compute_error_rates(accuracies: Sequence[float]) -> np.ndarray:
    return np.array([max(1 - accuracy, _MIN_ERROR_RATE) for accuracy in accuracies])


def _create_error_bars(statistics: list[SeedStatistics]) -> dict[str, Any]:
    highest = _compute_error_rates([item.minimum for item in statistics])
    mean = _compute_error_rates([item.mean for item in statistics])
    lowest = _compute_error_rates([item.maximum for item in statistics])
    return {"array": highest - mean, "arrayminus": mean - lowest, "color": palette.BASELINE}


def _create_accuracy_axis(accuracies: Sequence[float], translate: Translator) -> dict[str, Any]:
    """A log axis of the error rate, labeled as accuracy, which resolves both 99.2% and 10%."""
    error_rates = _compute_error_rates(accuracies)
    spaced_rates = np.geomspace(error_rates.min(), error_rates.max(), 6)
    ticks = sorted({float(f"{rate:.2g}") for rate in spaced_rates})
    return {
        "title": translate("experiment.axis"),
        "type": "log",
        "autorange": "reversed",
        "tickvals": ticks,
        "ticktext": [f"{100 * (1 - tick):.4g}%" for tick in ticks],
    }
