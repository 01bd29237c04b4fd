"""The warnings about a run's student. They are derived on reading, so they cover every format."""

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import Message
from dafl_core.storage import file_warnings
from dafl_core.storage.run import Run
from dafl_core.storage.schema import Evaluation, FinalMetrics, State

# Within this of the teacher on labeled images, a collapsed generator has done no harm.
_NEGLIGIBLE_ACCURACY_DROP = 0.02
# Synthetic images are more ambiguous than real ones, so even a good student scores only about 0.8.
_MIN_SYNTHETIC_AGREEMENT = 0.72
MIN_SPEEDUP_RATIO = 0.95  # of --speedup; the rest is the noise of timing


def list_run_warnings(run: Run) -> list[Message]:
    """Empty for a good student. Those about the teacher come first, as they explain the rest."""
    if not run.has_started:
        return []
    evaluations, profile, status = run.list_evaluations(), run.profile, run.status
    warnings = list_teacher_warnings(run, evaluations) + profile.student_warnings
    for evaluation in evaluations:
        warnings += file_warnings.list_accuracy_warnings(evaluation, get_advice(run.config))
    if metrics := status.final_metrics:
        conclusive = list(filter(run.is_conclusive, evaluations))
        drop = max((item.teacher_accuracy - item.accuracy for item in conclusive), default=1)
        is_harmless = drop <= _NEGLIGIBLE_ACCURACY_DROP or profile.is_student_teacher
        if metrics.collapsed and not is_harmless:
            warnings.append(_describe_collapse(run, metrics))
        if not conclusive:
            warnings += _list_unlabeled_warnings(run, metrics, has_evaluations=bool(evaluations))
    warnings += file_warnings.list_speed_warnings(profile.speedup)
    warnings += list_missed_targets(run)
    if status.message and status.state != State.FAILED:  # why the run could not export its student
        warnings.append(status.message)
    return list(dict.fromkeys(warnings))


def list_teacher_warnings(run: Run, evaluations: list[Evaluation]) -> list[Message]:
    """They hold for every file of the run."""
    return run.profile.warnings + [warning for item in evaluations for warning in item.warnings]


def get_advice(config: RunConfig) -> Message:
    """How to get a more accurate student, in the flags that `config` uses."""
    if config.keeps_teacher:
        return Message("This teacher does not tolerate int8. Keep it in float32.")
    if config.max_drop is not None:
        return Message("Try a lower --max-drop.")
    budget_flag = "--steps" if config.steps else "--seconds"
    if config.speedup:
        return Message(t"Try a larger {budget_flag} or a lower --speedup.")
    return Message(t"Try a larger {budget_flag} or a wider --student.")


def list_missed_targets(run: Run) -> list[Message]:
    """By how much the student misses --speedup or --max-drop."""
    config, speedup, warnings = run.config, run.profile.speedup, []
    if config.speedup and speedup and speedup < MIN_SPEEDUP_RATIO * config.speedup:
        warnings.append(
            Message(
                t"--speedup {config.speedup:g} was missed by {1 - speedup / config.speedup:.1%}. "
                t"The fastest student is {speedup:.2f} times as fast as the teacher on this "
                t"machine, and is kept."
            )
        )
    if config.max_drop is not None:
        evaluations = run.list_evaluations()
        for evaluation in evaluations:
            warnings += file_warnings.list_exceeded_drops(evaluation, config.max_drop)
        metrics = run.status.final_metrics
        is_measured = config.selects_on_real_data or any(map(run.is_conclusive, evaluations))
        if metrics and metrics.agreement_estimate and not is_measured:
            estimate = metrics.agreement_estimate
            warnings += file_warnings.list_estimated_excess(estimate, config.max_drop)
    return warnings


def _describe_collapse(run: Run, metrics: FinalMetrics) -> Message:
    used, total = metrics.effective_classes, run.metadata.class_count
    if not run.config.requested_recipe.source.uses_generator:
        return Message(
            t"The images cover only about {used:.1f} of {total} classes, so the student saw "
            t"little of the others. Choose a --recipe with a generator."
        )
    return Message(
        t"The images collapsed onto about {used:.1f} of {total} classes, so the student saw "
        t"little of the others. Raise --beta, or lower --alpha."
    )


def _list_unlabeled_warnings(
    run: Run, metrics: FinalMetrics, *, has_evaluations: bool
) -> list[Message]:
    config, agreement = run.config, metrics.synthetic_agreement
    if config.max_drop is not None:
        return []  # the user's own limit decides
    cause = Message(
        "the labelled images are too few, or of too few classes, to judge it"
        if has_evaluations
        else "no labelled images were given"
    )
    if agreement is not None and agreement < _MIN_SYNTHETIC_AGREEMENT:
        return [
            Message(
                t"The student agrees with the teacher on only {agreement:.0%} of synthetic images "
                t"that it did not train on; {cause}. {get_advice(config)}"
            )
        ]
    # The agreement is of the float32 network, and the step count says nothing of a searched one.
    is_covered = agreement is not None and not config.searches_student
    if (estimate := metrics.agreement_estimate) and (
        warnings := file_warnings.list_estimate_warnings(
            estimate, is_only_evidence=not is_covered or run.profile.precision == "int8"
        )
    ):
        return warnings
    step_count = sum(segment.steps for segment in run.list_history())
    # A searched student may be so close to its teacher that it needs little training, or none.
    is_exempt = config.searches_student or config.keeps_teacher
    if step_count < (min_steps := 0 if is_exempt else run.profile.min_useful_steps):
        return [
            Message(
                t"The student's training was short (steps: {step_count}; most need "
                t"{min_steps} or more), and {cause}. {get_advice(config)}"
            )
        ]
    return []
