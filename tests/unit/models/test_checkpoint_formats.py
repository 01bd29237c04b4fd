"""Unrelated objects in a checkpoint are skipped, and another format is named with its remedy."""

import collections
import datetime
import enum
import functools
import io
import pickle
import re
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.models.checkpoints import read_checkpoint
from dafl_core.teachers.loading import load_teacher
from tests.helpers.user_models import MaliciousPickle

NETWORK = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2))
SAVE_OPTIONS = [
    {"pickle_protocol": protocol, "_use_new_zipfile_serialization": use_zip}
    for protocol in (2, 5)
    for use_zip in (True, False)
]


def create_unrelated_objects(marker_path):
    annotated_tensor = torch.ones(2)
    annotated_tensor.source = "loss"
    optimizer = torch.optim.Adam(NETWORK.parameters())
    return {
        "version": torch.__version__,
        "criterion": nn.CrossEntropyLoss(torch.ones(3)),
        "model": NETWORK,
        "elapsed": datetime.timedelta(seconds=3),
        "losses": collections.deque([torch.ones(1), 2.0], maxlen=5),
        "history": collections.defaultdict(list, loss=[np.float32(1)]),
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "by_mode": {enum.FlagBoundary.KEEP: 1, frozenset({1}): range(3)},
        "callbacks": [functools.partial(max, 1), NETWORK.forward, re.compile("a")],
        "random": [np.random.default_rng(0), torch.Generator(), torch.float16],
        "tensors": [annotated_tensor, torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.cfloat)],
        "meta": torch.ones(2, device="meta"),
        "code": MaliciousPickle(marker_path),
    }


@pytest.mark.parametrize("options", SAVE_OPTIONS)
def test_unrelated_objects_are_skipped_and_not_executed(options, tmp_path):
    content = create_unrelated_objects(tmp_path / "executed") | {"net": NETWORK.state_dict()}
    torch.save(collections.defaultdict(list, content), tmp_path / "weights.pt", **options)
    expected = {f"net.{key}": tensor for key, tensor in NETWORK.state_dict().items()}
    torch.testing.assert_close(read_checkpoint(tmp_path / "weights.pt").tensors, expected)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("options", SAVE_OPTIONS)
def test_pickled_model_error_gives_lines_that_save_its_weights(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = {"criterion": nn.MSELoss(), "model": NETWORK, "best": torch.tensor(0.9)}
    torch.save(content, "whole.pt", **options)
    with pytest.raises(DaflError, match=r"pickled model.*Sequential") as raised:
        read_checkpoint(tmp_path / "whole.pt")
    exec(str(raised.value).partition("run: ")[2], {"torch": torch})
    assert read_checkpoint(tmp_path / "weights.pt").tensors.keys() == NETWORK.state_dict().keys()


def create_zip(*member_names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in member_names:
            archive.writestr(name, b"")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("model.H5", b"\x89HDF\r\n\x1a\n\0", r"Keras.*load_model\('model.H5'\).*onnx"),
        ("model.weights.h5", b"\x89HDF\r\n\x1a\n\0", "Keras.*load_weights"),
        ("model.keras", create_zip("config.json", "model.weights.h5"), "Keras.*onnx"),
        ("my model", b"\x1c\0\0\0TFL3\0", "TensorFlow Lite.*--tflite 'my model'"),
        ("saved_model.pb", b"\x08\x01\x12", "SavedModel.*--saved-model"),
        ("frozen.pb", b"\x0a\x20", "GraphDef.*--graphdef"),
        ("model.mlmodel", b"\x08\x04\x12", "Core ML.*ONNX"),
        ("model.pt2", create_zip("model/archive_format"), r"torch\.export\.load"),
        ("model.bin", b"\x08\x08\x12\x07pytorch", r"Rename it to end in \.onnx"),
        ("test.npz", create_zip("images.npy", "labels.npy"), "NumPy arrays.*--eval"),
        ("test.zip", create_zip("cat/1.jpg", "dog/2.JPG", "README"), "images.*--eval"),
        ("model.zip", create_zip("weights.pt"), "Extract it"),
        ("model.pkl", pickle.dumps(datetime.timedelta(1)), "not safetensors, a torch.save file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_format_is_named_with_its_remedy(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DaflError, match=expected):
        load_teacher(RunConfig(teacher=str(tmp_path / name)))


@pytest.mark.parametrize(
    ("member", "expected"),
    [
        ("model/saved_model.pb", "SavedModel.*--saved-model"),
        ("model.mlpackage/Manifest.json", "Core ML"),
        ("images/1.png", "no config.json.*--eval"),
    ],
)
def test_other_directory_is_named_with_its_remedy(member, expected, tmp_path):
    (path := tmp_path / member).parent.mkdir()
    path.touch()
    with pytest.raises(DaflError, match=expected):
        load_teacher(RunConfig(teacher=str(path.parent)))


def test_torch_file_loads_under_another_formats_suffix(tmp_path):
    torch.save(NETWORK.state_dict(), tmp_path / "model.h5")
    assert read_checkpoint(tmp_path / "model.h5").tensors.keys() == NETWORK.state_dict().keys()
