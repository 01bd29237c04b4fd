"""The text of a candidate's quality, which the console and the pages share."""

from dafl_core.storage.schema import Candidate


def format_quality(candidate: Candidate) -> str:
    """The accuracy, or without labeled images the range of the estimated agreement."""
    if candidate.accuracy is not None:
        return f"{candidate.accuracy:.2%}"
    estimate = candidate.agreement_estimate
    return f"{estimate.low:.1%}–{estimate.high:.1%}"
