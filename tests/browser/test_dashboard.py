"""Present mode in Chromium, with real workers. Each spoken claim is asserted from the screen."""

import re
import shutil

import onnxruntime
import pytest
from playwright.sync_api import expect

from tests.helpers.browser import CHROMIUM_PATH, open_browser_page, serve_dashboard

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="needs chromium on PATH, or CHROMIUM")
expect.set_options(timeout=90_000)
_TRAINING_TIMEOUT_MS = 600_000


@pytest.fixture
def page(store):
    external_urls = []
    with serve_dashboard(store.root_directory) as base_url, open_browser_page() as page:
        page.on(
            "request",
            lambda request: (
                re.match(r"https?://(?!127\.0\.0\.1)", request.url)
                and external_urls.append(request.url)
            ),
        )
        page.goto(base_url)
        yield page
        expect(page.get_by_test_id("stException")).to_have_count(0)
    for run in store.list_runs():
        run.request_stop()
    assert external_urls == []


def get_button(page, name):
    return page.get_by_test_id("stMain").get_by_role("button", name=name)


def go_to_step(page, number, link_name="Next"):
    page.get_by_role("link", name=link_name).click()
    expect(page.locator(".dafl-script .dafl-tag")).to_have_text(f"{number} / 9")
    expect(page).to_have_url(re.compile(f"present={number}"))


def read_numbers(locator, pattern):
    expect(locator).to_contain_text(re.compile(pattern))
    return [float(value) for value in re.search(pattern, locator.text_content()).groups()]


def read_bars(chart):
    """The percentage of each bar, from its tooltip."""
    return [float(text.split()[-1][:-1]) for text in chart.locator("rect").all_text_contents()]


def wait_until_finished(page):
    state = page.locator(".dafl-state")
    expect(state).to_contain_text("Finished · 700 steps", timeout=_TRAINING_TIMEOUT_MS)


def download_file(page, name):
    with page.expect_download() as download_info:
        get_button(page, name).click()
    return download_info.value.path()


def check_result_step(page):
    (size,) = read_numbers(page.locator("h1"), r"(\d+)% of its teacher's size.*no real images")
    teacher, student, noise = read_numbers(page.locator(".dafl-meters"), r"\D+([\d.]+)%" * 3)
    assert 20 < size < 30 and teacher - student < 1 and noise < student - 10


def check_paper_step(page, store):
    get_button(page, "Start dafl").dblclick(delay=60)
    wait_until_finished(page)
    (run,) = store.list_runs()
    assert run.read_weight_changes() == []
    expect(page.locator("h1")).to_contain_text(re.compile(r"kept 9\d.*no real images"))
    expect(page.locator(".dafl-state")).to_contain_text("starts from random weights")
    assert min(read_bars(page.locator(".dafl-classes svg").first)) > 3


def check_collapse_step(page):
    expect(page.locator(".dafl-preview")).to_contain_text("Preview: collapse")
    get_button(page, "Start dafl").click()
    expect(page.locator(".dafl-head")).to_contain_text("β = 0")
    expect(get_button(page, "Pause")).to_be_visible()
    expect(page.locator("h1")).to_contain_text("Check this", timeout=_TRAINING_TIMEOUT_MS)
    classes_before, classes_after, accuracy_before, accuracy_after = read_numbers(
        page.get_by_text("Against the previous run"),
        r"β 5 → 0 took the classes in use from (\S+) to (\S+); "
        r"accuracy went from (\S+)% to (\S+)%\.",
    )
    assert classes_after < 5 < 9 < classes_before and accuracy_after < accuracy_before - 4


def check_compare_step(page):
    expect(page.locator(".dafl-table td:first-child")).to_have_text([re.compile("beta|β")])
    charts = page.locator(".dafl-comparison .dafl-panel", has_text="β=0").locator("svg")
    shares, accuracies = read_bars(charts.first), read_bars(charts.last)
    assert min(accuracies) < 80 and shares[accuracies.index(min(accuracies))] < 2


def check_steering_step(page):
    state, classes = page.locator(".dafl-state"), page.locator(".dafl-classes")
    all_classes = re.compile(r"(9\.\d|10\.0) of 10 classes")
    beta_slider = page.get_by_role("slider", name="β:")
    get_button(page, "Start dafl, 8,000 steps").click()
    expect(state).to_contain_text("s left")
    expect(classes).to_contain_text(all_classes)
    beta_slider.press("Home")
    expect(classes).to_contain_text(re.compile(r"[1-4]\.\d of 10 classes"))

    get_button(page, "Pause").dblclick()
    (step,) = read_numbers(state, r"Paused · (?:\d,)?(\d+) steps")
    page.reload()
    expect(state).to_contain_text("β=0")
    page.get_by_role("button", name="Step", exact=True).click()
    expect(state).not_to_contain_text(f"{step:.0f} steps")
    expect(state).to_contain_text("Paused")
    get_button(page, "Resume").click()

    expect(state).to_contain_text("s left")
    for _ in range(10):
        beta_slider.press("ArrowRight")
    expect(state).to_contain_text("β=5")
    expect(classes).to_contain_text(all_classes)
    expect(page.locator(".dafl-accuracy")).to_contain_text("β 5 → 0")
    get_button(page, "Stop").click()
    expect(state).to_contain_text("Stopped")


def check_generated_step(page):
    (matched_count,) = read_numbers(page.get_by_text("most like their own"), r"(\d+) of 10 are")
    assert matched_count >= 8
    mean_image = page.locator(".dafl-gallery img").first
    last_source = mean_image.get_attribute("src")
    page.get_by_role("slider", name="Scrub").press("Home")
    expect(mean_image).not_to_have_attribute("src", last_source)


def check_filters_step(page):
    student, untrained = read_numbers(page.locator("h1"), r"at (\S+) out of 1.*scores (\S+)\.")
    assert student > untrained + 0.3


def check_try_it_step(page):
    canvas_box = page.locator("canvas").bounding_box()
    page.mouse.move(canvas_box["x"] + 20, canvas_box["y"] + 20)
    page.mouse.down()
    for x, y in ((100, 20), (50, 140)):
        page.mouse.move(canvas_box["x"] + x, canvas_box["y"] + y, steps=5)
    page.mouse.up()
    expect(page.locator("h1")).to_have_text("Teacher and student agree: 7.")


def check_export_step(page, report_path):
    page.get_by_text("한국어").click()
    expect(page.locator(".dafl-say")).to_contain_text("보고서는 오프라인에서")
    session = onnxruntime.InferenceSession(download_file(page, "학생 (ONNX)").read_bytes())
    assert session.get_inputs()[0].shape[1:] == [1, 32, 32]
    page.goto(shutil.copy(download_file(page, "보고서"), report_path).as_uri())
    expect(page.locator("h1")).to_contain_text("정확도")


def test_five_minute_demo(page, store, tmp_path):
    go_to_step(page, 1, "Present")
    check_result_step(page)
    go_to_step(page, 2)
    check_paper_step(page, store)
    go_to_step(page, 3)
    check_collapse_step(page)
    go_to_step(page, 4)
    check_compare_step(page)
    go_to_step(page, 5)
    check_steering_step(page)
    go_to_step(page, 6)
    check_generated_step(page)
    go_to_step(page, 7)
    check_filters_step(page)
    go_to_step(page, 8)
    check_try_it_step(page)
    go_to_step(page, 9)
    go_to_step(page, 8, "Back")
    go_to_step(page, 9)
    check_export_step(page, tmp_path / "report.html")
