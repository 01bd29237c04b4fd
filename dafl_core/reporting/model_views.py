"""The check of a user's teacher before a run."""

from markupsafe import Markup

from dafl_core.reporting import html, run_views
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.schema import RunEstimate


def build_estimate(estimate: RunEstimate, translate: Translator) -> list[Markup]:
    """Warnings come first, so that the summary below them does not read as success."""
    warnings = list(map(translate.format_message, estimate.warnings))
    warnings += run_views.format_budget_warnings(estimate, translate)
    sentences = [
        translate(
            "model.expected",
            arch=estimate.arch,
            seconds=estimate.budget_seconds,
            steps=run_views.format_step_count(estimate.expected_steps, translate),
        )
    ]
    if estimate.is_student_pending:
        sentences.append(translate("model.pending"))
    if estimate.teacher_accuracy is not None:
        sentences.append(translate("model.teacher_scores", accuracy=estimate.teacher_accuracy))
    sentences.append(run_views.format_evaluation_note(estimate, translate))
    return [
        *(html.build_notice(text, warning=True) for text in warnings),
        html.build_notice(" ".join(sentences)),
        *(html.build_notice(translate.format_message(note)) for note in estimate.notes),
        html.build_container("stats", *run_views.build_cost_metrics(estimate, translate)),
    ]
