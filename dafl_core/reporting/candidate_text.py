"""The text of a candidate's quality, which the console and the pages share."""

from dafl_core.storage.schema import CandidateMetrics


def format_quality(candidate: CandidateMetrics) -> str:
    """The accuracy, or without labeled images the range of the estimated agreement."""
    if candidate.accuracy is not None:
        return f"{candidate.accuracy:.2%}"
    estimate = candidate.agreement_estimate
    return f"{estimate.low:.1%}–{estimate.high:.1%}"


def format_worst_class(candidate: CandidateMetrics) -> str:
    """The class whose recall falls most, with the teacher's recall and this file's."""
    recalls = candidate.recall_by_class
    worst = min(recalls, key=lambda item: item.recall - item.teacher_recall, default=None)
    if worst is None or worst.recall >= worst.teacher_recall:
        return "–"
    return f"{worst.name}: {worst.teacher_recall:.0%} → {worst.recall:.0%}"
