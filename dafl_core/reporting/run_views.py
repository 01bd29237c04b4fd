"""A run's summary, warnings, accuracy and cost, for the pages and the report."""

import re
from collections.abc import Sequence

from markupsafe import Markup

from dafl_core.config.run_config import RunConfig
from dafl_core.reporting import html, palette
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.control import read_control
from dafl_core.storage.run import Run
from dafl_core.storage.run_summary import count_real_images
from dafl_core.storage.schema import Evaluation, ModelProfile, RunEstimate, State
from dafl_core.storage.verdict import list_run_warnings

_GENERATED_ID_PATTERN = re.compile(r"\d{8}-\d{6}-([0-9a-f]{4})")


def format_run_label(run: Run, translate: Translator) -> str:
    """Unique in a store: it ends with the time and the ID's random part, or with the whole ID."""
    config = run.config
    default_name = config.recipe
    if config.resolved_recipe.source.uses_generator:
        default_name += f" α={config.alpha:g} β={config.beta:g}"
        if config.onehot != RunConfig.onehot:
            default_name += f" {translate('weights.onehot')}={config.onehot:g}"
    suffix = run.id
    if run.is_recorded:
        suffix = translate("run.recorded")
    elif id_match := _GENERATED_ID_PATTERN.fullmatch(run.id):
        suffix = f"{run.created:%H:%M:%S} #{id_match[1]}"
    return f"{run.name or default_name} · {suffix}"


def format_teacher_name(teacher: str) -> str:
    """The last component of a POSIX or Windows path; a run may come from either system."""
    return teacher.replace("\\", "/").rpartition("/")[2]


def build_run_details(run: Run, translate: Translator) -> list[str]:
    """Children for a headline: tags, the name, the config and the weight changes."""
    config, history = run.config, run.list_history()
    details: list[str] = []
    if run.is_recorded:
        details.append(html.build_tag(translate("run.recorded")))
    if any(segment.selected_on_real_data for segment in history):
        details.append(html.build_tag(translate("run.selected")))
    if not all(segment.data_free for segment in history):
        details.append(html.build_tag(translate("run.not_data_free")))
    if run.name:
        details.append(f"{run.name} · ")
    uses_generator = config.resolved_recipe.source.uses_generator
    description = translate(
        "run.described" if uses_generator else "run.described_without_weights",
        teacher=format_teacher_name(config.teacher),
        recipe=config.recipe,
        alpha=config.alpha,
        beta=config.beta,
        onehot=config.onehot,
    )
    if (
        run.has_started
        and (config.searches_student or config.precision)
        and not (estimate := run.estimate).is_student_pending
    ):
        side = max(run.get_stored_variant("student").resolution)
        description += " " + translate("run.delivered", precision=estimate.precision, side=side)
    if change_count := len(run.read_weight_changes()):
        description += " " + translate("run.steered", count=change_count)
    if len(history) > 1:
        seconds = format_seconds(history[-1].seconds)
        description += " " + translate("run.continued", count=len(history), seconds=seconds)
    return [*details, description]


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.{0 if seconds >= 9.95 else 1}f}"


def format_latency(milliseconds: float) -> str:
    return f"{milliseconds:{'.3g' if milliseconds < 100 else ',.0f'}} ms"


def format_evaluation_note(estimate: RunEstimate, translate: Translator) -> str:
    if estimate.eval_name is None:
        return translate("run.no_labels")
    return translate("run.measured_on", name=estimate.eval_name, size=estimate.eval_size)


def format_run_summary(run: Run, translate: Translator) -> str:
    """The result of the student's whole history, or the run's state if it has no result."""
    status = run.status
    if status.final_metrics is None:
        is_paused = status.state.is_active and read_control(run).is_paused
        return translate("verdict.paused" if is_paused else f"verdict.{status.state.value}")
    estimate, history, evaluation = run.estimate, run.list_history(), run.get_primary_evaluation()
    real_image_count = count_real_images(history)
    images_key = "verdict.given_images" if real_image_count else "verdict.no_images"
    if not real_image_count and any(segment.selected_on_real_data for segment in history):
        images_key = "verdict.selection_images"
    prefix = "verdict.fast_" if run.config.searches_student and estimate.speedup else "verdict."
    values = {
        "speedup": estimate.speedup,
        "size": estimate.student.parameters / estimate.teacher.parameters,
        "seconds": format_seconds(sum(segment.seconds for segment in history)),
        "images": translate(images_key, count=real_image_count),
    }
    has_warnings = bool(list_run_warnings(run))
    if evaluation is None:
        key = "verdict.unknown_with_warnings" if has_warnings else f"{prefix}unknown"
        return translate(key, **values)
    student, teacher = evaluation.accuracy, evaluation.teacher_accuracy
    if has_warnings or not teacher or status.state == State.FAILED:
        return translate("verdict.with_warnings", student=student, teacher=teacher, **values)
    return translate(f"{prefix}kept", kept=student / teacher, **values)


def build_run_warnings(run: Run, translate: Translator) -> list[Markup]:
    """At most one notice, for an early end, an error and the verdict's warnings."""
    status, messages = run.status, []
    if status.state in (State.FAILED, State.INTERRUPTED, State.STOPPED):
        messages.append(translate(f"trouble.{status.state.value}"))
    messages += map(translate.format_message, filter(None, [status.message]))
    messages += map(translate.format_message, list_run_warnings(run))
    # A forecast, which the result supersedes. Every step is intended in a budget of steps.
    if status.state.is_active and run.has_started and not run.config.steps:
        messages += format_budget_warnings(run.estimate, translate)
    return [html.build_notice(" ".join(messages), warning=True)] if messages else []


def format_budget_warnings(estimate: RunEstimate, translate: Translator) -> list[str]:
    if not (seconds := estimate.suggested_seconds):
        return []
    steps = format_step_count(estimate.expected_steps, translate)
    return [translate("trouble.short", steps=steps, seconds=seconds)]


def format_step_count(step_count: int, translate: Translator) -> str:
    return translate("stat.one_step" if step_count == 1 else "stat.steps", steps=step_count)


def build_accuracy_panel(run: Run, noise_baseline: Run | None, translate: Translator) -> Markup:
    evaluation = run.get_primary_evaluation()
    teacher_accuracy = evaluation.teacher_accuracy if evaluation else run.estimate.teacher_accuracy
    accuracies = [
        ("teacher", teacher_accuracy, palette.TEACHER),
        ("student", evaluation.accuracy if evaluation else None, palette.STUDENT),
    ]
    note = format_evaluation_note(run.estimate, translate)
    if evaluation:
        note = translate("run.measured_on", name=evaluation.eval_name, size=evaluation.eval_size)
    elif (metrics := run.status.final_metrics) and (estimate := metrics.agreement_estimate):
        note += " " + translate("run.estimate", low=estimate.low, high=estimate.high)
    if noise_baseline and evaluation:
        noise_accuracies = {
            (item.eval_name, item.eval_size): item.accuracy
            for item in noise_baseline.list_evaluations()
        }
        noise_accuracy = noise_accuracies.get((evaluation.eval_name, evaluation.eval_size))
        accuracies.append(("noise", noise_accuracy, palette.BASELINE))
        progress = noise_baseline.status.progress
        note += " " + translate(
            "overview.noise_note",
            seconds=format_seconds(progress.seconds),
            steps=format_step_count(progress.step, translate),
        )
    bars = html.build_bar_list(
        (
            translate(f"role.{role}"),
            accuracy or 0,
            translate("run.unknown") if accuracy is None else f"{accuracy:.2%}",
            color,
        )
        for role, accuracy, color in accuracies
    )
    return html.build_panel(translate("overview.accuracy"), bars, note=note)


def build_evaluations_table(evaluations: Sequence[Evaluation], translate: Translator) -> Markup:
    header = [
        translate("evaluations.dataset"),
        translate("evaluations.size"),
        translate("role.student"),
        translate("role.teacher"),
        translate("evaluations.agreement"),
    ]
    rows = [
        (
            item.eval_name,
            f"{item.eval_size:,}",
            *(f"{value:.2%}" for value in (item.accuracy, item.teacher_accuracy, item.agreement)),
        )
        for item in evaluations
    ]
    return html.build_panel(translate("evaluations.title"), html.build_table(header, rows))


def build_cost_metrics(estimate: RunEstimate, translate: Translator) -> list[Markup]:
    if estimate.is_student_pending:
        return []
    teacher_values = _format_profile(estimate.teacher)
    return [
        html.build_metric(
            translate(f"stat.{key}"), value, translate("stat.teacher", value=teacher_values[key])
        )
        for key, value in _format_profile(estimate.student).items()
        if key != "latency" or estimate.latency_setting
    ]


def build_cost_panel(run: Run, translate: Translator) -> Markup:
    """Time and real images are totals over the student's history."""
    history = run.list_history()
    return html.build_container(
        "stats",
        *build_cost_metrics(run.estimate, translate),
        html.build_metric(
            translate("stat.seconds"),
            f"{sum(segment.seconds for segment in history):,.1f}",
            format_step_count(sum(segment.steps for segment in history), translate),
        ),
        html.build_metric(
            translate("stat.real"),
            f"{count_real_images(history):,}" if run.status.final_metrics else "–",
            translate("stat.in_training"),
        ),
    )


def _format_profile(profile: ModelProfile) -> dict[str, str]:
    return {
        "parameters": f"{profile.parameters:,}",
        "flops": html.format_si(profile.flops),
        "size": html.format_si(profile.bytes, "B"),
        "latency": format_latency(profile.latency_ms or 0),
    }
