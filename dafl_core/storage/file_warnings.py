"""The warnings about one file, from its scores, its estimated agreement and its speed."""

from dafl_core.config.choices import RUNTIME_NAMES
from dafl_core.config.limits import MAX_RELIABLE_LOGIT_ERROR
from dafl_core.errors import Message
from dafl_core.storage.accuracy_drop import find_harmed_class
from dafl_core.storage.schema import AgreementEstimate, ClassRecall, Evaluation

# A file is poor if it loses this fraction of the teacher's accuracy or of a class's recall, or if
# it loses _MAX_ACCURACY_DROP and also multiplies the teacher's error rate by _MAX_ERROR_RATIO.
_MAX_RELATIVE_DROP = 0.1
_MAX_ACCURACY_DROP = 0.05
_MAX_ERROR_RATIO = 2
CANDIDATE_ADVICE = Message("Try a higher --resolution, or --precision float32.")


def list_accuracy_warnings(evaluation: Evaluation, advice: Message) -> list[Message]:
    student, teacher = evaluation.accuracy, evaluation.teacher_accuracy
    drop, findings = teacher - student, []
    if drop > _MAX_RELATIVE_DROP * teacher or (
        drop > _MAX_ACCURACY_DROP and 1 - student > _MAX_ERROR_RATIO * (1 - teacher)
    ):
        findings.append(
            Message(
                t"The student scores {student:.1%} on {evaluation.eval_name}, far below the "
                t"teacher's {teacher:.1%}."
            )
        )
    if harmed := find_harmed_class(
        evaluation.recall_by_class, lambda item: _MAX_RELATIVE_DROP * item.teacher_recall
    ):
        findings.append(_describe_recall(harmed, evaluation))
    return [join_messages(*findings, advice)] if findings else []


def list_exceeded_drops(evaluation: Evaluation, max_drop: float) -> list[Message]:
    drop = 100 * (evaluation.teacher_accuracy - evaluation.accuracy)
    if round(drop, 6) > max_drop:
        return [
            Message(
                t"The student loses {drop:.2f} points on {evaluation.eval_name}, "
                t"{drop - max_drop:.2f} more than the {max_drop:g} of --max-drop."
            )
        ]
    if harmed := find_harmed_class(evaluation.recall_by_class, lambda _: max_drop / 100):
        excess = 100 * (harmed.teacher_recall - harmed.recall) - max_drop
        limit = Message(t"That is {excess:.1f} points more than the {max_drop:g} of --max-drop.")
        return [join_messages(_describe_recall(harmed, evaluation), limit)]
    return []


def list_estimated_excess(estimate: AgreementEstimate, max_drop: float) -> list[Message]:
    """The disagreement is an upper bound of the drop."""
    if (drop := round(100 * (1 - estimate.low), 2)) <= max_drop:
        return []
    return [
        Message(
            t"By an estimate without real images, the student may lose {drop:.2f} points, "
            t"{drop - max_drop:.2f} more than the {max_drop:g} of --max-drop."
        )
    ]


def list_estimate_warnings(
    estimate: AgreementEstimate, *, is_only_evidence: bool = True
) -> list[Message]:
    """Without other evidence, the pessimistic end of the range decides."""
    if estimate.logit_error > MAX_RELIABLE_LOGIT_ERROR:
        return [
            Message(
                t"On generated images, this file loses {estimate.logit_error:.0%} of the variance "
                t"of the teacher's logits, so it is probably far less accurate. Measure it on "
                t"labelled images."
            )
        ]
    if is_only_evidence and 1 - estimate.low > _MAX_RELATIVE_DROP:
        return [
            Message(
                t"By an estimate without real images, this file may disagree with the teacher on "
                t"up to {1 - estimate.low:.0%} of images. Measure it on labelled images."
            )
        ]
    return []


def list_speed_warnings(speedup: float | None, runtime: str = "onnxruntime") -> list[Message]:
    if speedup is None or round(speedup, 2) >= 1:
        return []
    return [
        Message(
            t"This file is slower than the teacher: it runs at {speedup:.2f} times the teacher's "
            t"speed in {RUNTIME_NAMES[runtime]} on this machine."
        )
    ]


def describe_missing_outputs(names: list[str]) -> Message:
    return Message(
        t"A student reproduces only the class scores and what follows from them, so its file "
        t"lacks these outputs of the teacher: {', '.join(names)}. `dafl quantize` keeps them."
    )


def join_messages(first: Message, *others: Message) -> Message:
    return Message(t"{first} {join_messages(*others)}") if others else first


def _describe_recall(item: ClassRecall, evaluation: Evaluation) -> Message:
    return Message(
        t"The recall of class {item.name} falls from {item.teacher_recall:.1%} to "
        t"{item.recall:.1%} on its {item.count:,} images in {evaluation.eval_name}."
    )
