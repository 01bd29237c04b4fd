import json
import os
import subprocess
import sys
import tomllib
import zipfile

import pytest
from playwright.sync_api import expect

from tests.helpers.browser import CHROMIUM_PATH, open_browser_page, serve_dashboard
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.processes import run_cli


def test_dashboard_is_private_by_default():
    config = tomllib.loads((REPOSITORY_ROOT / ".streamlit/config.toml").read_text("utf-8"))
    assert config["server"]["address"] == "127.0.0.1"
    assert config["server"]["allowedHosts"] == ["127.0.0.1", "localhost"]
    assert config["browser"]["gatherUsageStats"] is False


@pytest.mark.skipif(not CHROMIUM_PATH, reason="needs chromium on PATH, or CHROMIUM")
def test_wheel_works_outside_the_checkout(tmp_path, store_directory):
    subprocess.run(
        [
            sys.executable,
            "-m",
            "build",
            "--wheel",
            "--no-isolation",
            "--outdir",
            tmp_path,
            REPOSITORY_ROOT,
        ],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/dafl_core/_dashboard/.streamlit/config.toml").exists()
    notice = (tmp_path / "site/dafl_core/assets/NOTICE.md").read_text("utf-8")
    assert "Attribution-ShareAlike" in notice and "Zalando SE" in notice
    installed = {"PYTHONPATH": str(tmp_path / "site")}
    process = run_cli(
        "export", "recorded-fast", "--samples", "a.npz", cwd=tmp_path, env=os.environ | installed
    )
    assert process.returncode == 0
    process = run_cli(
        "distill",
        "--teacher",
        "fashion",
        "--dry-run",
        "--json",
        cwd=tmp_path,
        env=os.environ | installed,
    )
    assert json.loads(process.stdout)["teacher_accuracy"] > 0.9
    with (
        serve_dashboard(store_directory, environment=installed) as address,
        open_browser_page() as page,
    ):
        page.goto(f"{address}/filters")
        expect(page.locator("h1")).to_contain_text("filters match", timeout=60_000)
