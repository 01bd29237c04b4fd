"""Compare's actions in Chromium, clicked quickly and twice."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from dafl_core.storage.store import RunStore
from tests.helpers.browser import CHROMIUM_PATH, open_browser_page, serve_dashboard
from tests.helpers.stored_runs import copy_recorded_run

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="needs chromium on PATH, or CHROMIUM")
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    with serve_dashboard(directory) as base_url, open_browser_page() as page:
        yield page, base_url, RunStore(directory)


@pytest.fixture
def store(dashboard):
    page, _, store = dashboard
    yield store
    expect(page.get_by_test_id("stException")).to_have_count(0)
    shutil.rmtree(store.runs_directory)


def click_twice(page, button, interval_ms):
    """Both clicks are at one position, whatever has moved there in between."""
    button.hover()
    for _ in range(2):
        page.mouse.down()
        page.mouse.up()
        page.wait_for_timeout(interval_ms)


def get_button(scope, name):
    return scope.get_by_role("button", name=name)


@pytest.mark.parametrize("interval_ms", [0, 600])
def test_renamed_run_is_deleted_once_and_restored(dashboard, store, interval_ms):
    page, base_url, _ = dashboard
    runs = [copy_recorded_run(store, index) for index in range(3)]
    page.goto(f"{base_url}/compare?run={runs[2].id}&view=manage")
    controls = page.locator(f".st-key-manage-{runs[1].id}")
    controls.get_by_role("textbox").fill("*Tuesday*")
    get_button(controls, "Rename").click()
    expect(controls).to_contain_text("*Tuesday* ·")
    assert [run.name for run in runs] == ["", "*Tuesday*", ""]
    with page.expect_download() as download_info:
        get_button(controls, "Whole run").click()
    assert download_info.value.suggested_filename == f"{runs[1].id}.zip"

    click_twice(page, get_button(controls, "Delete"), interval_ms)
    expect(controls.get_by_role("alert")).to_contain_text("Delete the run “*Tuesday*")
    assert len(store.list_runs()) == 3
    click_twice(page, get_button(page, "Move to the trash"), interval_ms)
    expect(page.get_by_text("Deleted the run “*Tuesday*")).to_be_visible()
    expect(get_button(page, "Move to the trash")).to_have_count(0)
    assert store.list_runs() == [runs[2], runs[0]]

    click_twice(page, get_button(page, "Undo"), interval_ms)
    expect(controls).to_contain_text("*Tuesday* ·")
    assert store.list_runs() == runs[::-1]


def test_sweep_runs_opens_its_run_and_is_removed_once(dashboard, store):
    page, base_url, _ = dashboard
    page.goto(f"{base_url}/compare")
    page.get_by_role("tab", name="α × β sweep").click()
    values = {"α": "0.1", "β": "0, 5", "Seed": "7", "Budget in seconds": "0.5"}
    for label, value in values.items():
        page.get_by_label(label, exact=True).fill(value)
    click_twice(page, get_button(page, "Start"), 0)
    expect(page.locator(".annotation-text")).to_have_count(4)
    expect(get_button(page, "Remove")).to_be_enabled()
    with page.expect_download() as download_info:
        get_button(page, "CSV").click()
    assert download_info.value.path().read_text("utf-8-sig").count('"finished"') == 2
    get_button(page, "Start").click()
    expect(page.get_by_text("has already finished")).to_be_visible()

    heat_map = page.locator(".nsewdrag")
    heat_map.click(position={"x": 0.9 * heat_map.bounding_box()["width"], "y": 20}, delay=200)
    (expected_run,) = (run for run in store.list_runs() if run.config.beta == 5)
    page.wait_for_url(re.compile(f"distil.*{expected_run.id}"))
    page.get_by_role("slider").first.wait_for()
    page.go_back()

    (sweep,) = store.list_sweeps("grid")
    click_twice(page, get_button(page, "Remove"), 0)
    expect(page.get_by_text("Remove the sweep")).to_contain_text(sweep.id[-6:])
    click_twice(page, get_button(page, "Move to the trash"), 600)
    expect(page.get_by_text("Removed the sweep")).to_be_visible()
    assert (store.list_sweeps("grid"), len(store.list_runs())) == ([], 2)
    get_button(page, "Undo").click()
    expect(get_button(page, "Remove")).to_be_visible()
    assert store.list_sweeps("grid") == [sweep]
