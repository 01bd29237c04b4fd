"""Small ONNX graphs for the importer's tests."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from dafl_core.config.metadata import ModelMetadata
from dafl_core.onnx_graphs.importer.loading import load_onnx_network
from dafl_core.onnx_graphs.importer.parity import check_parity


def create_weight(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def save_graph(
    directory,
    body,
    signature="float[1,3,8,8] x",
    opset=18,
    outputs="float[] y",
    metadata=None,
    **constants,
):
    """`body`, `signature` and `outputs` are in ONNX's text syntax."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "ai.onnx.ml" : 2, "com.example" : 1]>'
        f"graph ({signature}) => ({outputs}) {{ {body} }}"
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    helper.set_model_props(model, metadata or {})
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


def run_onnx_runtime(path, images):
    session = onnxruntime.InferenceSession(path)
    outputs = [session.run(None, {"x": image[None].numpy()})[0] for image in images]
    return torch.from_numpy(np.stack(outputs)).reshape(len(images), -1)


def load_checked_network(path, input_shape=None):
    teacher = load_onnx_network(path, input_shape)
    metadata = ModelMetadata(
        arch="onnx", input_shape=teacher.input_shape, mean=(0.5,), std=(0.25,), class_names=()
    )
    check_parity(teacher, metadata)
    return teacher
