"""Deploy in Chromium, on the recorded run."""

import pytest
from playwright.sync_api import expect

from dafl_core.jobs.export_formats import ExportOptions, create_onnx_file
from dafl_core.storage.run import DEMO_RUN
from tests.helpers.browser import CHROMIUM_PATH, open_browser_page, serve_dashboard

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="needs chromium on PATH, or CHROMIUM")
expect.set_options(timeout=90_000)


def test_clicked_point_is_downloaded_and_raced(store):
    with serve_dashboard(store.root_directory) as base_url, open_browser_page() as page:
        page.goto(f"{base_url}/deploy?lang=en")
        heading = page.get_by_role("heading", level=1)
        expect(heading).to_contain_text("Student, float32")
        # The traces are the teacher, the baselines and the students.
        page.locator(".scatterlayer .trace").nth(1).locator(".point").click(force=True, delay=150)
        expect(heading).to_contain_text("Baseline without training, int8")
        page.get_by_role("combobox", name="Runtime").click()
        page.get_by_role("option", name="TensorRT").click()
        expect(page.get_by_text("checks the file for TensorRT")).to_be_visible()
        with page.expect_download() as download_info:
            page.get_by_role("button", name="Download this file").click()
        assert download_info.value.suggested_filename == "teacher-int8-32.tensorrt.onnx"
        options = ExportOptions(model="teacher", precision="int8", runtime="tensorrt")
        expected = create_onnx_file(DEMO_RUN, options).content
        assert download_info.value.path().read_bytes() == expected
        page.get_by_role("button", name="Start the race").dblclick()
        expect(page.locator(".dafl-meters i[style*='width:100']").first).to_be_visible()
        expect(page.get_by_test_id("stException")).to_have_count(0)
