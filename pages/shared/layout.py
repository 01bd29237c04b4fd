"""The menu, the language and the selected run. Each page can be opened directly."""

import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import streamlit as st
from markupsafe import Markup

from dafl_core.jobs.launcher import preload_worker
from dafl_core.reporting import html, run_views
from dafl_core.reporting.i18n import LANGUAGES, Translator
from dafl_core.storage.queries import filter_valid_runs, list_recent_runs
from dafl_core.storage.run import DEMO_RUN, PHOTOGRAPH_RUNS, Run
from dafl_core.storage.schema import State
from dafl_core.storage.store import RunStore, get_default_store
from pages.shared import device_setting, presentation, settings
from pages.shared.navigation import PAGE_ICONS, create_page
from pages.shared.rendering import display_user_errors, get_translator, render_html, render_warning

_LAYOUT_CSS = Markup(f"<style>{Path(__file__).with_name('layout.css').read_text('utf-8')}</style>")
_PRELOAD_DELAY_SECONDS = 1.5


@dataclass(frozen=True)
class PageContext:
    store: RunStore
    translate: Translator
    run: Run
    state: State  # of `run`, when this page was rendered

    def get_query_params(self, run: Run | None = None) -> dict[str, str]:
        """For a link to `run` with its own settings; by default, to the current state."""
        query_params = {"run": (run or self.run).id, "lang": self.translate.language}
        query_params |= device_setting.encode_query_params()
        if step_number := presentation.get_step_number():
            query_params["present"] = str(step_number)
        return query_params if run else query_params | settings.encode_query_params(self.run)

    def open_run(self, run: Run) -> None:
        """Selects a run, and shows it on the Distil page."""
        st.switch_page(create_page("distil"), query_params=self.get_query_params(run))

    def render_live_view_link(self, run: Run | None = None, label_key: str = "run.watch") -> None:
        st.page_link(
            create_page("distil"),
            label=self.translate(label_key),
            icon=":material/play_circle:",
            query_params=self.get_query_params(run),
        )

    def render_heading(self, text: str) -> None:
        render_html(
            html.build_headline(text, *run_views.build_run_details(self.run, self.translate)),
            *run_views.build_run_warnings(self.run, self.translate),
        )

    def render_pending_notice(self) -> None:
        """A placeholder for results that do not exist yet; the page reruns on a state change."""
        render_html(html.build_notice(self.translate("run.not_yet")))
        self.render_live_view_link()
        self.poll_state()

    def poll_state(self) -> None:
        if self.state.is_active:
            st.fragment(self.rerun_if_state_changed, run_every=2)()

    def rerun_if_state_changed(self) -> None:
        if not filter_valid_runs([self.run], lambda run: run.status.state == self.state):
            st.rerun()


@contextmanager
def render_page(name: str) -> Iterator[PageContext]:
    translate = get_translator()
    st.set_page_config(
        f"{translate(f'page.{name}')} · DAFL Studio", "🧪", "wide", initial_sidebar_state=230
    )
    st.html(html.build_stylesheet() + _LAYOUT_CSS)
    store = get_default_store()
    recent_runs = list_recent_runs(store)
    step_number = presentation.get_step_number()
    if step_number and "run" not in st.query_params:
        step = presentation.DEMO_STEPS[step_number]
        if step.page_name != name:
            st.switch_page(create_page(step.page_name), query_params=st.query_params.to_dict())
        run = presentation.find_step_run(step, recent_runs)
        settings.load_settings(run, step.preset)
    else:
        run = _get_selected_run(store, recent_runs, translate)
        settings.load_settings(run)
    page = PageContext(store, translate, run, run.status.state)
    _update_query_params(page)
    with st.sidebar:
        _render_sidebar(page, recent_runs)
    if step_number:
        presentation.render_presenter_bar(step_number, translate)
    with display_user_errors():
        yield page
    if not filter_valid_runs(recent_runs[:3], lambda run: run.status.state.is_active):
        _preload_torch()
        _call_deferred(preload_worker)


def _update_query_params(page: PageContext) -> None:
    """Leaves the parameters of the page itself."""
    query_params = page.get_query_params()
    managed_keys = {"present", device_setting.QUERY_PARAMETER, *settings.SETTING_NAMES}
    for key in st.query_params.keys() & managed_keys - query_params.keys():
        del st.query_params[key]
    for key, value in query_params.items():
        if st.query_params.get(key) != value:
            st.query_params[key] = value


def _get_selected_run(store: RunStore, recent_runs: list[Run], translate: Translator) -> Run:
    requested_run_id = st.query_params.get("run")
    if requested_run_id is None:
        return next((run for run in recent_runs if run.status.state.is_active), DEMO_RUN)
    requested_run = store.find_run(requested_run_id)
    if requested_run and filter_valid_runs([requested_run]):
        return requested_run
    render_warning(
        translate("compare.damaged", runs=requested_run_id)
        if requested_run
        else translate("run.not_found", run=requested_run_id[:60])
    )
    return DEMO_RUN


def _render_sidebar(page: PageContext, recent_runs: list[Run]) -> None:
    translate, query_params = page.translate, page.get_query_params()
    st.subheader("DAFL Studio", anchor=False)
    with st.container(gap="xxsmall"):
        for name, icon in PAGE_ICONS.items():
            st.page_link(
                create_page(name),
                label=translate(f"page.{name}"),
                icon=f":material/{icon}:",
                query_params=query_params,
            )
        with st.container(key="present_link"):
            presentation.render_step_link(1, translate("present.start"), "co_present", translate)

    def update_query_param(parameter: str) -> None:
        st.query_params[parameter] = st.session_state[f"selected_{parameter}"]

    def select_run() -> None:
        update_query_param("run")
        for key in st.query_params.keys() & settings.SETTING_NAMES:
            del st.query_params[key]

    labels = {
        run.id: run_views.format_run_label(run, translate)
        for run in [*recent_runs, DEMO_RUN, *PHOTOGRAPH_RUNS.values(), page.run]
    }
    st.session_state["selected_run"], st.session_state["selected_lang"] = (
        page.run.id,
        translate.language,
    )
    with st.container(key="run_picker", gap=None):
        st.selectbox(
            translate("run.run"),
            labels,
            format_func=labels.__getitem__,
            key="selected_run",
            on_change=select_run,
        )
        # A selectbox shows its value in a one-line input, so this wrapping copy covers it.
        st.html(str(html.build_container("selected-run", labels[page.run.id])))
    st.segmented_control(
        translate("run.language"),
        LANGUAGES,
        format_func=LANGUAGES.__getitem__,
        required=True,
        key="selected_lang",
        on_change=update_query_param,
        args=("lang",),
    )
    device_setting.render_device_selector(translate)


@st.cache_resource(show_spinner=False)
def _preload_torch() -> None:
    """Imports torch once, in the background: it takes seconds, and the Losses page needs it."""
    _call_deferred(lambda: importlib.import_module("dafl_core.analysis.loss_examples"))


def _call_deferred(function: Callable[[], object]) -> None:
    """Calls `function` in a thread, after the browser has rendered the page."""
    timer = threading.Timer(_PRELOAD_DELAY_SECONDS, function)
    timer.daemon = True
    timer.start()
