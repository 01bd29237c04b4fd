"""The quality verdict on a run's student. It is derived on reading, so it covers every format."""

from dafl_core.config.limits import MAX_RELIABLE_LOGIT_ERROR
from dafl_core.errors import Message
from dafl_core.storage.run import Run
from dafl_core.storage.schema import AgreementEstimate, Evaluation, FinalMetrics

# A student is poor if it loses this fraction of the teacher's accuracy, or if it loses
# _MAX_ACCURACY_DROP and also multiplies the teacher's error rate by _MAX_ERROR_RATIO.
_MAX_RELATIVE_DROP = 0.1
_MAX_ACCURACY_DROP = 0.05
_MAX_ERROR_RATIO = 2
# Within this of the teacher on labeled images, a collapsed generator has done no harm.
_NEGLIGIBLE_ACCURACY_DROP = 0.02
# Synthetic images are more ambiguous than real ones, so even a good student scores only about 0.8.
_MIN_SYNTHETIC_AGREEMENT = 0.72
_MIN_SPEEDUP_RATIO = 0.95


def list_run_warnings(run: Run) -> list[Message]:
    """Empty for a good student. Doubts about the teacher come first, as they explain the rest."""
    if not run.has_started:
        return []
    evaluations = run.list_evaluations()
    warnings = [*run.estimate.warnings]
    for evaluation in evaluations:
        warnings += evaluation.warnings
    for evaluation in evaluations:
        warnings += list_accuracy_warnings(evaluation)
    if metrics := run.status.final_metrics:
        drops = [evaluation.teacher_accuracy - evaluation.accuracy for evaluation in evaluations]
        if metrics.collapsed and max(drops, default=1) > _NEGLIGIBLE_ACCURACY_DROP:
            warnings.append(_describe_collapse(run, metrics))
        if not evaluations:
            warnings += _list_unlabeled_warnings(run, metrics)
    return list(dict.fromkeys(warnings + _list_missed_targets(run, evaluations)))


def _list_missed_targets(run: Run, evaluations: list[Evaluation]) -> list[Message]:
    config, speedup, warnings = run.config, run.estimate.speedup, []
    if config.speedup and speedup and speedup < _MIN_SPEEDUP_RATIO * config.speedup:
        warnings.append(
            Message(
                t"The student's file is {speedup:.2f} times as fast as the teacher's, below the "
                t"{config.speedup:g} of --speedup. Other work on the machine disturbs the timing."
            )
        )
    for evaluation in evaluations:
        drop = 100 * (evaluation.teacher_accuracy - evaluation.accuracy)
        if config.max_drop is not None and round(drop, 6) > config.max_drop:
            warnings.append(
                Message(
                    t"The student loses {drop:.2f} points on {evaluation.eval_name}, more than "
                    t"the {config.max_drop:g} of --max-drop. Give more labelled images, "
                    t"or a lower limit."
                )
            )
    return warnings


def list_accuracy_warnings(evaluation: Evaluation) -> list[Message]:
    student, teacher = evaluation.accuracy, evaluation.teacher_accuracy
    drop = teacher - student
    if drop > _MAX_RELATIVE_DROP * teacher or (
        drop > _MAX_ACCURACY_DROP and 1 - student > _MAX_ERROR_RATIO * (1 - teacher)
    ):
        return [
            Message(
                t"The student scores {student:.1%} on {evaluation.eval_name}, far below the "
                t"teacher's {teacher:.1%}. Try a larger --seconds or a wider --student."
            )
        ]
    return []


def list_estimate_warnings(estimate: AgreementEstimate) -> list[Message]:
    if estimate.logit_error <= MAX_RELIABLE_LOGIT_ERROR:
        return []
    return [
        Message(
            t"On generated images, this file loses {estimate.logit_error:.0%} of the variance of "
            t"the teacher's logits, so it is probably far less accurate. Measure it on labelled "
            t"images."
        )
    ]


def _describe_collapse(run: Run, metrics: FinalMetrics) -> Message:
    used, total = metrics.effective_classes, run.metadata.class_count
    if not run.config.resolved_recipe.source.uses_generator:
        return Message(
            t"The images cover only about {used:.1f} of {total} classes, so the student saw "
            t"little of the others. Choose a --recipe with a generator."
        )
    return Message(
        t"The images collapsed onto about {used:.1f} of {total} classes, so the student saw "
        t"little of the others. Raise --beta, or lower --alpha."
    )


def _list_unlabeled_warnings(run: Run, metrics: FinalMetrics) -> list[Message]:
    agreement = metrics.synthetic_agreement
    if agreement is not None and agreement < _MIN_SYNTHETIC_AGREEMENT:
        return [
            Message(
                t"The student agrees with the teacher on only {agreement:.0%} of synthetic images "
                t"that it did not train on; no labelled images were given. Try a larger --seconds "
                t"or a wider --student, and measure it on labelled images."
            )
        ]
    if metrics.agreement_estimate and (
        warnings := list_estimate_warnings(metrics.agreement_estimate)
    ):
        return warnings
    step_count = sum(segment.steps for segment in run.list_history())
    # A searched student may be so close to its teacher that it needs little training, or none.
    min_steps = 0 if run.config.searches_student else run.estimate.min_useful_steps
    if step_count < min_steps:
        return [
            Message(
                t"The student's training was short (steps: {step_count}; most need "
                t"{min_steps} or more), and no labelled images were given. Try a larger "
                t"--seconds, and measure it on labelled images."
            )
        ]
    return []
