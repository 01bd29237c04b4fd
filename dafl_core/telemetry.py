"""Turns off the telemetry of the libraries that see a user's model."""

import os
import sys

# ONNX Runtime's events hold a model's file name and a hash of its weights.
TELEMETRY_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def disable_telemetry() -> None:
    """Each library reads its variable on import, and child processes inherit them."""
    os.environ.update(TELEMETRY_VARIABLES)
    # An API caller may have imported a library before this package.
    if onnxruntime := sys.modules.get("onnxruntime"):
        onnxruntime.disable_telemetry_events()
    if hub_constants := sys.modules.get("huggingface_hub.constants"):
        vars(hub_constants)["HF_HUB_DISABLE_TELEMETRY"] = True


disable_telemetry()
