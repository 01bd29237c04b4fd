import numpy as np
import pytest
import torch

from dafl_core.models.classifier import Classifier
from dafl_core.onnx_graphs.importer.loading import create_onnx_network, load_onnx_network
from dafl_core.onnx_graphs.importer.static_graph import encode_graph
from tests.helpers.onnx_import import (
    create_weight,
    load_checked_network,
    run_onnx_runtime,
    save_graph,
)
from tests.helpers.pruning import prune_channels

TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)
FILTERS = (
    *(f'nearest_mode="{name}"' for name in ("round_prefer_floor", "round_prefer_ceil")),
    *(f'nearest_mode="{name}"' for name in ("floor", "ceil")),
    'mode="linear"',
    'mode="linear", antialias=1',
    'mode="cubic"',
    'mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1',
    'mode="cubic", antialias=1',
)
DYNAMIC_SIGNATURE = "float[N,3,H,W] x"


def create_images(*shape):
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))


def assert_matches_onnx_runtime(network, path, images):
    actual = network(images).flatten(1)
    torch.testing.assert_close(actual, run_onnx_runtime(path, images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("filter_attributes", FILTERS)
def test_resize_matches_onnx_runtime_at_two_sizes(tmp_path, transformation, filter_attributes):
    attributes = f'{filter_attributes}, coordinate_transformation_mode="{transformation}"'
    for inputs, values in (
        ("x, , s", np.float32([1, 1, 0.7, 1.6])),
        ("x, , s", np.float32([1, 1, 2, 4])),
        ("x, , , s", [1, 3, 5, 16]),
    ):
        body = f"y = Resize<{attributes}>({inputs})"
        path = save_graph(tmp_path, body, DYNAMIC_SIGNATURE, 19, s=values)
        network = load_onnx_network(path, (3, 10, 8)).network
        for size in ((10, 8), (13, 6)):
            assert_matches_onnx_runtime(network, path, create_images(3, *size))


@pytest.mark.parametrize(
    ("body", "values"),
    [
        ('y = Resize<axes=[3,2], keep_aspect_ratio_policy="not_larger">(x, , , s)', [6, 6]),
        ('y = Resize<axes=[2,3], keep_aspect_ratio_policy="not_smaller">(x, , , s)', [7, 7]),
        ("y = Resize<axes=[-1]>(x, , s)", np.float32([3])),
        # From 28 to 21, some ties hold only within the rounding error of float32.
        ("y = Resize(x, , , s)", [1, 3, 31, 21]),
        ('t = Transpose<perm=[0,2,3,1]>(x) y = Resize<mode="linear">(t, , , s)', [1, 5, 9, 3]),
        # 10 × 0.7 is 7 in float32, and below 7 in float64.
        ("r = Resize(x, , s) y = Reshape(r, target)", np.float32([1, 1, 0.7, 1])),
    ],
)
def test_resize_axes_and_sizes_match_onnx_runtime(tmp_path, body, values):
    path = save_graph(tmp_path, body, "float[1,3,10,28] x", s=values, target=[1, 21, 28])
    assert_matches_onnx_runtime(load_checked_network(path).network, path, create_images(3, 10, 28))


def save_fully_convolutional_graph(directory):
    return save_graph(
        directory,
        """a = Resize<nearest_mode="ceil">(x, , scales)
        b = Conv<strides=[2,2], auto_pad="SAME_UPPER">(a, w1)
        c = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_LOWER">(b)
        d = Slice(c, starts, ends, axes)
        size = Shape<start=2>(d)
        grouped_shape = Concat<axis=0>(groups, size)
        grouped = Reshape(d, grouped_shape)
        shuffled = Transpose<perm=[0,2,1,3,4]>(grouped)
        shape = Shape(d)
        merged = Reshape(shuffled, shape)
        pooled = MaxPool<kernel_shape=[2,2]>(merged)
        e = Reshape(pooled, target)
        f = ReduceMean<axes=[2], keepdims=0>(e)
        y = MatMul(f, w2)""",
        DYNAMIC_SIGNATURE,
        17,
        groups=[0, 2, 4],
        scales=np.float32([1, 1, 1.5, 1.5]),
        starts=[1],
        ends=[2**63 - 1],
        axes=[3],
        target=[0, 0, -1],
        w1=create_weight(8, 3, 3, 3),
        w2=create_weight(8, 4),
    )


def test_stored_fully_convolutional_graph_runs_at_other_sizes(tmp_path):
    path = save_fully_convolutional_graph(tmp_path)
    teacher = load_checked_network(path, (3, 14, 14))
    network = create_onnx_network(encode_graph(teacher.static_graph))
    network.load_state_dict(teacher.network.state_dict())
    for size in ((14, 14), (16, 27), (9, 12)):
        assert_matches_onnx_runtime(network, path, create_images(3, *size))


def test_resampled_graph_can_be_pruned_and_exported_again(tmp_path):
    path = save_graph(
        tmp_path,
        """a = SpaceToDepth<blocksize=2>(x)
        b = DepthToSpace<blocksize=2, mode="CRD">(a)
        c = Conv(b, w1)
        d = Resize<mode="cubic", antialias=1>(c, , scales)
        e = Resize(d, , scales)
        f = GlobalMaxPool(e)
        g = Flatten(f)
        y = MatMul(g, w2)""",
        scales=np.float32([1, 1, 0.7, 1.5]),
        w1=create_weight(16, 3, 3, 3),
        w2=create_weight(16, 4),
    )
    teacher = Classifier(load_checked_network(path).network, (3, 8, 8), (0.5,), (0.25,))
    network = prune_channels(teacher, 0.5).network.eval()
    assert network.matmul_0.in_features == 8
    images = create_images(3, 8, 8)
    torch.onnx.export(
        network, (images[:1],), path, input_names=["x"], opset_version=18, verbose=False
    )
    assert_matches_onnx_runtime(network, path, images)


def test_static_graph_keeps_symmetric_same_padding_in_its_convolution(tmp_path):
    body = 'y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, w)'
    path = save_graph(tmp_path, body, "float[N,3,9,9] x", w=create_weight(4, 3, 3, 3))
    assert list(load_checked_network(path).network.state_dict()) == ["conv_0.weight"]
