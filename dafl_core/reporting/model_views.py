"""The check of a user's teacher before a run."""

from markupsafe import Markup

from dafl_core.reporting import html, result_panels, run_views
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.schema import RunEstimate


def build_check_warnings(estimate: RunEstimate, translate: Translator) -> list[Markup]:
    messages = dict.fromkeys([*estimate.warnings, *estimate.student_warnings])
    warnings = [*map(translate.format_message, messages)]
    warnings += run_views.format_budget_warnings(estimate, translate)
    return [html.build_notice(text, warning=True) for text in warnings]


def build_estimate(estimate: RunEstimate, translate: Translator) -> list[Markup]:
    """Warnings come first, so that the summary below them does not read as success."""
    is_untrained = estimate.is_student_teacher and not estimate.is_student_pending
    sentences = [
        translate(
            "model.expected_untrained" if is_untrained else "model.expected",
            arch=estimate.arch,
            seconds=estimate.budget_seconds,
            steps=run_views.format_step_count(estimate.expected_steps, translate),
        ),
        translate("run.device", device=estimate.device),
    ]
    if estimate.is_student_pending:
        sentences.append(translate("model.pending"))
    if estimate.teacher_accuracy is not None:
        sentences.append(translate("model.teacher_scores", accuracy=estimate.teacher_accuracy))
    sentences.append(run_views.format_evaluation_note(estimate, translate))
    return [
        *build_check_warnings(estimate, translate),
        html.build_notice(" ".join(sentences)),
        *(html.build_notice(translate.format_message(note)) for note in estimate.notes),
        html.build_container("stats", *result_panels.build_cost_metrics(estimate, translate)),
    ]
