import json

import numpy as np
import pytest

from dafl_core.config.run_config import RunConfig
from dafl_core.teachers.loading import load_teacher


def save_colored_images(path, labels):
    """An even class is reddish, and an odd one bluish."""
    images = np.random.default_rng(0).integers(0, 128, (len(labels), 32, 32, 3), np.uint8)
    images[np.arange(len(labels)), ..., 2 * (labels % 2)] += 127
    np.savez(path, images=images, labels=labels)
    return path


def test_resnet_learns_the_given_classes_and_loads_as_a_teacher(tmp_path, invoke_cli):
    data, path = save_colored_images(tmp_path / "a.npz", np.arange(8) % 2), tmp_path / "teacher"
    flags = ("--arch=resnet20", "--classes=red,blue", "--epochs=40", "--device=cpu", "--json")
    status, output, _ = invoke_cli(
        "pretrain", *flags, "--data", data, "--eval", data, "--out", path
    )
    assert (status, json.loads(output)["accuracy"]) == (0, 1)
    _, metadata = load_teacher(RunConfig(teacher=str(path)))
    assert (metadata.arch, metadata.class_names) == ("resnet20", ("red", "blue"))


@pytest.mark.parametrize(("label", "first_class"), [(9, "airplane"), (99, "apple")])
def test_labels_select_the_recipe(label, first_class, tmp_path, invoke_cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = save_colored_images(tmp_path / "a.npz", np.array([0, label]))
    assert invoke_cli("pretrain", "--arch=resnet20", "--epochs=1", "--data", data)[0] == 0
    _, metadata = load_teacher(RunConfig(teacher="resnet20.safetensors"))
    assert metadata.class_names[0] == first_class


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--arch=resnet21"], "--arch: expected lenet5"),
        (["--arch=resnet20", "--teacher=mnist"], "expected cifar10, cifar100 for resnet20"),
        (["--arch=resnet20", "--classes=a,b"], "expected labels from 0 to 1"),
        (["--epochs=0"], "--epochs: expected at least 1"),
    ],
)
def test_invalid_request_writes_nothing(flags, expected, tmp_path, invoke_cli):
    path = tmp_path / "teacher"
    status, _, error = invoke_cli("pretrain", *flags, "--data=mnist-sample", "--out", path)
    assert status == 1 and expected in error and not path.exists()
