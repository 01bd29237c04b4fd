"""The search's choice among designs, and the round trip of a restructured student."""

import numpy as np
import pytest
import torch
from torchvision import models

from dafl_core.compression.design_selection import select_design
from dafl_core.compression.structured_pruning import list_inner_groups, rank_teacher
from dafl_core.compression.student_designs import PrecisionProfile, SearchSpace, StudentDesign
from dafl_core.compression.student_factory import describe_student, restore_student
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.run_config import RunConfig
from dafl_core.models.checkpoints import load_checkpoint, serialize_weights
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import list_layer_names
from dafl_core.models.profiling import count_flops
from dafl_core.models.restructuring import restructure_model
from dafl_core.models.teacher_loading import load_teacher
from tests.helpers import photographs


def create_designs():
    return [
        StudentDesign(
            precision=precision,
            resolution=(index, index),
            removed_blocks=(),
            widths=(),
            latency_ratio=ratio * 0.97**index,
            logit_error=error + index**2,
        )
        for precision, ratio, error in (("float32", 1, 0), ("int8", 0.6, 5))
        for index in range(100)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_selected_design_is_nearly_the_best_despite_wrong_predictions(seed):
    rng = np.random.default_rng(seed)
    speedup, overhead, exponent = (
        rng.uniform((1.2, 0, 0.8), (5, 0.15, 1.2)) if seed else (4, 0.15, 1)
    )

    def measure_ratio(design):
        return overhead + (1 - overhead) * design.latency_ratio**exponent

    designs = create_designs()
    selected = select_design(designs, speedup, measure_ratio)
    assert 1 / measure_ratio(selected) >= 0.99 * speedup
    with_margin = [design for design in designs if 1 / measure_ratio(design) >= 1.06 * speedup]
    assert selected.logit_error <= min(design.logit_error for design in with_margin)


def test_unreachable_speedup_gives_the_fastest_design():
    designs = create_designs()
    assert select_design(designs, 50, lambda design: design.latency_ratio + 0.1) == designs[-1]


def test_designs_predict_the_cost_of_the_network_that_they_describe(tmp_path):
    teacher, _ = load_teacher(RunConfig(**photographs.save_photograph_teacher(tmp_path)))
    images = torch.from_numpy(photographs.create_gratings(16, seed=0)[0]) / 255
    ranking = rank_teacher(teacher, list_inner_groups(teacher), images)
    # With FLOPs as the latency, each prediction can be checked exactly.
    shares = {
        name: 2 * 81 * teacher.network.get_submodule(name).weight.numel() / count_flops(teacher)
        for name in list_layer_names(teacher)[1:-1]
    }
    designs = SearchSpace(
        precisions={
            "float32": PrecisionProfile(latency_ratio=1, logit_error=0, layer_shares=shares)
        },
        resolution_errors={(72, 72): 0},
        resolution_flop_ratios={(72, 72): 1},
        block_errors={"4": 1.0, "5": 1e-4},
        ranking=ranking,
        logit_variance=1,
    ).list_designs()
    assert {design.removed_blocks for design in designs} == {(), ("5",), ("5", "4")}
    assert (np.diff([design.logit_error for design in designs]) < 0).all()
    for design in designs:
        pruned = ranking.create_student(np.array(design.widths))
        student = restructure_model(pruned, design.resolution, design.removed_blocks)
        assert count_flops(student) / count_flops(teacher) == pytest.approx(design.latency_ratio)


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
