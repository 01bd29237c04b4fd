"""An ended run's model files, created on first use. torch is imported only to export a graph."""

import os
import threading
from contextlib import suppress
from typing import Any

from dafl_core import pipeline
from dafl_core.data.batching import PredictFunction
from dafl_core.errors import DaflError
from dafl_core.onnx_graphs.interface import FileInterface
from dafl_core.onnx_graphs.layers import has_quantized_logarithm
from dafl_core.onnx_graphs.runtimes import INT8_FORMS
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.search.selection import add_trained_points
from dafl_core.storage.arrays import (
    ImageSplits,
    read_bundled_splits,
    read_optional_arrays,
    write_arrays,
)
from dafl_core.storage.run import FLOAT32_FILES, GRAPH_FILES, ModelFile, Run
from dafl_core.storage.schema import Frontier

_export_lock = threading.Lock()  # torch.export is not thread-safe, and each page has a thread


def get_model_bytes(run: Run, model_file: ModelFile) -> bytes:
    """A trial, an interrupted run or a large recording gets its graphs on first use."""
    if run.has_model_file(model_file):
        content = run.read_model_file(model_file)
        # Format 2 quantized a teacher's probabilities, whose logarithms are then -inf.
        is_suspect = model_file in FLOAT32_FILES and run.format_version == 2
        if not (is_suspect and has_quantized_logarithm(content)):
            return content
    if model_file in FLOAT32_FILES:
        graph = _quantize_model_file(run, FLOAT32_FILES[model_file], run.config.runtime)
        if run.is_writable:
            run.write_model_file(model_file, graph)
        return graph
    run.check_has_student()
    if run.config.uses_custom_factory and run.status.message:
        raise DaflError(run.status.message)  # why the run could not export it
    with _export_lock:
        if not run.has_model_file(model_file):
            pipeline.export_graphs(run, *pipeline.load_stored_models(run))
    return run.read_model_file(model_file)


def get_graph(run: Run, model: str, precision: str, runtime: str | None = None) -> bytes:
    """Only the int8 form of the run's own runtime is stored."""
    if (
        precision == "int8"
        and INT8_FORMS[runtime or run.config.runtime] != INT8_FORMS[run.config.runtime]
    ):
        assert runtime is not None
        return _quantize_model_file(run, GRAPH_FILES[model, "float32"], runtime)
    return get_model_bytes(run, GRAPH_FILES[model, precision])


def get_interface(run: Run, *, is_required: bool = False, **code_overrides: Any) -> FileInterface:
    """Formats 1 and 2 store none. It is derived if `is_required`, or for an ONNX file."""
    if (outputs := run.read_interface()) is not None:
        has_file = run.has_model_file(ModelFile.ORIGINAL_ONNX)
        original_file = run.read_model_file(ModelFile.ORIGINAL_ONNX) if has_file else None
        return FileInterface(run.metadata, outputs, original_file)
    if is_required or (run.config.has_onnx_teacher and os.path.isfile(run.config.teacher)):
        with suppress(*[] if is_required else [DaflError]):
            interface = pipeline.describe_stored_interface(run, **code_overrides)
            if run.is_writable and interface.teacher:
                run.write_interface(interface.teacher, interface.original_file)
            return interface
    return FileInterface(run.metadata, None)


def get_frontier(run: Run) -> Frontier:
    """What the run searched, if anything, with the points of its teacher and its student."""
    teacher, student = map(run.get_stored_spec, ("teacher", "student"))
    return add_trained_points(run.read_frontier(), run.profile, teacher, student)


def create_run_predictor(run: Run, model_file: ModelFile) -> PredictFunction:
    return create_onnx_predictor(get_model_bytes(run, model_file))


def get_image_splits(run: Run) -> ImageSplits:
    """A run of `fast` stores them. For any other, they are synthesized from the stored teacher."""
    if images := read_optional_arrays(run, ImageSplits) or read_bundled_splits(run.config.teacher):
        return images
    if run.config.uses_custom_factory:
        raise DaflError(
            t"Run {run.id} has no images for calibrating int8, and generating them would execute "
            t"your code. Continue the run with --precision int8."
        )
    images = pipeline.synthesize_calibration_images(
        pipeline.load_stored_models(run)[0], run.metadata
    )
    if run.is_writable:
        write_arrays(run, images)
    return images


def _quantize_model_file(run: Run, float32_file: ModelFile, runtime: str) -> bytes:
    from dafl_core.onnx_graphs.quantization import quantize_graph  # noqa: PLC0415 - slow

    graph = get_model_bytes(run, float32_file)
    return quantize_graph(graph, get_image_splits(run).calibration, runtime)
