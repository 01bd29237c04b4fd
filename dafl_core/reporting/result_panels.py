"""A run's accuracy and cost, beside its teacher's."""

from markupsafe import Markup

from dafl_core.reporting import html, palette
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.run_views import (
    format_evaluation_note,
    format_latency,
    format_seconds,
    format_step_count,
)
from dafl_core.storage.queries import find_matching_evaluation
from dafl_core.storage.run import Run
from dafl_core.storage.run_summary import count_real_images
from dafl_core.storage.schema import ModelProfile, RunProfile


def build_accuracy_panel(run: Run, noise_baseline: Run | None, translate: Translator) -> Markup:
    evaluation = run.get_primary_evaluation()
    teacher_accuracy = evaluation.teacher_accuracy if evaluation else run.profile.teacher_accuracy
    accuracies = [
        ("teacher", teacher_accuracy, palette.TEACHER),
        ("student", evaluation.accuracy if evaluation else None, palette.STUDENT),
    ]
    note = format_evaluation_note(run.profile, translate)
    if evaluation:
        note = translate("run.measured_on", name=evaluation.eval_name, size=evaluation.eval_size)
    elif (metrics := run.status.final_metrics) and (estimate := metrics.agreement_estimate):
        note += " " + translate("run.estimate", low=estimate.low, high=estimate.high)
    if noise_baseline and evaluation:
        noise = find_matching_evaluation(noise_baseline, evaluation)
        accuracies.append(("noise", noise.accuracy if noise else None, palette.BASELINE))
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


def build_cost_metrics(profile: RunProfile, translate: Translator) -> list[Markup]:
    if profile.is_student_pending:
        return []
    has_files = bool(profile.teacher.file_bytes and profile.student.file_bytes)
    teacher_values = _format_profile(profile.teacher, has_files)
    return [
        html.build_metric(
            translate(f"stat.{key}"), value, translate("stat.teacher", value=teacher_values[key])
        )
        for key, value in _format_profile(profile.student, has_files).items()
        if key != "latency" or profile.latency_setting
    ]


def build_cost_panel(run: Run, translate: Translator) -> Markup:
    """Time and real images are totals over the student's history."""
    history = run.list_history()
    return html.build_container(
        "stats",
        *build_cost_metrics(run.profile, translate),
        html.build_metric(
            translate("stat.seconds"),
            f"{sum(segment.seconds for segment in history):,.1f}",
            translate("stat.no_training")
            if run.config.keeps_teacher
            else format_step_count(sum(segment.steps for segment in history), translate),
        ),
        html.build_metric(
            translate("stat.real"),
            f"{count_real_images(history):,}" if run.status.final_metrics else "–",
            translate("stat.in_calibration" if run.config.keeps_teacher else "stat.in_training"),
        ),
    )


def _format_profile(profile: ModelProfile, has_file: bool) -> dict[str, str]:
    """The size is that of the ONNX file if `has_file`, and otherwise that of the weights."""
    return {
        "parameters": f"{profile.parameters:,}",
        "flops": html.format_si(profile.flops),
        "size" if has_file else "weights": html.format_si(
            (has_file and profile.file_bytes) or profile.bytes, "B"
        ),
        "latency": format_latency(profile.latency_ms or 0),
    }
