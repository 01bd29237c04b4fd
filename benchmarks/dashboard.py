"""Times the dashboard in Chromium: python -m benchmarks.dashboard"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from copy import replace
from functools import partial
from pathlib import Path

from playwright.sync_api import Page

from dafl_core.config.run_config import RunConfig
from dafl_core.jobs.launcher import launch_run
from dafl_core.storage.arrays import Snapshot, read_arrays, write_arrays
from dafl_core.storage.run import DEMO_RUN, Run
from dafl_core.storage.store import RunStore
from tests.helpers.browser import navigate_to_page, open_browser_page, serve_dashboard

# For each page title, text that appears once the page has rendered.
PAGE_MARKERS = {
    "Losses": "Summed over classes",
    "Distil": "Loss terms, unweighted",
    "Generated data": "A uniform draw",
    "Filters": "The image, then what each",
    "Try it": "They disagree on",
    "Compare": "All runs (CSV)",
    "Overview": "An ordinary GAN",
}
_LIVE_PAGES = ("Losses", "Distil", "Generated data", "Compare", "Overview")
_DWELL_TIME_MS = 8000  # the time that a user spends on a new page
_LAYOUT_OBSERVER_SCRIPT = """() => {
  window.layoutShift = 0; window.blankFrames = 0;
  new PerformanceObserver((list) => list.getEntries().forEach((e) => window.layoutShift += e.value))
    .observe({ type: "layout-shift" });
  new MutationObserver(() => window.blankFrames += !document.querySelector(".dafl-losses svg"))
    .observe(document.body, { childList: true, subtree: true });
}"""
# True once at most 6 of 10 classes are in use or, for `isCollapsed` false, at least 8.
_HISTOGRAM_SCRIPT = """isCollapsed => {
  const used = Number(document.body.textContent.match(/([\\d.]+) of 10 classes in use/)?.[1]);
  return isCollapsed ? used <= 6 : used >= 8;
}"""


def print_row(label: str, value: str) -> None:
    print(f"| {label} | {value} |", flush=True)


def measure_until_text(page: Page, action: Callable[[], object], text: str) -> float:
    start_time = time.perf_counter()
    action()
    page.wait_for_function("text => document.body.textContent.includes(text)", arg=text)
    return time.perf_counter() - start_time


def format_durations(seconds: list[float]) -> str:
    return f"median {1000 * statistics.median(seconds):.0f} ms, worst {1000 * max(seconds):.0f} ms"


def measure_page_changes(page: Page, titles: tuple[str, ...], round_count: int) -> list[float]:
    durations = []
    for title in titles * round_count:
        link = page.get_by_test_id("stSidebar").get_by_role("link", name=title).element_handle()
        durations.append(
            measure_until_text(page, partial(link.dispatch_event, "click"), PAGE_MARKERS[title])
        )
        page.wait_for_timeout(300)
    return durations


def measure_slider(page: Page) -> list[float]:
    measure_until_text(page, partial(navigate_to_page, page, "Distil"), PAGE_MARKERS["Distil"])
    page.get_by_role("slider", name="β:").focus()
    durations = []
    for key, beta in (("Home", 0), ("End", 20)) * 4:
        durations.append(
            measure_until_text(page, partial(page.keyboard.press, key), f"β={beta}, one-hot")
        )
        page.wait_for_timeout(300)
    return durations


def measure_tab_changes(page: Page) -> list[float]:
    measure_until_text(page, partial(navigate_to_page, page, "Compare"), PAGE_MARKERS["Compare"])
    tabs = {
        "α × β sweep": "dafl sweep",
        "Experiments": "dafl experiment",
        "Runs": PAGE_MARKERS["Compare"],
    }
    return [
        measure_until_text(page, page.get_by_role("tab", name=name).click, text)
        for name, text in list(tabs.items()) * 3
    ]


def wait_until_inactive(run: Run) -> int:
    """Returns the final step count."""
    while run.status.state.is_active:
        time.sleep(1)
    return run.status.progress.step


def measure_live_view(page: Page, base_url: str, store: RunStore) -> None:
    """Watched and unwatched runs alternate, so that a drift in the machine's speed cancels."""
    unwatched_steps, watched_steps, first_update_seconds, layout_counters = [], [], [], []
    for _ in range(2):
        page.goto("about:blank")
        unwatched_steps.append(wait_until_inactive(launch_run(store, RunConfig())))
        url = f"{base_url}/distil?recipe=fast&unit=seconds&seconds=10"
        measure_until_text(page, partial(page.goto, url), PAGE_MARKERS["Distil"])
        page.wait_for_timeout(_DWELL_TIME_MS)
        first_update_seconds.append(
            measure_until_text(page, page.get_by_role("button", name="Start fast").click, " s left")
        )
        page.wait_for_timeout(1500)
        page.evaluate(_LAYOUT_OBSERVER_SCRIPT)
        page.wait_for_timeout(6000)
        layout_counters.append(page.evaluate("[window.layoutShift, window.blankFrames]"))
        watched_steps.append(wait_until_inactive(store.list_runs()[0]))
    print_row("first live update after Start", format_durations(first_update_seconds))
    lost_fraction = 1 - sum(watched_steps) / sum(unwatched_steps)
    print_row(
        "steps lost to watching", f"{lost_fraction:.0%} ({watched_steps} against {unwatched_steps})"
    )
    layout_shifts, blank_frame_counts = zip(*layout_counters, strict=True)
    print_row(
        "live layout shift, and frames without charts",
        f"{max(layout_shifts):.4f}, {sum(blank_frame_counts)}",
    )


def measure_steering(page: Page, base_url: str, store: RunStore) -> None:
    """From a key press on β's slider to the generator, and to the histogram on the screen."""
    run = launch_run(store, RunConfig(recipe="dafl", seconds=120))
    measure_until_text(page, partial(page.goto, f"{base_url}/distil?run={run.id}"), " s left")
    page.wait_for_timeout(3000)
    page.get_by_role("slider", name="β:").focus()
    applied_seconds, visible_seconds = [], []
    for index, key in enumerate(("Home", "End") * 3):
        start_time = time.perf_counter()
        page.keyboard.press(key)
        while len(run.read_weight_changes()) <= index:
            time.sleep(0.02)
        applied_seconds.append(time.perf_counter() - start_time)
        page.wait_for_function(_HISTOGRAM_SCRIPT, arg=key == "Home", polling=50)
        visible_seconds.append(time.perf_counter() - start_time)
        page.wait_for_timeout(2000)
    print_row("β reaches the generator", format_durations(applied_seconds))
    print_row("the histogram collapses", format_durations(visible_seconds[::2]))
    print_row("the histogram recovers", format_durations(visible_seconds[1::2]))
    run.request_stop()
    wait_until_inactive(run)


def create_long_run(directory: Path, seconds: int) -> Run:
    """A copy of the recorded run with as many events and snapshots as a long run has."""
    run = Run(Path(shutil.copytree(DEMO_RUN.directory, directory)))
    last_event, snapshot = run.read_events()[-1], read_arrays(run, Snapshot, 1)
    event_seconds = 10.0
    while (event_seconds := event_seconds * 1.07) < seconds:
        write_arrays(run, snapshot, len(run.read_events()))
        run.append_event(replace(last_event, seconds=event_seconds, step=int(50 * event_seconds)))
    return run


def main() -> None:
    print("| measure | result |\n|---|---|")
    with (
        tempfile.TemporaryDirectory() as store_directory,
        serve_dashboard(Path(store_directory)) as base_url,
        open_browser_page() as page,
    ):
        store = RunStore(Path(store_directory).resolve())
        cold_seconds = measure_until_text(
            page, partial(page.goto, base_url, wait_until="commit"), PAGE_MARKERS["Overview"]
        )
        print_row("first page of a cold server", f"{cold_seconds:.2f} s")
        page.wait_for_timeout(_DWELL_TIME_MS)
        print_row(
            "page change", format_durations(measure_page_changes(page, tuple(PAGE_MARKERS), 3))
        )
        print_row("slider", format_durations(measure_slider(page)))
        print_row("tab change on Compare", format_durations(measure_tab_changes(page)))
        measure_live_view(page, base_url, store)
        measure_steering(page, base_url, store)

        run = launch_run(store, RunConfig(seconds=120))
        measure_until_text(page, partial(page.goto, f"{base_url}/distil?run={run.id}"), " s left")
        print_row("slider during a run", format_durations(measure_slider(page)))
        print_row(
            "page change during a run", format_durations(measure_page_changes(page, _LIVE_PAGES, 2))
        )
        run.request_stop()
        wait_until_inactive(run)

        for seconds in (10, 1800):
            run = create_long_run(store.runs_directory / f"long-{seconds}", seconds)
            measure_until_text(
                page, partial(page.goto, f"{base_url}/?run={run.id}"), PAGE_MARKERS["Overview"]
            )
            print_row(
                f"pages of a {seconds:,} s run",
                format_durations(measure_page_changes(page, ("Distil", "Generated data"), 3)),
            )


if __name__ == "__main__":
    main()
