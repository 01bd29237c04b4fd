"""The frontier, the selection from it, and the round trip of a restructured student."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision import models

from dafl_core.compression.student_factory import describe_student, restore_student
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.recipes import SearchConfig
from dafl_core.config.run_config import RunConfig
from dafl_core.models.checkpoints import load_checkpoint, serialize_weights
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import list_layer_names
from dafl_core.models.profiling import count_flops, count_parameters
from dafl_core.models.restructuring import restructure_model
from dafl_core.search.frontier import search_frontier
from dafl_core.search.search_space import create_latency_space
from dafl_core.search.selection import select_by_speedup
from dafl_core.search.sensitivity import measure_sensitivity
from dafl_core.search.timing import PrecisionProfile
from dafl_core.storage.schema import CandidateSpec, FrontierPoint
from dafl_core.teachers.loading import load_teacher
from tests.helpers import photographs
from tests.helpers.pruning import create_pool

POINTS = [
    FrontierPoint(
        spec=CandidateSpec(model="teacher", precision=precision, resolution=(index, index)),
        flop_ratio=1,
        parameter_ratio=1,
        latency_ratio=ratio * 0.97**index,
        logit_error=error + index**2,
    )
    for precision, ratio, error in (("float32", 1, 0), ("int8", 0.6, 5))
    for index in range(100)
]


@pytest.mark.parametrize("seed", range(40))
def test_selected_point_is_nearly_the_best_despite_wrong_predictions(seed):
    rng = np.random.default_rng(seed)
    speedup, overhead, exponent = (
        rng.uniform((1.2, 0, 0.8), (5, 0.15, 1.2)) if seed else (4, 0.15, 1)
    )

    def measure_ratio(point):
        return overhead + (1 - overhead) * point.latency_ratio**exponent

    selected = select_by_speedup(POINTS, speedup, measure_ratio)
    assert 1 / measure_ratio(selected) >= 0.99 * speedup
    with_margin = [point for point in POINTS if 1 / measure_ratio(point) >= 1.06 * speedup]
    assert selected.logit_error <= min(point.logit_error for point in with_margin)


def test_unreachable_speedup_gives_the_fastest_point():
    assert select_by_speedup(POINTS, 50, lambda point: point.latency_ratio + 0.1) == POINTS[-1]


@pytest.mark.parametrize(
    ("is_onnx", "blocks"), [(False, ("4", "5", "6")), (True, ("block_1", "block_2", "block_3"))]
)
def test_points_predict_the_cost_of_the_network_that_they_describe(is_onnx, blocks, tmp_path):
    save_teacher = photographs.save_onnx_teacher if is_onnx else photographs.save_photograph_teacher
    teacher, _ = load_teacher(RunConfig(**save_teacher(tmp_path)))
    pool = create_pool(torch.from_numpy(photographs.create_gratings(16, seed=0)[0]))
    config, space = SearchConfig(allocates_widths=True), create_latency_space(teacher)
    assert (tuple(space.blocks), len(space.groups)) == (blocks, 3)
    sensitivity = measure_sensitivity(teacher, pool, replace(space, lower_resolutions=[]), config)
    sensitivity = replace(sensitivity, block_errors={blocks[0]: 1.0, blocks[1]: 1e-4})
    # With FLOPs as the latency, each prediction can be checked exactly.
    fractions = {
        name: 2 * 81 * teacher.network.get_submodule(name).weight.numel() / count_flops(teacher)
        for name in list_layer_names(teacher)[1:-1]
    }
    profiles = {"float32": PrecisionProfile(latency_fractions=fractions)}
    points = search_frontier(sensitivity, profiles, config)
    assert {point.spec.removed_blocks for point in points} == {(), blocks[1:2], blocks[1::-1]}
    assert (np.diff([point.logit_error for point in points]) < 0).all()
    for point in points:
        student = sensitivity.create_student(point.spec)
        flops, size = (f(student) / f(teacher) for f in (count_flops, count_parameters))
        predicted = point.flop_ratio, point.latency_ratio, point.parameter_ratio
        assert predicted == pytest.approx((flops, flops, size), abs=1e-3)


def test_restructured_student_is_restored_and_loads_as_a_teacher(tmp_path):
    shape, path = (3, 64, 64), tmp_path / "student.safetensors"
    metadata = ModelMetadata(
        arch="resnet18", input_shape=shape, mean=(0.5,) * 3, std=(0.25,) * 3, class_names=("a", "b")
    )
    teacher = Classifier.from_metadata(models.resnet18(num_classes=2), metadata)
    student = restructure_model(teacher, (40, 40), ["layer2.1", "layer4.1"])
    _, construction = describe_student(teacher, metadata, "half", student)
    path.write_bytes(serialize_weights(student.network, metadata, construction))
    images = torch.rand(2, *shape)
    restored = restore_student(teacher, metadata, "half", *load_checkpoint(path))
    for model in (restored, load_teacher(RunConfig(teacher=str(path)))[0]):
        torch.testing.assert_close(model(images), student(images))
