import os
import subprocess
import sys

import pytest

from dafl_core.telemetry import TELEMETRY_VARIABLES

CHECK = """
import huggingface_hub.constants
assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
import selectors, socket
selector = selectors.DefaultSelector()
selector.register((sockets := socket.socketpair())[0], selectors.EVENT_WRITE)
assert selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
"""


def run_python(code, home):
    environment = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    environment |= {"HOME": str(home), "DO_NOT_TRACK": "", "HF_HUB_ETAG_TIMEOUT": str(2**32)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_variables_are_set_before_onnx_runtime_is_imported(tmp_path):
    code = f"""
import os, sys
def check_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        assert {TELEMETRY_VARIABLES!r}.items() <= os.environ.items()
sys.addaudithook(check_import)
import dafl_core.onnx_graphs.quantization
assert "onnxruntime" in sys.modules
"""
    run_python(code, tmp_path)


@pytest.mark.parametrize("imports", ["dafl_core", "huggingface_hub.constants, dafl_core"])
def test_hub_telemetry_is_off_in_either_import_order(imports, tmp_path):
    run_python(f"import {imports}{CHECK}", tmp_path)
