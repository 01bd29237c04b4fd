import pytest
import torch

from dafl_core.models.architectures import create_model
from dafl_core.models.profiling import count_parameters
from dafl_core.teachers.architecture_detection import detect_architecture

# He et al. (2016) give 0.27, 0.46 and 0.85 million; the DAFL paper about 11 and 21 million.
PARAMETER_COUNTS = {
    "resnet20": 269_722,
    "resnet32": 464_154,
    "resnet56": 853_018,
    "resnet18-cifar": 11_173_962,
    "resnet34-cifar": 21_282_122,
}


@pytest.mark.parametrize(("arch", "expected_count"), PARAMETER_COUNTS.items())
def test_network_has_the_published_size_and_is_detected(arch, expected_count):
    with torch.device("meta"):
        assert count_parameters(create_model(arch, 3, 10)) == expected_count
        network = create_model(arch, 3, 100)
        assert network(torch.zeros(2, 3, 32, 32)).shape == (2, 100)
    assert detect_architecture(network.state_dict()) == (arch, [])
