"""Inference in ONNX Runtime, which needs neither torch nor the model's source code."""

from pathlib import Path
from typing import Any

import numpy as np

from dafl_core.data.batching import PredictFunction, create_batched_predictor
from dafl_core.errors import DaflError, summarize_exception

ONNX_INPUT_NAME = "pixels"
ONNX_OUTPUT_NAME = "logits"


def format_output_name(key: str) -> str:
    """In a graph of the unchanged teacher, the name of one of the network's other outputs."""
    return f"output_{key}"


def create_onnx_predictor(model_bytes: bytes) -> PredictFunction:
    session = create_session(model_bytes)
    return create_batched_predictor(
        lambda pixels: np.asarray(session.run([ONNX_OUTPUT_NAME], {ONNX_INPUT_NAME: pixels})[0])
    )


def create_session(
    model_bytes: bytes, thread_count: int = 0, profile_prefix: Path | None = None
) -> Any:
    """A `thread_count` of 0 is one thread for each core."""
    import onnxruntime  # noqa: PLC0415 - slow, and most importers of this module never need it

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised, and not also logged
    options.intra_op_num_threads = thread_count
    # Threads that spin between calls would take a core from another session, or from training.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not thread_count:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
    try:
        return onnxruntime.InferenceSession(
            model_bytes, options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # its exception classes have no common base class
        raise DaflError(
            t"ONNX Runtime cannot load the model: {summarize_exception(error)}."
        ) from error
