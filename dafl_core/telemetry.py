"""Turns off the telemetry of the libraries that see a user's model."""

import os
import sys

# ONNX Runtime's events hold a model's file name and a hash of its weights.
TELEMETRY_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_HUB_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
_MAX_TIMEOUT_SECONDS = 2**31 // 1000  # epoll takes a 32-bit count of milliseconds


def disable_telemetry() -> None:
    """Each library reads its variable on import, and child processes inherit them."""
    os.environ.update(TELEMETRY_VARIABLES)
    # A longer timeout overflows when the hub client connects. With telemetry on, an earlier
    # request opens that connection, so the client itself never meets the error.
    timeouts = {
        name: _MAX_TIMEOUT_SECONDS
        for name in _HUB_TIMEOUT_VARIABLES
        if (value := os.environ.get(name, "")).isdecimal() and int(value) > _MAX_TIMEOUT_SECONDS
    }
    os.environ.update({name: str(value) for name, value in timeouts.items()})
    # An API caller may have imported a library before this package.
    if onnxruntime := sys.modules.get("onnxruntime"):
        onnxruntime.disable_telemetry_events()
    if hub_constants := sys.modules.get("huggingface_hub.constants"):
        vars(hub_constants).update(timeouts, HF_HUB_DISABLE_TELEMETRY=True)


disable_telemetry()
