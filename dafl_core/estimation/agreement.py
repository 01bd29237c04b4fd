"""Estimates a student's agreement with its teacher on real images, from generated ones."""

import math
from copy import replace

import numpy as np

from dafl_core.config.limits import MAX_RELIABLE_LOGIT_ERROR
from dafl_core.config.metadata import ImageDomain, ModelMetadata
from dafl_core.evaluation.metrics import compute_accuracy
from dafl_core.storage.schema import AgreementEstimate

# A least-squares fit of the log-odds of disagreement to `list_features`, and the half-width of its
# range by domain. `python -m benchmarks.agreement --fit` prints them.
_COEFFICIENTS = (-1.73, 0.84, 0.2, 0.52)
_HALF_WIDTHS = {ImageDomain.SHAPES: 2.17, ImageDomain.PHOTOGRAPHS: 0.32}
_MIN_LOGIT_ERROR = 1e-12
_EPSILON = 1e-30


def compute_logit_error(
    logits: np.ndarray,
    teacher_logits: np.ndarray,
    *,
    multi_label: bool,
    domain: ImageDomain = ImageDomain.SHAPES,
) -> float:
    """The fraction of the teacher's logit variance that `logits` do not explain, from 0 to 1.

    It ignores their scale, which changes with the resolution but changes no prediction.
    """
    if not np.isfinite(logits).all():
        return 1.0
    student, teacher = (_center_logits(z, multi_label) for z in (logits, teacher_logits))
    scale = max(0.0, (student * teacher).sum() / (np.square(student).sum() + _EPSILON))
    variance = compute_logit_variance(teacher_logits, multi_label=multi_label, domain=domain)
    return min(1.0, float(np.square(scale * student - teacher).mean()) / variance)


def compute_logit_variance(logits: np.ndarray, *, multi_label: bool, domain: ImageDomain) -> float:
    """About each class's mean, so that a constant student explains none of it.

    Photographs are generated evenly for every class, so under a softmax those means are taken as 0.
    A sample of them may be crops of one image, whose own means would leave almost no variance.
    """
    values = _center_logits(logits, multi_label)
    means = 0 if domain is ImageDomain.PHOTOGRAPHS and not multi_label else values.mean(axis=0)
    return float(np.square(values - means).mean()) + _EPSILON


def _center_logits(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    """Softmax ignores each image's mean logit, and sigmoids do not."""
    values = logits.astype(np.float64)
    return values if multi_label else values - values.mean(axis=1, keepdims=True)


def list_features(logit_error: float, metadata: ModelMetadata, domain: ImageDomain) -> list[float]:
    """More classes have more boundaries, and other teachers are measured on procedural images."""
    log_error = math.log(max(logit_error, _MIN_LOGIT_ERROR))
    class_count = 2 if metadata.multi_label else metadata.class_count
    return [1.0, log_error, math.log(class_count), float(domain is ImageDomain.PHOTOGRAPHS)]


def estimate_from_logits(
    logits: np.ndarray,
    teacher_logits: np.ndarray,
    domain: ImageDomain,
    metadata: ModelMetadata,
    *,
    is_from_scratch: bool,
) -> AgreementEstimate:
    """The logits are of held-out images of `domain`."""
    error = compute_logit_error(
        logits, teacher_logits, multi_label=metadata.multi_label, domain=domain
    )
    estimate = estimate_agreement(error, metadata, domain)
    agreement = compute_accuracy(logits.argmax(axis=1), teacher_logits.argmax(axis=1))
    # The fit is to inherited weights, and is too optimistic for a student from scratch.
    if is_from_scratch and not metadata.multi_label and agreement < estimate.low:
        return replace(estimate, low=agreement, expected=(agreement + estimate.expected) / 2)
    return estimate


def estimate_agreement(
    logit_error: float, metadata: ModelMetadata, domain: ImageDomain
) -> AgreementEstimate:
    log_odds = np.dot(_COEFFICIENTS, list_features(logit_error, metadata, domain))
    high, expected, low = (
        1 / (1 + math.exp(log_odds + sign * _HALF_WIDTHS[domain])) for sign in (-1, 0, 1)
    )
    if logit_error > MAX_RELIABLE_LOGIT_ERROR:  # the network may be broken, which no fit predicts
        low = min(low, 1 / metadata.class_count)
        # An error of 1 means that the logits are unrelated to the teacher's.
        expected = float(np.interp(logit_error, (MAX_RELIABLE_LOGIT_ERROR, 1), (expected, low)))
    return AgreementEstimate(expected=expected, low=low, high=high, logit_error=logit_error)
