import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from dafl_core.onnx_graphs.legacy_operators import upgrade_legacy_operators

IMAGES = np.random.default_rng(0).normal(size=(2, 3, 3, 3)).astype(np.float32)
CHANNEL_VALUES = np.float32([1, 2, 3])
PER_CHANNEL = CHANNEL_VALUES[:, None, None]


def create_model(body, opset):
    model = onnx.parser.parse_model(
        f'<ir_version: 4, opset_import: ["" : {opset}]>'
        f"graph (float[N,3,3,3] x) => (float[] y) {{ {body} }}"
    )
    model.graph.initializer.append(numpy_helper.from_array(CHANNEL_VALUES, "c"))
    return model


def run_model(model):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(["y"], {"x": IMAGES})[0]


@pytest.mark.parametrize("opset", [6, 9, 10, 13])
@pytest.mark.parametrize(
    "body",
    [
        "y = ImageScaler<scale=2.0, bias=[1.0,2.0,3.0]>(x)",
        "a = Affine<alpha=3.0, beta=2.0>(x) y = Scale<scale=0.5>(a)",
        "y = Crop<border=[1,0,0,1]>(x)",
        "y = Crop<border=[0,1,0,0], scale=[1,2]>(x)",
        "y = ScaledTanh<alpha=3.0, beta=2.0>(x)",
        "y = ParametricSoftplus<alpha=3.0, beta=2.0>(x)",
        's = Constant<value=float[4] {1,1,2,1.5}>() y = Upsample<mode="linear">(x, s)',
        "s = Constant<value=float[4] {1,1,3,1.5}>() y = Upsample(x, s)",
    ],
)
def test_removed_operator_matches_its_opset_9_kernel(body, opset):
    if "Upsample" in body and opset < 9:
        opset = 11  # `scales` is an input from opset 9 on
    upgraded = upgrade_legacy_operators(create_model(body, opset))
    expected = run_model(create_model(body, 9))
    np.testing.assert_allclose(run_model(upgraded), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "a = Mul<broadcast=1, axis=1>(x, c) y = Add<broadcast=1, axis=1>(a, c)",
            IMAGES * PER_CHANNEL + PER_CHANNEL,
        ),
        ("y = Sub<broadcast=1>(x, c)", IMAGES - CHANNEL_VALUES),
        ("y = PRelu(x, c)", np.where(IMAGES < 0, IMAGES * PER_CHANNEL, IMAGES)),
        (
            "a = Relu<consumed_inputs=[0]>(x) y, mask = Dropout<is_test=1>(a)",
            IMAGES.clip(0),
        ),
        ("a = Concat(x, x) y = Reshape<shape=[0,-1]>(a)", np.tile(IMAGES.reshape(2, -1), 2)),
        ('y = Cast<to="FLOAT">(x)', IMAGES),
        ("y = Pad<paddings=[0,0,0,1,0,0,0,0]>(x)", np.pad(IMAGES, [(0, 0)] * 3 + [(1, 0)])),
        ("y = Upsample<height_scale=2.0, width_scale=1.0>(x)", IMAGES.repeat(2, 2)),
    ],
)
def test_opset_1_runs_with_a_dynamic_batch_size(body, expected):
    upgraded = upgrade_legacy_operators(create_model(body, 1))
    np.testing.assert_allclose(run_model(upgraded), expected, rtol=1e-6)


def test_upgrade_keeps_tensor_names_and_does_not_modify_its_argument():
    body = "a = ImageScaler<scale=2.0, bias=[1.0,2.0,3.0]>(x) y = Relu(a)"
    model = create_model(body, 7)
    upgraded = upgrade_legacy_operators(model)
    assert model == create_model(body, 7)
    assert {"a", "y"} < {name for node in upgraded.graph.node for name in node.output}
    assert upgrade_legacy_operators(upgraded) is upgraded
