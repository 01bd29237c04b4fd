"""A run's label, summary and warnings, for the pages and the report."""

import re

from markupsafe import Markup

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import Message
from dafl_core.reporting import html
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.control import read_control
from dafl_core.storage.quality_warnings import list_missed_targets, list_run_warnings
from dafl_core.storage.run import Run
from dafl_core.storage.run_summary import count_real_images
from dafl_core.storage.schema import RunProfile, State

_GENERATED_ID_PATTERN = re.compile(r"\d{8}-\d{6}-([0-9a-f]{4})")


def format_run_label(run: Run, translate: Translator) -> str:
    """Unique in a store: it ends with the time and the ID's random part, or with the whole ID."""
    config = run.config
    default_name = config.recipe
    if config.keeps_teacher:
        default_name = f"{translate('role.teacher')} {config.precision or 'float32'}"
    elif config.requested_recipe.source.uses_generator:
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


def has_teacher_weights(run: Run) -> bool:
    """Whether the run's student is the teacher itself, at any precision and resolution."""
    if not run.has_started:
        return run.config.keeps_teacher
    profile = run.profile
    return profile.is_student_teacher and not profile.is_student_pending


def get_init_name(run: Run) -> str:
    """Where the student's weights came from: `inherit`, `scratch`, `continued` or `teacher`."""
    return "teacher" if has_teacher_weights(run) else run.profile.init


def has_missed_target(run: Run) -> bool:
    """Such a run has the state `failed`, and a complete result."""
    status = run.status
    has_result = status.state == State.FAILED and status.final_metrics is not None
    return has_result and status.message in list_missed_targets(run)


def format_state(run: Run, translate: Translator) -> str:
    return translate(
        "state.missed" if has_missed_target(run) else f"state.{run.status.state.value}"
    )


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
    uses_generator = config.requested_recipe.source.uses_generator
    description = translate(
        "run.described" if uses_generator else "run.described_without_weights",
        teacher=format_teacher_name(config.teacher),
        recipe=config.recipe,
        alpha=config.alpha,
        beta=config.beta,
        onehot=config.onehot,
    )
    if config.keeps_teacher:
        description = translate(
            "run.described_untrained", teacher=format_teacher_name(config.teacher)
        )
    elif has_teacher_weights(run):
        description += " " + translate("run.teacher_delivered")
    elif (
        run.has_started
        and (config.searches_student or config.precision)
        and not (profile := run.profile).is_student_pending
    ):
        side = max(run.get_stored_spec("student").resolution)
        description += " " + translate("run.delivered", precision=profile.precision, side=side)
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


def format_evaluation_note(profile: RunProfile, translate: Translator) -> str:
    if profile.eval_name is None:
        return translate("run.no_labels")
    return translate("run.measured_on", name=profile.eval_name, size=profile.eval_size)


def format_run_summary(run: Run, translate: Translator) -> str:
    """The result of the student's whole history, or the run's state if it has no result."""
    status = run.status
    if status.final_metrics is None:
        is_paused = status.state.is_active and read_control(run).is_paused
        if status.state == State.RUNNING and run.config.keeps_teacher and not is_paused:
            return translate("verdict.calibrating")
        return translate("verdict.paused" if is_paused else f"verdict.{status.state.value}")
    profile, history, evaluation = run.profile, run.list_history(), run.get_primary_evaluation()
    real_image_count = count_real_images(history)
    images_key = "verdict.given_images" if real_image_count else "verdict.no_images"
    if not real_image_count and any(segment.selected_on_real_data for segment in history):
        images_key = "verdict.selection_images"
    prefix = "verdict.fast_" if run.config.searches_student and profile.speedup else "verdict."
    values = {
        "speedup": profile.speedup,
        "size": profile.student.parameters / profile.teacher.parameters,
        "seconds": format_seconds(sum(segment.seconds for segment in history)),
        "images": translate(images_key, count=real_image_count),
    }
    has_warnings = status.state == State.FAILED or bool(list_run_warnings(run))
    if has_teacher_weights(run):
        return _format_teacher_summary(run, translate, has_warnings=has_warnings)
    if has_missed_target(run):
        return f"{translate('verdict.missed')} {_format_scores(run, translate)}"
    if evaluation is None:
        key = "verdict.unknown_with_warnings" if has_warnings else f"{prefix}unknown"
        return translate(key, **values)
    student, teacher = evaluation.accuracy, evaluation.teacher_accuracy
    if has_warnings or not teacher:
        return translate("verdict.with_warnings", student=student, teacher=teacher, **values)
    return translate(f"{prefix}kept", kept=student / teacher, **values)


def list_run_messages(run: Run) -> list[Message]:
    """The run's error and the quality warnings, each once: a missed target is both."""
    return list(dict.fromkeys(filter(None, [run.status.message, *list_run_warnings(run)])))


def build_run_warnings(run: Run, translate: Translator) -> list[Markup]:
    """At most one notice, for an early end, an error and the quality warnings."""
    text = format_run_warnings(run, list_run_messages(run), translate)
    return [html.build_notice(text, warning=True)] if text else []


def format_run_warnings(run: Run, warnings: list[Message], translate: Translator) -> str:
    """`warnings` are from `list_run_messages`."""
    status, messages = run.status, []
    is_early_end = status.state in (State.FAILED, State.INTERRUPTED, State.STOPPED)
    if is_early_end and not has_missed_target(run):
        messages.append(translate(f"trouble.{status.state.value}"))
    messages += map(translate.format_message, warnings)
    if has_missed_target(run):
        messages.append(translate("trouble.missed"))
    # A forecast, which the result supersedes. Every step is intended in a budget of steps.
    if status.state.is_active and run.has_started and not run.config.steps:
        messages += format_budget_warnings(run.profile, translate)
    return " ".join(messages)


def build_run_notes(run: Run, translate: Translator) -> list[Markup]:
    """The device that the run used, and what it assumed or fell back to."""
    if not run.has_started:
        return []
    profile = run.profile
    notes = [translate("run.device", device=profile.device)]
    notes += map(translate.format_message, dict.fromkeys(profile.notes))
    return [html.build_container("note", " ".join(notes))]


def format_budget_warnings(profile: RunProfile, translate: Translator) -> list[str]:
    if not (seconds := profile.suggested_seconds):
        return []
    steps = format_step_count(profile.expected_steps, translate)
    return [translate("trouble.short", steps=steps, seconds=seconds)]


def format_step_count(step_count: int, translate: Translator) -> str:
    return translate("stat.one_step" if step_count == 1 else "stat.steps", steps=step_count)


def _format_teacher_summary(run: Run, translate: Translator, *, has_warnings: bool) -> str:
    """For a run whose result has the teacher's own weights."""
    teacher, student = map(run.get_stored_spec, ("teacher", "student"))
    sentences = [translate("verdict.check")] if has_warnings else []
    if has_missed_target(run):
        sentences = [translate("verdict.missed")]
    if (student.precision, student.resolution) == (teacher.precision, teacher.resolution):
        is_limited = run.config.max_drop is not None and run.status.state == State.FINISHED
        sentences.append(translate("verdict.none_faster" if is_limited else "verdict.unchanged"))
    else:
        side = max(student.resolution)
        sentences += [
            translate("verdict.converted", precision=student.precision, side=side),
            _format_scores(run, translate),
        ]
    return " ".join(sentences)


def _format_scores(run: Run, translate: Translator) -> str:
    """The speed and the accuracy of the run's file, without a judgment."""
    speedup, evaluation = run.profile.speedup, run.get_primary_evaluation()
    speed = translate("verdict.speed", speedup=speedup) + " " if speedup else ""
    if evaluation is None:
        return speed + translate("verdict.unknown_accuracy")
    return speed + translate(
        "verdict.scores", student=evaluation.accuracy, teacher=evaluation.teacher_accuracy
    )
