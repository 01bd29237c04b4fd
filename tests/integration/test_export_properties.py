"""Over seeded random teachers: the exported file is finite, fits, and scores what the run says."""

import numpy as np
import pytest
import torch
from onnx import TensorProto
from onnx.helper import make_node
from torch import nn

import dafl_core
from tests.helpers import onnx_teachers as teachers

CASE_COUNT = 8
DIMENSIONS = {
    "layout": ["module", "nchw", "nhwc", "one image"],
    "activation": ["Identity", "Softmax", "LogSoftmax", "Sigmoid"],
    "class_count": [2, 3, 7],
    "precision": ["float32", "int8"],
    "constraint": [{}, {"speedup": 1.2}, {"max_drop": 10}, {"student": "teacher"}],
}
ACTIVATIONS = {
    "Identity": nn.Identity(),
    "Softmax": nn.Softmax(1),
    "LogSoftmax": nn.LogSoftmax(1),
    "Sigmoid": nn.Sigmoid(),
}


def sample_case(index):
    """Each value of each dimension is in at least two of the cases."""
    rng = np.random.default_rng(0)
    return {
        name: values[rng.permutation(CASE_COUNT)[index] % len(values)]
        for name, values in DIMENSIONS.items()
    }


def create_teacher(layout, activation, width, seed, path):
    """Its options, and a function from uint8 images to its own output."""
    options = teachers.BYTE_RANGE if layout == "nhwc" else teachers.NORMALIZATION
    if layout == "module":
        torch.manual_seed(seed)
        module = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, width, bias=False)),
            ACTIVATIONS[activation],
        ).requires_grad_(False)
        mean, std = (torch.tensor(options[name]).view(3, 1, 1) for name in ("mean", "std"))
        return options | {"teacher": module, "input_shape": teachers.SHAPE}, lambda images: module(
            (torch.from_numpy(images) / 255 - mean) / std
        ).numpy()
    if layout == "nhwc":
        model = teachers.create_channels_last_model(TensorProto.FLOAT, width, activation, seed)
    else:
        batch = 1 if layout == "one image" else "n"
        ports = (
            teachers.create_port("x", batch, *teachers.SHAPE),
            teachers.create_port("y", batch, width),
        )
        last_nodes = [make_node(activation, ["z"], ["y"])]
        model = teachers.create_model(ports[0], ports[1:], (), last_nodes, width=width, seed=seed)
    options = options | {"teacher": teachers.save_model(model, path)}
    return options, lambda images: run_file(path, images, options)


def run_file(path, images, options):
    (output,) = teachers.run_as_caller(path.read_bytes(), images, options).values()
    return output


def convert_to_labels(output, activation):
    if activation == "Sigmoid":
        return output > 0.5 if output.shape[1] > 1 else (output[:, 0] > 0.5).astype(int)
    return output.argmax(axis=1)


@pytest.mark.parametrize("index", range(CASE_COUNT))
def test_exported_file_is_what_the_run_reports(index, tmp_path):
    case = sample_case(index)
    activation, class_count = case["activation"], case["class_count"]
    width = 1 if (activation, class_count) == ("Sigmoid", 2) else class_count
    teacher_path, path = tmp_path / "teacher.onnx", tmp_path / "student.onnx"
    options, run_teacher = create_teacher(case["layout"], activation, width, index, teacher_path)
    images = teachers.create_images(200, index)
    labels = convert_to_labels(run_teacher(images), activation)
    np.savez(tmp_path / "test.npz", images=images.transpose(0, 2, 3, 1), labels=labels)

    settings = options | case["constraint"] | {"precision": case["precision"], "seed": index}
    summary = dafl_core.distill(**settings, steps=10, eval=tmp_path / "test.npz")
    is_missed = summary.speedup < 0.95 * settings.get("speedup", 0)
    is_missed |= any("--max-drop." in w and "more than" in w for w in summary.warnings)
    assert summary.state == ("failed" if is_missed else "finished"), summary.message
    assert (round(summary.speedup, 2) < 1) == any("slower" in w for w in summary.warnings)
    assert summary.teacher_accuracy == 1

    is_onnx = case["layout"] != "module"
    teacher_file = teacher_path.read_bytes() if is_onnx else None
    teacher_path.unlink(missing_ok=True)
    result = dafl_core.export(summary, onnx=path, interface=None if is_onnx else "original")
    assert (result.accuracy, result.warnings) == (summary.accuracy, summary.warnings)
    assert (b"QuantizeLinear" in path.read_bytes()) == (case["precision"] == "int8")
    if is_onnx:
        assert teachers.describe_ports(path.read_bytes()) == teachers.describe_ports(teacher_file)
        assert (summary.student_bytes, summary.teacher_bytes) == (
            result.files[0].bytes,
            len(teacher_file),
        )
    output = run_file(path, images, options)
    assert output.shape == (len(images), width) and np.isfinite(output).all()
    if activation in ("Softmax", "LogSoftmax"):
        probabilities = output if activation == "Softmax" else np.exp(output)
        np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    is_correct = convert_to_labels(output, activation) == labels
    if "max_drop" in settings:  # the run reports on half of the images
        assert is_missed or is_correct.mean() >= 0.9
    else:
        assert is_correct.mean() == pytest.approx(summary.accuracy, abs=1.01 / len(images))
