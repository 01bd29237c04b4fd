"""Runs one ONNX file in OpenVINO or OpenCV, in a process of its own, as either may crash.

Usage: runtime_script.py RUNTIME DIRECTORY THREAD_COUNT. It reads `model.onnx` and `input.npz`
there, and writes `output.npz`.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_MIN_CALL_COUNT, _MIN_SECONDS = 5, 0.3


def load_in_opencv(path: Path, output_name: str, thread_count: int) -> Callable[[np.ndarray], Any]:
    import cv2  # noqa: PLC0415 - optional

    cv2.setNumThreads(thread_count)
    network = cv2.dnn.readNetFromONNX(str(path))

    def run_network(images: np.ndarray) -> Any:
        network.setInput(images)
        return network.forward(output_name)

    return run_network


def load_in_openvino(
    path: Path, output_name: str, thread_count: int
) -> Callable[[np.ndarray], Any]:
    # OpenVINO sends a usage event on import, unless its telemetry client cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino  # noqa: PLC0415 - optional

    options = {"INFERENCE_NUM_THREADS": thread_count, "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(path, "CPU", options)
    return lambda images: model(images)[output_name]


def main(runtime: str, directory: Path, thread_count: int) -> None:
    load_model = {"opencv": load_in_opencv, "openvino": load_in_openvino}[runtime]
    with np.load(directory / "input.npz") as arrays:
        images, output_name = arrays["images"], str(arrays["output_name"])
    run_model = load_model(directory / "model.onnx", output_name, thread_count)
    durations: list[float] = []
    while len(durations) < _MIN_CALL_COUNT or sum(durations) < _MIN_SECONDS:
        start_time = time.perf_counter()
        output = run_model(images)
        durations.append(time.perf_counter() - start_time)
    np.savez(directory / "output.npz", output=output, seconds=min(durations))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
