"""The tables of the Losses page. Unlike the rest of `reporting`, this module imports torch."""

import math
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from dafl_core.analysis import loss_examples
from dafl_core.data.label_interpretation import LabelInterpretation
from dafl_core.data.probability_table import ProbabilityTable, find_validation_issues
from dafl_core.errors import format_truncated_list
from dafl_core.evaluation.metrics import compute_accuracy, compute_top_k_accuracy
from dafl_core.reporting import html, palette
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.svg_charts import build_histogram

_FORMULAS = {
    "square": "½ Σ (y − t)²",
    "cross_entropy": "−Σ t log y",
    "kl": "Σ t log(t / y)",
    "reverse_kl": "Σ y log(y / t)",
    "binary_cross_entropy": "−Σ [t log y + (1 − t) log(1 − y)]",
}
_MAX_CLASS_COUNT = 10
_MAX_INVALID_ROW_COUNT = 10


def format_label_interpretation(interpretation: LabelInterpretation, translate: Translator) -> str:
    cell, class_name = interpretation.example
    return translate(
        f"losses.labels_{interpretation.numbering}",
        column=interpretation.heading,
        cell=cell,
        name=class_name,
    )


def list_column_notes(table: ProbabilityTable, translate: Translator) -> list[str]:
    """Which columns of the user's table hold soft targets, and which are not used."""
    notes = [
        translate(f"losses.columns_{role}", columns=format_truncated_list(headings))
        for role, headings in (
            ("targets", table.target_headings),
            ("ignored", table.ignored_headings),
        )
        if headings
    ]
    if not table.target_headings and np.isnan(table.targets).all():
        notes.append(translate("losses.labels_missing"))
    return notes


def build_validation_table(
    probabilities: np.ndarray, class_names: Sequence[str], translate: Translator
) -> Markup | None:
    """The invalid rows, with each message in its cell; None if every row is a distribution."""
    issues = find_validation_issues(probabilities)
    if not issues:
        return None
    row_indices = list(dict.fromkeys(issue.row for issue in issues))[:_MAX_INVALID_ROW_COUNT]
    # The additional last column holds an issue of the row's sum.
    cells = {row: [*(f"{value:.3g}" for value in probabilities[row]), ""] for row in row_indices}
    for issue in issues:
        if issue.row in cells:
            values = probabilities[issue.row]
            value = values.sum() if issue.column is None else values[issue.column]
            message = translate(f"losses.fault_{issue.kind}", value=value)
            column = -1 if issue.column is None else issue.column
            cells[issue.row][column] = html.build_container("fault", message)
    header = [translate("losses.row"), *class_names, ""]
    return html.build_table(header, ([row + 1, *cells[row]] for row in row_indices))


def build_distribution_panel(
    title: str, probabilities: np.ndarray, class_names: Sequence[str], color: str
) -> Markup:
    """The most probable classes of one distribution, in index order."""
    bars = html.build_bar_list(
        (class_names[index], probabilities[index], f"{probabilities[index]:.1%}", color)
        for index in np.sort(np.argsort(-probabilities)[:_MAX_CLASS_COUNT])
    )
    return html.build_panel(title, bars)


def build_losses_table(
    predictions: np.ndarray, targets: np.ndarray, class_names: Sequence[str], translate: Translator
) -> Markup:
    totals = loss_examples.compute_totals(predictions, targets)
    rows = [
        [
            translate(f"losses.{name}"),
            _FORMULAS[name],
            html.build_bold(_format_loss(totals[name])),
            *map(_format_loss, terms[:_MAX_CLASS_COUNT]),
        ]
        for name, terms in loss_examples.compute_class_terms(predictions, targets).items()
    ]
    header = [
        *(translate(f"losses.{key}") for key in ("loss", "formula", "value")),
        *(translate("losses.class_term", name=name) for name in class_names[:_MAX_CLASS_COUNT]),
    ]
    note = html.build_container("note", translate("losses.convention"))
    return html.build_container("panel", html.build_table(header, rows), note)


def build_accuracy_metrics(
    predictions: np.ndarray, targets: np.ndarray, k: int, translate: Translator
) -> Markup:
    labels = targets.argmax(axis=1)
    accuracy = compute_accuracy(predictions.argmax(axis=1), labels)
    metrics = (
        ("live.accuracy", accuracy, "losses.accuracy_is"),
        ("losses.error_rate", 1 - accuracy, "losses.error_is"),
        ("losses.top_k", compute_top_k_accuracy(predictions, labels, k), "losses.top_k_is"),
    )
    elements = (
        html.build_metric(
            translate(label_key, k=k), _format_rate(value, len(labels)), translate(detail_key, k=k)
        )
        for label_key, value, detail_key in metrics
    )
    return html.build_container("stats", *elements)


def build_target_comparison(translate: Translator) -> Markup:
    """Each loss of one prediction, against a one-hot target and against a soft target."""
    example = loss_examples.EXAMPLES["soft"]
    predictions, class_names = example.predictions, example.classes
    targets_by_title = {
        translate("losses.onehot_target"): loss_examples.convert_to_onehot(example.targets),
        translate("losses.soft_target"): example.targets,
    }
    prediction_panel = build_distribution_panel(
        translate("losses.prediction"), predictions[0], class_names, palette.STUDENT
    )
    target_panels = [
        build_distribution_panel(title, targets[0], class_names, palette.TEACHER)
        for title, targets in targets_by_title.items()
    ]
    columns = [
        loss_examples.compute_totals(predictions, targets) for targets in targets_by_title.values()
    ]
    rows = (
        [translate(f"losses.{name}"), *(_format_loss(totals[name]) for totals in columns)]
        for name in _FORMULAS
    )
    return html.build_container(
        "stack",
        html.build_container("row", prediction_panel, *target_panels),
        html.build_table([translate("losses.loss"), *targets_by_title], rows),
    )


def build_epsilon_table(translate: Translator) -> Markup:
    rows = (
        [f"{probability:g}", "∞" if np.isinf(exact) else _format_loss(exact), _format_loss(stable)]
        for probability, exact, stable in loss_examples.compute_epsilon_rows()
    )
    keys = ("true_share", "without_epsilon", "with_epsilon")
    return html.build_table([translate(f"losses.{key}") for key in keys], rows)


def build_generator_losses_panel(
    logits: np.ndarray,
    activation: np.ndarray,
    weights: dict[str, float],
    class_names: Sequence[str],
    translate: Translator,
) -> Markup:
    """The weighted loss terms of three batches. The batch with the lowest sum is highlighted."""
    batches = loss_examples.compute_generator_batches(logits, activation, weights)
    best_name = min(batches, key=lambda name: batches[name][1]["generator"])
    panels = []
    for name, (counts, terms) in batches.items():
        title = translate(f"losses.batch_{name}")
        color = palette.GENERATED if name == best_name else palette.BASELINE
        chart = build_histogram(counts, class_names, title, (320, 110), color)
        rows = (
            [translate(f"losses.weighted_{term}"), _format_loss(value)]
            for term, value in terms.items()
        )
        panels.append(html.build_panel(title, chart, html.build_table([], rows)))
    summary = translate("losses.dafl_lead", winner=translate(f"losses.batch_{best_name}"))
    return html.build_container(
        "stack",
        html.build_notice(summary),
        html.build_container("row", *panels),
        html.build_container("note", translate("losses.dafl_note")),
    )


def _format_rate(value: float, row_count: int) -> str:
    """A percentage with enough decimals to resolve one of `row_count` rows."""
    decimal_count = max(1, math.ceil(math.log10(row_count)) - 2)
    return f"{round(100 * value, decimal_count):.10g}%"


def _format_loss(value: float) -> str:
    return f"{round(value, 4) + 0.0:.4f}"  # adding 0.0 converts −0.0 to 0.0
