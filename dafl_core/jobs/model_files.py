"""An ended run's model files, created on first use. torch is imported only to export a graph."""

from dafl_core import pipeline
from dafl_core.errors import DaflError
from dafl_core.evaluation.evaluator import PredictFunction
from dafl_core.evaluation.onnx_inference import create_onnx_predictor
from dafl_core.storage.arrays import ProbeImages, read_optional_arrays, write_arrays
from dafl_core.storage.run import FLOAT32_FILES, ModelFile, Run


def get_model_bytes(run: Run, model_file: ModelFile) -> bytes:
    """A sweep's trial or an interrupted run has no graphs until they are first requested."""
    if run.has_model_file(model_file):
        return run.read_model_file(model_file)
    if model_file in FLOAT32_FILES:
        return _quantize_model_file(run, model_file)
    run.check_has_student()
    if run.config.uses_custom_factory and run.status.message:
        raise DaflError(run.status.message)  # why the run could not export it
    pipeline.export_graphs(run, *pipeline.load_stored_models(run))
    return run.read_model_file(model_file)


def create_run_predictor(run: Run, model_file: ModelFile) -> PredictFunction:
    return create_onnx_predictor(get_model_bytes(run, model_file))


def get_probe_images(run: Run) -> ProbeImages:
    """A run of `fast` stores them. For any other, they are learned from the stored teacher."""
    if images := read_optional_arrays(run, ProbeImages):
        return images
    if run.config.uses_custom_factory:
        raise DaflError(
            t"Run {run.id} has no images for calibrating int8, and learning them would execute "
            t"your code. Continue the run with --precision int8."
        )
    images = pipeline.learn_probe_images(pipeline.load_stored_models(run)[0], run.metadata)
    if run.is_writable:
        write_arrays(run, images)
    return images


def _quantize_model_file(run: Run, model_file: ModelFile) -> bytes:
    from dafl_core.deployment.quantization import quantize_graph  # noqa: PLC0415 - slow

    graph = get_model_bytes(run, FLOAT32_FILES[model_file])
    graph = quantize_graph(graph, get_probe_images(run).calibration)
    if run.is_writable:
        run.write_model_file(model_file, graph)
    return graph
