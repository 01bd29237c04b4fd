from dataclasses import replace

import numpy as np
import pytest

from dafl_core.config.metadata import ImageDomain
from dafl_core.estimation.agreement import (
    compute_logit_error,
    estimate_agreement,
    estimate_from_logits,
)
from dafl_core.storage.run import DEMO_RUN


@pytest.mark.parametrize("seed", range(5))
def test_logit_error_is_the_unexplained_variance_and_ignores_scale_and_offset(seed):
    rng = np.random.default_rng(seed)
    teacher, noise = rng.standard_normal((2, 4000, 6))
    student = 3 * (teacher + 0.5 * noise) + rng.standard_normal((4000, 1))
    assert compute_logit_error(student, teacher, multi_label=False) == pytest.approx(0.2, abs=0.01)
    assert compute_logit_error(student, teacher, multi_label=True) > 0.24


@pytest.mark.parametrize("multi_label", [False, True])
def test_constant_inverted_or_infinite_student_has_the_largest_error(multi_label):
    means = np.array([-12, -3, 4])
    teacher = np.random.default_rng(0).standard_normal((50, 3)) + means
    for student in (
        np.tile(means, (50, 1)),
        0 * teacher,
        -teacher,
        np.where(teacher > 0, teacher, -np.inf),
    ):
        assert compute_logit_error(student, teacher, multi_label=multi_label) > 0.999


@pytest.mark.parametrize("class_count", [2, 10, 25_000])
@pytest.mark.parametrize("domain", ImageDomain)
def test_estimate_is_a_range_that_falls_with_the_error(class_count, domain):
    metadata = replace(DEMO_RUN.metadata, class_names=("",) * class_count)
    estimates = [estimate_agreement(e, metadata, domain) for e in (0, 0.01, 0.1, 1)]
    assert all(0 < item.low <= item.expected < item.high <= 1 for item in estimates)
    assert estimates[-1].expected <= 1 / class_count
    assert (np.diff([item.expected for item in estimates]) < 0).all()
    assert estimates[0].low > 0.999


@pytest.mark.parametrize("is_from_scratch", [False, True])
def test_range_from_scratch_extends_down_to_the_agreement_on_generated_images(is_from_scratch):
    teacher = np.array([[9, 0, 0], [0, 9, 0], [0, 0, 9], [9, 8.9, 0]])
    student = np.array([*teacher[:3], [8.9, 9, 0]])
    estimate = estimate_from_logits(
        student, teacher, ImageDomain.SHAPES, DEMO_RUN.metadata, is_from_scratch=is_from_scratch
    )
    assert estimate.low == 0.75 if is_from_scratch else estimate.low > 0.99
    assert estimate.low < estimate.expected < estimate.high


def test_crops_of_one_photograph_are_measured_against_their_whole_logits():
    noise, other_noise = 0.1 * np.random.default_rng(0).standard_normal((2, 20, 3))
    teacher, student = (np.array([4, -2, -2]) + item for item in (noise, other_noise))
    assert (
        compute_logit_error(student, teacher, multi_label=False, domain=ImageDomain.PHOTOGRAPHS)
        < 0.01
    )
    assert (
        compute_logit_error(student, teacher, multi_label=True, domain=ImageDomain.PHOTOGRAPHS) == 1
    )
