import pytest

from dafl_core.models.architectures import create_model
from dafl_core.models.classifier import Classifier
from dafl_core.models.profiling import profile_model

LENET_MULTIPLY_ADDS = 28 * 28 * 6 * 25 + 10 * 10 * 16 * 150 + 120 * 400 + 84 * 120 + 10 * 84


@pytest.mark.parametrize(
    ("arch", "side", "multiply_add_count", "parameter_count"),
    [
        ("lenet5", 32, LENET_MULTIPLY_ADDS, 61_706),
        ("hinton-half", 28, 784 * 800 + 800 * 800 + 800 * 10, 1_276_810),
    ],
)
def test_profile_matches_analytical_counts(arch, side, multiply_add_count, parameter_count):
    profile = profile_model(Classifier(create_model(arch, 1, 10), (1, side, side), (0.0,), (1.0,)))
    assert profile.flops == 2 * multiply_add_count
    assert (profile.parameters, profile.bytes) == (parameter_count, 4 * parameter_count)
