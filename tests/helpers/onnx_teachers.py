"""Small ONNX classifiers with the ports of various exporters."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

SHAPE = (3, 16, 16)
NORMALIZATION = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3)}
BYTE_RANGE = {"mean": (0.0,), "std": (1.0,), "pixel_range": 255}


def create_port(name, *shape, element_type=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element_type, shape)


def create_model(image, outputs, first_nodes=(), last_nodes=(), *, width=4, opset=13, seed=0):
    """`first_nodes` give `x`, [N, 3, H, W]. `last_nodes` may read `features` and `z`."""
    rng = np.random.default_rng(seed)
    shapes = {
        "k0": (8, 3, 3, 3),
        "c0": (8,),
        "k1": (16, 8, 3, 3),
        "k2": (width, 16),
        "c2": (width,),
    }
    arrays = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    arrays |= {"unit": np.float32(1 / 255), "k": np.array([2])}
    nodes = [
        *first_nodes,
        make_node("Conv", ["x" if first_nodes else image.name, "k0", "c0"], ["a"], strides=[2, 2]),
        make_node("Relu", ["a"], ["b"]),
        make_node("Conv", ["b", "k1"], ["c"]),
        make_node("Relu", ["c"], ["d"]),
        make_node("GlobalAveragePool", ["d"], ["e"]),
        make_node("Flatten", ["e"], ["features"]),
        make_node("Gemm", ["features", "k2", "c2"], ["z"], transB=1),
        *last_nodes,
    ]
    used_names = {name for node in nodes for name in node.input}
    tensors = [numpy_helper.from_array(np.asarray(arrays[n]), n) for n in arrays if n in used_names]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    graph = helper.make_graph(nodes, "classifier", [image], outputs, tensors)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, model_version=7)
    helper.set_model_props(model, {"task": "classify", "author": "<someone>"})
    return model


def create_channels_last_model(
    element_type=TensorProto.FLOAT, width=1, activation="Sigmoid", seed=0
):
    first_nodes = [
        make_node("Cast", ["input_1"], ["cast"], to=TensorProto.FLOAT),
        make_node("Mul", ["cast", "unit"], ["scaled"]),
        make_node("Transpose", ["scaled"], ["x"], perm=[0, 3, 1, 2]),
    ]
    return create_model(
        create_port("input_1", "n", 16, 16, 3, element_type=element_type),
        [create_port("dense", "n", width)],
        first_nodes,
        [make_node(activation, ["z"], ["dense"])],
        width=width,
        seed=seed,
    )


def save_model(model, path):
    onnx.save(model, path)
    return str(path)


def describe_ports(content):
    session = onnxruntime.InferenceSession(content)
    ports = [(port.name, port.type, port.shape) for port in session.get_inputs()]
    ports += [(port.name, port.type) for port in session.get_outputs()]
    metadata = session.get_modelmeta()
    return ports, metadata.custom_metadata_map, metadata.version


def run_as_caller(content, images, options):
    """Preprocesses uint8 RGB [N, C, H, W] as the teacher's owner does. Returns outputs by name."""
    session = onnxruntime.InferenceSession(content)
    (port,) = session.get_inputs()
    images = images[:, ::-1] if options.get("channel_order") == "bgr" else images
    mean, std = (np.reshape(options[name], (-1, 1, 1)) for name in ("mean", "std"))
    inputs = (images * (options.get("pixel_range", 1) / 255) - mean) / std
    inputs = inputs.transpose(0, 2, 3, 1) if port.shape[-1] == 3 else inputs
    dtype = {"tensor(uint8)": np.uint8, "tensor(float16)": np.float16}.get(port.type, np.float32)
    batches = np.split(inputs.astype(dtype), len(images) if port.shape[0] == 1 else 1)
    rows = zip(*(session.run(None, {port.name: batch}) for batch in batches), strict=True)
    return {
        output.name: np.concatenate(
            [[list(item[0].values())] if isinstance(item, list) else item for item in row]
        )
        for output, row in zip(session.get_outputs(), rows, strict=True)
    }


def create_images(count, seed=0, size=SHAPE[1:]):
    rng = np.random.default_rng(seed)
    colors, noise = (
        rng.integers(200, size=(count, 3, 1, 1)),
        rng.integers(56, size=(count, 3, *size)),
    )
    return (colors + noise).astype(np.uint8)
