"""A run's evaluations, and the recall of each class."""

from collections import Counter
from collections.abc import Sequence

from markupsafe import Markup

from dafl_core.reporting import html
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.schema import ClassRecall, Evaluation

_VISIBLE_CLASS_COUNT = 10


def list_evaluation_labels(evaluations: Sequence[Evaluation], translate: Translator) -> list[str]:
    """Unique: a repeated name is followed by the key that `dafl evaluate --remove` takes."""
    name_counts = Counter(item.eval_name for item in evaluations)

    def format_label(item: Evaluation) -> str:
        if name_counts[item.eval_name] == 1:
            return item.eval_name
        suffix = translate("evaluations.own") if item.is_own else item.eval_id or item.eval_size
        return f"{item.eval_name} ({suffix})"

    return list(map(format_label, evaluations))


def build_evaluations_table(evaluations: Sequence[Evaluation], translate: Translator) -> Markup:
    header = [
        translate("evaluations.dataset"),
        translate("evaluations.size"),
        translate("role.student"),
        translate("role.teacher"),
        translate("evaluations.agreement"),
    ]
    labels = list_evaluation_labels(evaluations, translate)
    rows = [
        (
            label,
            f"{item.eval_size:,}",
            *(f"{value:.2%}" for value in (item.accuracy, item.teacher_accuracy, item.agreement)),
        )
        for label, item in zip(labels, evaluations, strict=True)
    ]
    return html.build_panel(translate("evaluations.title"), html.build_table(header, rows))


def build_recall_panels(evaluations: Sequence[Evaluation], translate: Translator) -> list[Markup]:
    """Empty if no evaluation has the recall of its classes, as in a run of 0.2.0."""
    labels = list_evaluation_labels(evaluations, translate)
    panels = [
        html.build_panel(
            translate("recall.title", name=label),
            build_recall_table(item.recall_by_class, translate("role.student"), translate),
        )
        for label, item in zip(labels, evaluations, strict=True)
        if item.recall_by_class
    ]
    note = html.build_container("note", translate("recall.note"))
    return [html.build_container("recalls", *panels), note] if panels else []


def build_recall_table(
    recalls: Sequence[ClassRecall], model_label: str, translate: Translator
) -> Markup:
    """The largest loss is first. Classes after the first _VISIBLE_CLASS_COUNT are collapsed."""
    header = [
        translate("recall.class"),
        translate("evaluations.size"),
        translate("role.teacher"),
        model_label,
        translate("recall.change"),
    ]
    rows = [
        (
            item.name,
            f"{item.count:,}",
            f"{item.teacher_recall:.1%}",
            f"{item.recall:.1%}",
            f"{100 * (item.recall - item.teacher_recall):+z.1f}".replace("+0.0", "0.0"),
        )
        for item in sorted(
            recalls, key=lambda item: (item.recall - item.teacher_recall, -item.count)
        )
    ]
    elements = [html.build_table(header, rows[:_VISIBLE_CLASS_COUNT])]
    if other_rows := rows[_VISIBLE_CLASS_COUNT:]:
        summary = translate("recall.others", count=len(other_rows))
        elements.append(html.build_details(summary, html.build_table(header, other_rows)))
    return html.build_container("recall", *elements)
