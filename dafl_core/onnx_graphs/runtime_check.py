"""Runs an exported file in its target runtime, and compares the result with ONNX Runtime's."""

import importlib.util
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from dafl_core.config.choices import RUNTIME_NAMES
from dafl_core.errors import DaflError, Message
from dafl_core.onnx_graphs import runtime_script
from dafl_core.onnx_graphs.session import create_session

_MODULE_NAMES = {"openvino": "openvino", "opencv": "cv2"}
_TIMEOUT_SECONDS = 600
_TOLERANCE = 0.02  # of the largest score
# Each runtime rounds differently, so two int8 results differ about as much as each errs.
_INT8_ERROR_FACTOR = 3


def is_runtime_installed(runtime: str) -> bool:
    """False for TensorRT, in which no file is checked."""
    return runtime in _MODULE_NAMES and importlib.util.find_spec(_MODULE_NAMES[runtime]) is not None


def check_in_runtime(
    runtime: str,
    content: bytes,
    *,
    float32_content: bytes,
    teacher_content: bytes,
    feed: dict[str, np.ndarray],
    thread_count: int,
) -> tuple[float | None, list[Message]]:
    """The speed-up over the teacher's file, if that runs there too, and any warning.

    It compares the first floating-point output. `float32_content` is `content` unquantized.
    """
    session = create_session(content)
    ports = session.get_outputs()
    name = next((port for port in ports if port.type.startswith("tensor(float")), ports[0]).name
    try:
        actual, seconds = _run_in_runtime(runtime, content, feed, name, thread_count)
    except DaflError as error:
        return None, [error.message]
    (expected,) = session.run([name], feed)
    if expected.dtype.kind == "f":
        (exact,) = create_session(float32_content).run([name], feed)
        limit = (
            _TOLERANCE * np.abs(exact).max() + _INT8_ERROR_FACTOR * np.abs(expected - exact).max()
        )
        if (
            actual.size != expected.size
            or not np.abs(actual.ravel() - expected.ravel()).max() <= limit
        ):
            warning = Message(
                t"In the installed {RUNTIME_NAMES[runtime]}, this file's output {name} differs "
                t"from ONNX Runtime's. Do not deploy it there."
            )
            return None, [warning]
    with suppress(DaflError):
        _, teacher_seconds = _run_in_runtime(runtime, teacher_content, feed, name, thread_count)
        return teacher_seconds / seconds, []
    return None, []


def _run_in_runtime(
    runtime: str, content: bytes, feed: dict[str, np.ndarray], output_name: str, thread_count: int
) -> tuple[np.ndarray, float]:
    """The output, and the seconds of the fastest call."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.onnx").write_bytes(content)
        (images,) = feed.values()
        np.savez(Path(directory, "input.npz"), images=images, output_name=output_name)
        command = [
            sys.executable,
            "-P",
            runtime_script.__file__,
            runtime,
            directory,
            str(thread_count),
        ]
        try:
            subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS)
        except subprocess.SubprocessError as error:
            lines = (getattr(error, "stderr", None) or b"").decode(errors="replace").split("\n")
            cause = next((line[:200] for line in reversed(lines) if line.strip("> ")), "–")
            raise DaflError(
                t"The installed {RUNTIME_NAMES[runtime]} cannot run this file ({cause})."
            ) from error
        with np.load(Path(directory, "output.npz")) as arrays:
            return arrays["output"], float(arrays["seconds"])
