"""The check of a user's teacher before a run."""

from markupsafe import Markup

from dafl_core.reporting import html, result_panels, run_views
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.schema import RunProfile


def build_check_warnings(profile: RunProfile, translate: Translator) -> list[Markup]:
    messages = dict.fromkeys([*profile.warnings, *profile.student_warnings])
    warnings = [*map(translate.format_message, messages)]
    warnings += run_views.format_budget_warnings(profile, translate)
    return [html.build_notice(text, warning=True) for text in warnings]


def build_profile(profile: RunProfile, translate: Translator) -> list[Markup]:
    """Warnings come first, so that the summary below them does not read as success."""
    is_untrained = profile.is_student_teacher and not profile.is_student_pending
    sentences = [
        translate(
            "model.expected_untrained" if is_untrained else "model.expected",
            arch=profile.arch,
            seconds=profile.budget_seconds,
            steps=run_views.format_step_count(profile.expected_steps, translate),
        ),
        translate("run.device", device=profile.device),
    ]
    if profile.is_student_pending:
        sentences.append(translate("model.pending"))
    if profile.teacher_accuracy is not None:
        sentences.append(translate("model.teacher_scores", accuracy=profile.teacher_accuracy))
    sentences.append(run_views.format_evaluation_note(profile, translate))
    return [
        *build_check_warnings(profile, translate),
        html.build_notice(" ".join(sentences)),
        *(html.build_notice(translate.format_message(note)) for note in profile.notes),
        html.build_container("stats", *result_panels.build_cost_metrics(profile, translate)),
    ]
