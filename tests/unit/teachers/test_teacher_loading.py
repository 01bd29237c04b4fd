import argparse
import sys
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch

import dafl_core
from dafl_core.config import limits
from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.jobs.run_job import profile_run
from dafl_core.models.architectures import LeNet5, create_model
from dafl_core.models.checkpoints import load_checkpoint, serialize_weights
from dafl_core.models.hooks import HookPoint, find_feature_layer
from dafl_core.teachers.loading import load_teacher
from tests.helpers import user_models
from tests.helpers.paths import REPOSITORY_ROOT, SHARED_DIRECTORY

WEIGHTS = load_checkpoint(BUNDLED_TEACHERS["mnist"].weights_path)[0]
INPUT_CONFIG = {"input_shape": (1, 32, 32), "mean": (0.1307,), "std": (0.3081,)}


def load_teacher_file(path, **overrides):
    return load_teacher(RunConfig(teacher=str(path), **INPUT_CONFIG | overrides))


def add_key_prefix(prefix):
    return {prefix + key: tensor for key, tensor in WEIGHTS.items()}


TRAINING_METADATA = {
    "args": argparse.Namespace(lr=0.1, out=Path("runs")),
    "best": np.float64(0.99),
    "history": np.arange(3),
    "output_directory": PureWindowsPath("C:/runs"),
    "optimizer": torch.optim.Adam(LeNet5(1, 10).parameters()).state_dict(),
}
CHECKPOINTS = {
    "plain.pt": WEIGHTS,
    "double.BIN": {key: tensor.double() for key, tensor in WEIGHTS.items()},
    "half.th": {key: tensor.half() for key, tensor in WEIGHTS.items()},
    "parallel.pth.tar": {"state_dict": add_key_prefix("module."), **TRAINING_METADATA},
    "lightning.ckpt": {"state_dict": add_key_prefix("model._orig_mod.module.")},
    **{f"{key}.pth": {key: WEIGHTS, "epoch": 3} for key in ("model", "net", "model_state_dict")},
}


@pytest.mark.parametrize("use_zip_format", [True, False])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_common_checkpoint_layouts_load(name, use_zip_format, tmp_path):
    torch.save(CHECKPOINTS[name], tmp_path / name, _use_new_zipfile_serialization=use_zip_format)
    teacher, metadata = load_teacher_file(tmp_path / name)
    assert metadata.arch == "lenet5"
    torch.testing.assert_close(dict(teacher.network.state_dict()), WEIGHTS, rtol=0, atol=0)


def test_legacy_format_preserves_views_parameters_and_dtypes(tmp_path):
    base = torch.arange(24.0).reshape(4, 6)
    checkpoint = {
        "base": torch.nn.Parameter(base),
        "view": base.T[2:, 1::2],
        "count": torch.tensor(7),
        "mask": base > 5,
        "bfloat16": base.bfloat16(),
        "empty": torch.zeros(0),
    }
    torch.save(checkpoint, tmp_path / "old.th", _use_new_zipfile_serialization=False)
    expected = checkpoint | {"bfloat16": base}
    torch.testing.assert_close(load_checkpoint(tmp_path / "old.th")[0], expected, rtol=0, atol=0)


def test_legacy_format_rejects_code_and_truncation(tmp_path):
    path = tmp_path / "old.th"
    for checkpoint in (LeNet5(1, 10), {"x": user_models.MaliciousPickle(tmp_path / "executed")}):
        torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
        with pytest.raises(DaflError, match="not executed"):
            load_checkpoint(path)
    assert not (tmp_path / "executed").exists()
    torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False)
    content = path.read_bytes()
    for length in (20, 200, 900, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(DaflError, match="truncated"):
            load_checkpoint(path)


def test_cuda_checkpoint_loads_on_cpu(tmp_path):
    torch.save(WEIGHTS, tmp_path / "cpu.pt")
    with (
        zipfile.ZipFile(tmp_path / "cpu.pt") as source,
        zipfile.ZipFile(tmp_path / "gpu.pt", "w") as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    assert b"cuda:0" in (tmp_path / "gpu.pt").read_bytes()
    assert torch.equal(
        load_teacher_file(tmp_path / "gpu.pt")[0].network.fc1.weight, WEIGHTS["fc1.weight"]
    )


def test_network_keys_may_start_with_a_wrapper_prefix(tmp_path):
    safetensors.torch.save_file(add_key_prefix("model."), tmp_path / "weights")
    teacher, _ = load_teacher_file(
        tmp_path / "weights", arch=f"{user_models.__file__}:PrefixedModel"
    )
    assert torch.equal(teacher.network.model.fc1.weight, WEIGHTS["fc1.weight"])


def write_torchscript_marker(path):
    """The member that marks TorchScript, which torch can no longer write."""
    torch.save(WEIGHTS, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("weights/constants.pkl", b"")


def write_truncated_checkpoint(path):
    torch.save(WEIGHTS, path)
    path.write_bytes(path.read_bytes()[:9000])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.touch(), "is empty"),
        (write_truncated_checkpoint, "truncated"),
        (
            lambda path: path.write_bytes(
                BUNDLED_TEACHERS["mnist"].weights_path.read_bytes()[:9000]
            ),
            "truncated",
        ),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_text("\n<!DOCTYPE html><html>"), "HTML page"),
        (
            lambda path: torch.save(WEIGHTS | {"fc1.bias": torch.full([84], torch.nan)}, path),
            "NaN.*fc1.bias",
        ),
        (lambda path: torch.save(LeNet5(1, 10), path), r"pickled model.*model\.state_dict\(\)"),
        (write_torchscript_marker, "TorchScript"),
        (
            lambda path: torch.save(
                {"x": user_models.MaliciousPickle(path.with_name("executed"))}, path
            ),
            "not executed",
        ),
        (
            lambda path: torch.save({"a": WEIGHTS, "b": LeNet5(1, 10).state_dict()}, path),
            "several networks",
        ),
        (lambda path: torch.save({"w": torch.ones(3)}, path), "--arch FILE.py:FACTORY"),
    ],
)
def test_invalid_checkpoint_error_names_the_cause(write, message, tmp_path):
    write(tmp_path / "weights.pt")
    with pytest.raises(DaflError, match=message):
        load_teacher_file(tmp_path / "weights.pt")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mean": None, "input_shape": None}, "--input-shape, --mean"),
        ({"input_shape": (1, 28, 28)}, "does not run on input of shape 1,28,28"),
        ({"mean": (0.5, 0.5)}, "one for each of 1 channels"),
        ({"arch": "hinton"}, "missing: fc3.weight.*unexpected: conv1"),
        ({"arch": "lenet5-half"}, r"wrong shape: conv1.weight is \[6, 1, 5, 5\] instead of \[3"),
        ({"arch": "lenet6"}, "Unknown architecture"),
        (
            {"arch": f"{user_models.__file__}:create_failing_model"},
            "raised ValueError: no such config",
        ),
        ({"arch": f"{user_models.__file__}:absent"}, r"must define a function or class absent\(\)"),
        ({"classes": "cat,dog"}, "2 names.*10 classes"),
    ],
)
def test_invalid_config_error_names_the_cause(overrides, message, tmp_path):
    torch.save(WEIGHTS, tmp_path / "weights.pt")
    with pytest.raises(DaflError, match=message):
        load_teacher_file(tmp_path / "weights.pt", **overrides)


def test_oversized_checkpoint_is_rejected(tmp_path):
    with (tmp_path / "huge.pt").open("wb") as file:
        file.truncate(limits.MAX_CHECKPOINT_BYTES + 1)
    with pytest.raises(DaflError, match="the limit is"):
        load_teacher_file(tmp_path / "huge.pt")


def test_checkpoint_metadata_cannot_name_a_factory(tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    metadata = ModelMetadata(arch=f"{tmp_path / 'code.py'}:make", class_names=(), **INPUT_CONFIG)
    (tmp_path / "weights").write_bytes(serialize_weights(LeNet5(1, 10), metadata))
    assert load_teacher_file(tmp_path / "weights")[1].arch == "lenet5"
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("arch", "channel_count"), [("resnet18", 1), ("squeezenet1_1", 3), ("timm:convnext_atto", 3)]
)
def test_detection_is_invariant_to_class_and_channel_count(arch, channel_count, tmp_path):
    torch.save(create_model(arch, channel_count, 7).state_dict(), tmp_path / "weights.pt")
    _, metadata = load_teacher_file(tmp_path / "weights.pt", input_shape=(channel_count, 64, 64))
    assert (metadata.arch, metadata.class_count) == (arch, 7)


def test_ambiguous_architecture_requires_arch(tmp_path):
    torch.save(create_model("timm:efficientnet_b0", 3, 7).state_dict(), tmp_path / "weights.pt")
    with pytest.raises(DaflError, match="timm:tf_efficientnet_b0"):
        load_teacher_file(tmp_path / "weights.pt", input_shape=(3, 64, 64))


def test_missing_timm_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(DaflError, match="pip install timm"):
        load_teacher(RunConfig(teacher="timm:resnet18"))


def test_feature_layer_is_the_fully_connected_input():
    lenet, hinton = (load_teacher(RunConfig(teacher=name))[0] for name in ("mnist", "mnist-hinton"))
    assert find_feature_layer(lenet) == HookPoint("fc1", is_input=True)
    assert find_feature_layer(hinton) == HookPoint("fc3", is_input=True)
    assert find_feature_layer(lenet, "conv2") == HookPoint("conv2")
    with pytest.raises(DaflError, match="last layers are fc2"):
        find_feature_layer(lenet, "conv9")


@pytest.mark.parametrize(
    ("teacher", "min_accuracy", "parameter_count"),
    [("mnist", 0.992, 15_738), ("fashion", 0.9, 15_738), ("mnist-hinton", 0.98, 1_276_810)],
)
def test_bundled_teacher_accuracy_and_student_size(teacher, min_accuracy, parameter_count, store):
    forecast = profile_run(store, RunConfig(teacher=teacher), measures_latency=False)
    assert forecast.teacher_accuracy >= min_accuracy
    assert forecast.student.parameters == parameter_count


def test_chance_level_teacher_creates_no_run():
    with pytest.raises(DaflError, match="near chance"):
        dafl_core.distill(teacher="fashion", eval="mnist-sample")
    assert dafl_core.list_runs() == []


@pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason="needs the CIFAR-10 teacher and images in ../shared"
)
@pytest.mark.parametrize("arch", [None, f"{REPOSITORY_ROOT}/examples/cifar_resnet.py:resnet20"])
def test_forecast_loads_external_resnet20(arch, store):
    config = RunConfig(
        teacher=str(SHARED_DIRECTORY / "teachers/cifar10_resnet20.th"),
        arch=arch,
        input_shape=(3, 32, 32),
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        eval=str(SHARED_DIRECTORY / "data/cifar10_test_1000.npz"),
        steps=20,
    )
    forecast = profile_run(store, config, measures_latency=False)
    assert forecast.teacher_accuracy == pytest.approx(0.915)
    assert forecast.student.parameters <= 0.55 * forecast.teacher.parameters
    assert forecast.suggested_seconds
