import pytest
import torch
from torch import nn

import dafl_core
from dafl_core.errors import DaflError
from dafl_core.models.architectures import create_model
from dafl_core.models.classifier import Classifier
from dafl_core.models.profiling import count_parameters
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.report import render_report
from dafl_core.storage.store import RunStore
from tests.helpers import user_models
from tests.helpers.pruning import prune_channels


@pytest.mark.parametrize(
    "arch", ["resnet18", "mobilenet_v2", "squeezenet1_1", "timm:convnext_atto"]
)
def test_half_student_has_at_most_55_percent_of_the_parameters(arch):
    teacher = Classifier(create_model(arch, 3, 10), (3, 64, 64), (0.5,), (0.5,))
    student = prune_channels(teacher, 0.5, torch.rand(8, 3, 64, 64))
    assert 0.2 < count_parameters(student) / count_parameters(teacher) <= 0.55
    assert student(torch.rand(3, 3, 64, 64)).shape == (3, 10)


def test_residual_network_keeps_coupled_widths():
    student = prune_channels(
        Classifier(create_model("resnet18", 3, 10), (3, 32, 32), (0.5,), (0.5,)), 0.5
    )
    block = student.network.layer4[1]
    assert (block.conv1.out_channels, block.conv2.out_channels) == (256, 512)


@pytest.mark.parametrize(
    ("factory", "shape", "recipe", "class_count"),
    [
        (user_models.TutorialCnn, (1, 28, 28), "fast", 10),
        (user_models.create_four_channel_cnn, (4, 13, 21), "dafl", 100),
        (user_models.create_1000_class_cnn, (3, 16, 16), "fast", 1000),
        (user_models.create_single_probability_cnn, (3, 16, 16), "fast", 2),
        (user_models.create_perceptron, (1, 12, 20), "fast", 2),
    ],
)
def test_custom_teachers_train_and_render_a_report(
    factory, shape, recipe, class_count, tmp_path, store_directory
):
    teacher_arguments = user_models.save_random_teacher(factory, tmp_path / "teacher.pt")
    summary = dafl_core.distill(**teacher_arguments, input_shape=shape, recipe=recipe, steps=8)
    run = RunStore(store_directory).open_run(summary.run)
    assert (summary.state, summary.message, summary.accuracy) == ("finished", "", None)
    assert summary.student_parameters <= 0.55 * summary.teacher_parameters
    assert run.metadata.class_count == class_count
    assert "its accuracy is unknown" in render_report(
        RunStore(store_directory), run, Translator("en")
    )


@pytest.mark.parametrize(
    "factory", [user_models.create_single_logit_cnn, user_models.create_single_probability_cnn]
)
def test_single_output_becomes_two_classes(factory):
    network, images = factory().eval(), torch.rand(4, 3, 8, 8)
    probability = network[:10](images).sigmoid()[:, 0]
    torch.testing.assert_close(
        Classifier(network, (3, 8, 8), (0.0,), (1.0,))(images).softmax(1)[:, 1], probability
    )


def test_unprunable_teacher_error_names_the_remedy(tmp_path):
    teacher_arguments = user_models.save_random_teacher(
        user_models.create_linear_classifier, tmp_path / "teacher.pt"
    )
    with pytest.raises(DaflError, match=r"cannot be pruned.*--student"):
        dafl_core.distill(**teacher_arguments, input_shape=(1, 12, 20))
    assert dafl_core.list_runs() == []


def test_width_ratio_and_named_students():
    quarter = dafl_core.forecast(student="0.25", eval="none")
    assert (quarter.init, quarter.student.parameters) == ("inherit", 4_157)
    named = dafl_core.forecast(
        teacher="mnist-hinton", student=f"{user_models.__file__}:TutorialCnn", eval="none"
    )
    assert (named.init, named.student.parameters) == ("scratch", 21_840)
    with pytest.raises(DaflError, match="--init scratch"):
        dafl_core.forecast(student="resnet18", init="inherit", eval="none")


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("has_batch_norm", [False, True])
@torch.no_grad()
def test_pruning_keeps_the_important_channels(has_batch_norm, is_calibrated):
    torch.manual_seed(0)
    convolution, head = nn.Conv2d(3, 8, 3), nn.Linear(8, 4)
    normalization = nn.BatchNorm2d(8) if has_batch_norm else nn.Identity()
    layers = [convolution, normalization, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head]
    # Two channels have a negligible output, and two have a negligible effect on the head.
    for parameter in (normalization if has_batch_norm else convolution).parameters():
        parameter[[0, 3]] *= 1e-4
    head.weight[:, [5, 6]] *= 1e-4
    teacher = Classifier(nn.Sequential(*layers), (3, 4, 4), (0.5,), (0.5,))
    images = torch.rand(256, 3, 4, 4)
    student = prune_channels(teacher, 0.5, images if is_calibrated else None)
    assert torch.equal(student.network[0].weight, convolution.weight[[1, 2, 4, 7]])
    torch.testing.assert_close(student(images), teacher(images), atol=1e-3, rtol=0)
