"""Teachers as people save them load as trained, and a stored run rebuilds the same network."""

import hashlib
import json
from collections import OrderedDict

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn.utils import prune

from dafl_core.compression.student_factory import describe_student
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.models.architectures import LeNet5
from dafl_core.models.checkpoints import serialize_weights
from dafl_core.models.classifier import Classifier
from dafl_core.teachers.loading import load_teacher
from tests.helpers.pruning import prune_channels

SHAPE = (3, 32, 32)
INPUT = {"input_shape": SHAPE, "mean": 0, "std": 1}
IMAGES = torch.rand(2, *SHAPE, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def load(tmp_path):
    """Saves a checkpoint and loads it, also through the copy that a run stores."""

    def load_checkpoint(content=None, save_options=None, **options):
        if content is not None:
            torch.save(content, tmp_path / "teacher.pt", **save_options or {})
            options = INPUT | {"teacher": tmp_path / "teacher.pt"} | options
        config = RunConfig.from_mapping(options)
        teacher, metadata = load_teacher(config)
        stored_path = tmp_path / "stored.safetensors"
        stored_path.write_bytes(serialize_weights(teacher.network, metadata, teacher.construction))
        stored_teacher, stored_metadata = load_teacher(config, stored_path)
        images = torch.rand(2, *metadata.input_shape)
        assert torch.equal(stored_teacher(images), teacher(images))
        assert stored_metadata == metadata
        return teacher, metadata

    return load_checkpoint


def add_prefix(prefix, network):
    return {prefix + key: tensor for key, tensor in network.state_dict().items()}


def assert_same_logits(teacher, network):
    torch.testing.assert_close(teacher(IMAGES), network.eval()(IMAGES))


@pytest.mark.parametrize(
    ("prefix", "extra", "expected_note"),
    [
        ("model.", {"criterion.pos_weight": torch.ones(10)}, "criterion"),
        ("", {"criterion.weight": torch.ones(10)}, "criterion"),
        ("", {"center_loss.centers": torch.ones(10, 84)}, "center_loss"),
        ("encoder.backbone.", {"projection.weight": torch.ones(4, 84)}, "projection"),
        ("", {"conv1.total_ops": torch.ones(1), "total_params": torch.ones(1)}, "total_ops"),
        ("model.", add_prefix("model_ema.module.", LeNet5(3, 10)), "--entry"),
        ("", add_prefix("ema.", LeNet5(3, 10)), "--entry"),
    ],
)
@pytest.mark.parametrize("arch", [None, "lenet5"])
def test_network_is_found_beside_unrelated_entries(prefix, extra, expected_note, arch, load):
    network = LeNet5(3, 10)
    teacher, _ = load({"state_dict": add_prefix(prefix, network) | extra}, arch=arch)
    assert_same_logits(teacher, network)
    assert expected_note in " ".join(teacher.notes)


def test_averaged_weights_can_be_chosen(load):
    raw, averaged = LeNet5(3, 10), LeNet5(3, 10)
    content = {"state_dict": raw.state_dict(), "state_dict_ema": averaged.state_dict()}
    teacher, _ = load(content)
    assert_same_logits(teacher, raw)
    assert "state_dict_ema" in teacher.notes[0]
    assert_same_logits(load(content, entry="state_dict_ema")[0], averaged)


@pytest.mark.parametrize(
    ("prefix", "extra", "expected"),
    [
        ("backbone.", add_prefix("output.", nn.Linear(10, 3)), "further layer"),
        ("model.", {"mean": torch.tensor([0.4, 0.5, 0.6])}, "--mean.*0.4,0.5,0.6"),
        ("", add_prefix("bn1.", nn.BatchNorm2d(6)), "unexpected: bn1"),
    ],
)
def test_layer_of_the_model_is_never_ignored(prefix, extra, expected, load):
    with pytest.raises(DaflError, match=expected):
        load(add_prefix(prefix, LeNet5(3, 10)) | extra, arch="lenet5")


@pytest.mark.parametrize("use_zip", [True, False])
@pytest.mark.parametrize("protocol", [4, 5])
def test_newer_pickle_protocols_load(protocol, use_zip, load):
    network = LeNet5(3, 10)
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": use_zip}
    assert_same_logits(load({"model": network.state_dict(), "seen": {1}}, options)[0], network)


@pytest.mark.parametrize(
    ("arch", "name", "create_head"),
    [
        ("resnet18", "fc", lambda: nn.Sequential(nn.Dropout(), nn.Linear(512, 5))),
        (
            "shufflenet_v2_x0_5",
            "fc",
            lambda: nn.Sequential(
                *(nn.Linear(1024, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout()),
                nn.Linear(16, 5),
            ),
        ),
        (
            "mobilenet_v3_small",
            "classifier",
            lambda: nn.Sequential(
                nn.Linear(576, 16), nn.Hardswish(), nn.Dropout(), nn.Linear(16, 5)
            ),
        ),
        ("mnasnet0_5", "classifier", lambda: nn.Linear(1280, 5)),
        (
            "mobilenet_v3_small",
            "classifier",
            lambda: nn.Sequential(
                OrderedDict(fc1=nn.Linear(576, 16), relu=nn.ReLU(), fc2=nn.Linear(16, 5))
            ),
        ),
    ],
)
def test_replaced_head_loads(arch, name, create_head, load):
    network = torchvision.models.get_model(arch)
    network.set_submodule(name, create_head())
    teacher, metadata = load(network.state_dict())
    assert (metadata.arch, metadata.class_count) == (arch, 5)
    assert_same_logits(teacher, network)
    assert ("timm:resnetblur18" in " ".join(teacher.notes)) == (arch == "resnet18")


def test_head_beside_the_backbone_loads_unless_its_bias_is_missing(load):
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=5)
    state_dict = {
        key.replace("backbone.fc.", "head."): tensor
        for key, tensor in add_prefix("backbone.", network).items()
    }
    assert_same_logits(load({"state_dict": state_dict})[0], network)
    del state_dict["head.bias"]
    with pytest.raises(DaflError, match=r"missing: fc\.bias"):
        load(state_dict)


def test_older_densenet_keys_and_pruning_masks_load(load):
    network = torchvision.models.densenet121(num_classes=3)
    prune.l1_unstructured(network.classifier, "weight", 0.5)
    state_dict = {
        key.replace("layer1.norm1", "layer1.norm.1"): tensor
        for key, tensor in network.state_dict().items()
    }
    assert_same_logits(load(state_dict)[0], network)


def test_googlenet_asks_whether_it_transforms_its_input(load):
    network = torchvision.models.googlenet(
        num_classes=5, aux_logits=False, transform_input=True, init_weights=False
    )
    with pytest.raises(DaflError, match="googlenet-pretrained"):
        load(network.state_dict())
    teacher, _ = load(network.state_dict(), arch="googlenet-pretrained")
    assert teacher.network.transform_input
    assert_same_logits(teacher, network)


def test_torchvision_teacher_gets_its_own_resize_at_its_own_size(load):
    state_dict = torchvision.models.squeezenet1_1(num_classes=3).state_dict()
    _, metadata = load(state_dict, input_shape="3x224x224")
    assert (metadata.resize, metadata.crop) == ((256,), "center")
    assert (
        load(state_dict)[1].crop
        == load(state_dict, input_shape="3,224,224", crop="none")[1].crop
        == "none"
    )


@pytest.mark.parametrize(
    ("file_name", "has_published_hash", "options", "expected_resize", "expects_note"),
    [
        ("mobilenet_v2.pt", False, {}, 256, True),
        ("mobilenet_v2.pt", False, {"resize": 240}, 240, False),
        ("mobilenet_v2.pt", True, {}, 232, False),
        ("mobilenet_v2-7ebf99e0.pth", False, {}, 232, False),
        ("mobilenet_IMAGENET1K_V2.pt", False, {}, 232, False),
    ],
)
def test_torchvision_weights_version_is_identified_or_noted(
    file_name, has_published_hash, options, expected_resize, expects_note, tmp_path, monkeypatch
):
    torch.save(torchvision.models.mobilenet_v2().state_dict(), path := tmp_path / file_name)
    if has_published_hash:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        weights = torchvision.models.MobileNet_V2_Weights.IMAGENET1K_V2.value
        monkeypatch.setattr(weights, "url", f"mobilenet_v2-{digest[:8]}.pth")
    options = INPUT | options | {"teacher": path, "input_shape": (3, 224, 224)}
    teacher, metadata = load_teacher(RunConfig.from_mapping(options))
    assert metadata.resize == (expected_resize,)
    assert ("IMAGENET1K_V2 (--resize 232" in " ".join(teacher.notes)) == expects_note


class FastaiPooling(nn.Module):
    def forward(self, features):
        pools = (nn.AdaptiveMaxPool2d(1), nn.AdaptiveAvgPool2d(1))
        return torch.cat([pool(features) for pool in pools], dim=1)


class FastaiTimmBody(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = timm.create_model(name, num_classes=0)

    def forward(self, images):
        return self.model.forward_features(images)


def create_fastai_model(arch, is_concatenated):
    """What fastai's `vision_learner` builds."""
    if arch.startswith("timm:"):
        body = FastaiTimmBody(arch.removeprefix("timm:"))
    else:
        children = list(torchvision.models.get_model(arch).children())
        body = nn.Sequential(*children[: -2 if arch == "resnet18" else -1])
    width = body(IMAGES).shape[1] * (1 + is_concatenated)
    head = nn.Sequential(
        *(FastaiPooling() if is_concatenated else nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 16, bias=False), nn.ReLU()),
        *(nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 5, bias=False)),
    )
    network = nn.Sequential(body, head)
    network(IMAGES)  # updates the BatchNorm statistics
    return network


@pytest.mark.parametrize(
    ("arch", "is_concatenated"),
    [("resnet18", True), ("squeezenet1_1", False), ("timm:test_resnet", True)],
)
def test_fastai_layout_loads(arch, is_concatenated, load):
    network = create_fastai_model(arch, is_concatenated)
    teacher, metadata = load({"model": network.state_dict(), "opt": {"hypers": range(2)}})
    assert (metadata.arch, metadata.crop) == (arch, "center")
    images = torch.rand(2, 3, 64, 64)  # a larger feature map distinguishes the two poolings
    torch.testing.assert_close(teacher(images), network.eval()(images))


def test_pruned_fastai_student_loads_as_a_teacher(load, tmp_path):
    teacher, metadata = load(create_fastai_model("timm:test_resnet", True).state_dict())
    student = prune_channels(teacher, 0.5)
    _, construction = describe_student(teacher, metadata, "half", student)
    (tmp_path / "student").write_bytes(serialize_weights(student.network, metadata, construction))
    assert_same_logits(load(teacher=tmp_path / "student")[0], student)


def test_bgr_and_pixel_range_are_applied(load):
    network, mean = LeNet5(3, 10), torch.tensor([104.0, 117, 123]).view(3, 1, 1)
    options = {"channel_order": "bgr", "pixel_range": 255, "mean": "[104, 117, 123,]"}
    teacher, _ = load(network.state_dict(), **options)
    expected = network(255 * IMAGES.flip(1) - mean)
    torch.testing.assert_close(teacher(IMAGES), expected, atol=1e-3, rtol=1e-3)


def test_students_weights_load_as_a_teacher(load, tmp_path):
    teacher, metadata = load(LeNet5(3, 10).state_dict())
    student = prune_channels(teacher, 0.3)
    _, construction = describe_student(teacher, metadata, "0.3", student)
    (tmp_path / "student").write_bytes(serialize_weights(student.network, metadata, construction))
    assert_same_logits(load(teacher=tmp_path / "student")[0], student)


def test_timm_teacher_keeps_its_arguments_labels_and_preprocessing(load, tmp_path):
    overlay = {"interpolation": "bicubic", "crop_pct": 0.95}
    network = timm.create_model(
        "test_resnet", num_classes=3, act_layer="gelu", pretrained_cfg_overlay=overlay
    )
    timm.models.save_for_hf(network, tmp_path / "model", {"label_names": ["a", "b", "c"]})
    teacher, metadata = load(
        teacher=f"timm:local-dir:{tmp_path / 'model'}", input_shape=SHAPE, mean=0, std=1
    )
    assert_same_logits(teacher, network)
    assert (metadata.class_names, metadata.interpolation) == (("a", "b", "c"), "bicubic")
    assert (metadata.resize, metadata.crop) == ((34,), "center")

    network.reset_classifier(0)
    timm.models.save_for_hf(network, tmp_path / "features")
    with pytest.raises(DaflError, match="no classifier"):
        load(teacher=f"timm:local-dir:{tmp_path / 'features'}")


def test_transformers_directory_loads_with_its_preprocessing(load, tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], id2label={0: "cat", 1: "dog"}
    )
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained(tmp_path / "model")
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(processor))
    teacher, metadata = load(teacher=tmp_path / "model")
    torch.testing.assert_close(teacher(IMAGES), network(2 * IMAGES - 1).logits)
    assert (metadata.class_names, metadata.resize, metadata.crop) == (
        ("cat", "dog"),
        (36,),
        "center",
    )

    network.resnet.save_pretrained(tmp_path / "backbone")
    with pytest.raises(DaflError, match="no trained weights for classifier"):
        load(teacher=tmp_path / "backbone")


class TwoOutputs(nn.Module):
    def __init__(self, embedding_feeds_logits):
        super().__init__()
        self.is_chained = embedding_feeds_logits
        self.embedding = nn.Linear(3, 2)
        self.head = nn.Linear(2 if embedding_feeds_logits else 3, 10)

    def forward(self, images):
        features = images.mean(dim=(2, 3))
        embedding = self.embedding(features)
        return self.head(embedding if self.is_chained else features), embedding


def test_logits_are_told_from_a_narrower_embedding():
    assert Classifier(TwoOutputs(True), SHAPE, (0,), (1,)).class_count == 10
    with pytest.raises(DaflError, match=r"--output.*0 \(10\), 1 \(2\)"):
        Classifier(TwoOutputs(False), SHAPE, (0,), (1,))
    assert Classifier(TwoOutputs(False), SHAPE, (0,), (1,), output="0").class_count == 10


def test_sigmoid_teacher_is_multi_label_and_gives_logits():
    network = LeNet5(3, 4)
    teacher = Classifier(nn.Sequential(network, nn.Sigmoid()), SHAPE, (0,), (1,))
    assert teacher.is_multi_label and teacher.wrap_network(LeNet5(3, 4)).is_multi_label
    assert_same_logits(teacher, network)


def test_network_that_squeezes_the_batch_takes_one_image():
    class SqueezingNetwork(nn.Linear):
        def forward(self, images):
            return super().forward(images.mean(dim=(2, 3), keepdim=True).squeeze())

    teacher = Classifier(SqueezingNetwork(3, 10), SHAPE, (0,), (1,))
    torch.testing.assert_close(teacher(IMAGES[:1]), teacher(IMAGES)[:1])
