"""A real dashboard server and a real Chromium, for the browser benchmark and the browser tests."""

import http.client
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from tests.helpers.processes import CLI_COMMAND, find_free_port

CHROMIUM_PATH = (
    os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
)


@contextmanager
def serve_dashboard(
    store_directory: Path, *flags: str, environment: dict[str, str] | None = None
) -> Iterator[str]:
    """Runs `dafl dashboard` on a free loopback port, and yields its address."""
    port = find_free_port()
    store_directory.mkdir(parents=True, exist_ok=True)
    server = subprocess.Popen(
        [*CLI_COMMAND, "dashboard", "--headless", f"--port={port}", *flags],
        cwd=store_directory,
        env=os.environ | {"DAFL_HOME": str(store_directory)} | (environment or {}),
        stdout=subprocess.DEVNULL,
    )
    try:
        for _ in range(600):
            with suppress(ConnectionError):
                connection = http.client.HTTPConnection("127.0.0.1", port)
                connection.request("GET", "/_stcore/health")
                if connection.getresponse().status == 200:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


@contextmanager
def open_browser_page() -> Iterator[Page]:
    """A page at a projector's resolution."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-gpu"])
        page = browser.new_context(viewport={"width": 1280, "height": 720}).new_page()
        page.set_default_timeout(60_000)
        yield page
        browser.close()


def navigate_to_page(page: Page, title: str) -> None:
    page.get_by_test_id("stSidebar").get_by_role("link", name=title).click()
