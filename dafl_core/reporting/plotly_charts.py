"""Interactive Plotly charts, for finished runs and for the Losses page."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from dafl_core.evaluation.metrics import compute_class_accuracy, compute_confusion_matrix
from dafl_core.reporting import palette
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.arrays import Predictions, RepresentationAnalysis

MAX_CLASS_COUNT = 20
_MAX_ANNOTATED_HEATMAP_SIZE = 16
_FONT = {"size": 14}


def escape_labels(labels: Iterable[object]) -> list[str]:
    """Plotly interprets HTML tags in labels."""
    return [html.escape(str(label), quote=False) for label in labels]


def create_figure(
    traces: Sequence[Any], x_axis: dict[str, Any], y_axis: dict[str, Any], height: int = 300
) -> go.Figure:
    layout = {
        "xaxis": {"tickfont": _FONT, "automargin": True} | x_axis,
        "yaxis": {"tickfont": _FONT, "automargin": True} | y_axis,
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "x": 0},
        "template": "none",
        "dragmode": False,  # so that a swipe over a chart scrolls the page
        "font": _FONT,
    }
    return go.Figure(traces, layout)


def create_labeled_axis(title: str, labels: Sequence[object]) -> dict[str, Any]:
    # A numeric axis, because a categorical one would merge classes with equal names.
    return {
        "title": title,
        "tickvals": list(range(len(labels))),
        "ticktext": escape_labels(labels),
        "showgrid": False,
        "zeroline": False,
    }


def create_line_chart(
    series: Sequence[tuple[str, Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]],
    x_title: str,
    y_title: str,
    *,
    percent: bool = False,
) -> go.Figure:
    """Each series is (name, x values, y values)."""
    traces = [
        go.Scatter(
            x=x,
            y=y,
            name=escape_labels([name])[0],
            mode="lines",
            line_color=palette.SERIES[index % len(palette.SERIES)],
        )
        for index, (name, x, y) in enumerate(series)
    ]
    y_axis = {"title": y_title} | ({"tickformat": ".1%"} if percent else {})
    return create_figure(traces, {"title": x_title}, y_axis)


def create_heatmap(
    values: np.ndarray,
    rows: tuple[str, Sequence[object]],
    columns: tuple[str, Sequence[object]],
    minimum: float,
    decimals: int = 2,
) -> go.Figure:
    """`rows` and `columns` are (axis title, labels). A negative `minimum` diverges the colormap."""
    colors = [f"rgb{color}" for color in (palette.NEGATIVE, palette.ZERO, palette.POSITIVE)]
    value_template = f"%{{z:.{decimals}f}}"
    trace = go.Heatmap(
        z=values.astype(float),
        zmin=minimum,
        zmax=max(1, float(values.max())),
        colorscale=colors if minimum < 0 else colors[1:],
        texttemplate=value_template if max(values.shape) <= _MAX_ANNOTATED_HEATMAP_SIZE else None,
        hovertemplate=f"%{{y}}, %{{x}}: {value_template}<extra></extra>",
    )
    y_axis = create_labeled_axis(*rows) | {"autorange": "reversed"}
    return create_figure([trace], create_labeled_axis(*columns), y_axis, height=380)


def create_feature_space_chart(
    analysis: RepresentationAnalysis, class_names: Sequence[str], translate: Translator
) -> go.Figure:
    traces = [
        go.Scatter(
            x=analysis.pca_points[mask, 0],
            y=analysis.pca_points[mask, 1],
            text=escape_labels(class_names[index] for index in analysis.point_classes[mask]),
            name=translate(f"role.{role}"),
            mode="markers",
            marker={"color": color, "symbol": symbol, "opacity": 0.75},
        )
        for role, mask, color, symbol in (
            ("generated", analysis.point_is_real == 0, palette.GENERATED, "circle"),
            ("real", analysis.point_is_real == 1, palette.REAL, "x"),
        )
    ]
    x_axis, y_axis = ({"title": translate("data.axis", number=number)} for number in (1, 2))
    return create_figure(traces, x_axis, y_axis, height=380)


def create_confusion_chart(
    predictions: Predictions, class_names: Sequence[str], translate: Translator
) -> go.Figure:
    classes = np.arange(len(class_names))
    if len(classes) > MAX_CLASS_COUNT:
        classes = _select_least_accurate_classes(predictions, len(classes))
    labels = [class_names[int(index)] for index in classes]
    return create_heatmap(
        compute_confusion_matrix(predictions.student, predictions.labels, classes),
        (translate("role.label"), labels),
        (translate("role.student"), labels),
        minimum=0,
        decimals=0,
    )


def create_class_accuracy_chart(
    predictions: Predictions, class_names: Sequence[str], translate: Translator
) -> go.Figure:
    classes = _select_least_accurate_classes(predictions, len(class_names))
    traces = [
        go.Bar(
            y=compute_class_accuracy(predicted, predictions.labels, len(class_names))[classes],
            name=translate(f"role.{role}"),
            marker_color=color,
        )
        for role, predicted, color in (
            ("teacher", predictions.teacher, palette.TEACHER),
            ("student", predictions.student, palette.STUDENT),
        )
    ]
    x_axis = create_labeled_axis("", [class_names[index] for index in classes])
    return create_figure(traces, x_axis, {"title": translate("live.accuracy"), "tickformat": ".0%"})


def _select_least_accurate_classes(predictions: Predictions, class_count: int) -> np.ndarray:
    """At most MAX_CLASS_COUNT classes that have images, by student accuracy, in index order."""
    accuracy = compute_class_accuracy(predictions.student, predictions.labels, class_count)
    selected_count = min(MAX_CLASS_COUNT, int(np.isfinite(accuracy).sum()))
    return np.sort(np.argsort(accuracy, kind="stable")[:selected_count])
