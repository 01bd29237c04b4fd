"""Present mode: the steps of the five-minute demo. The URL parameter `present` is the step.

A link with `present` and no `run` enters the step, which selects its page, run and settings.
"""

from dataclasses import dataclass

import streamlit as st

from dafl_core.config.presets import PRESETS, STEERING_PRESET
from dafl_core.config.run_config import RunConfig
from dafl_core.reporting import html
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.queries import filter_valid_runs
from dafl_core.storage.run import DEMO_RUN, Run
from dafl_core.storage.schema import State
from pages.shared.navigation import create_page
from pages.shared.rendering import render_html


@dataclass(frozen=True)
class DemoStep:
    name: str  # of the messages `present.<name>_do` and `present.<name>_say`
    page_name: str
    preset: RunConfig | None = None  # the settings that Start runs
    # The newest run of the first of these that has one is selected, or else the recorded run.
    run_configs: tuple[RunConfig, ...] = ()


_PAPER, _COLLAPSE = PRESETS["paper"], PRESETS["collapse"]
DEMO_STEPS = dict(
    enumerate(
        (
            DemoStep("result", "overview"),
            DemoStep("paper", "distil", _PAPER, (_PAPER,)),
            DemoStep("collapse", "distil", _COLLAPSE, (_COLLAPSE, _PAPER)),
            DemoStep("compare", "compare", run_configs=(_COLLAPSE, _PAPER)),
            DemoStep("steer", "distil", STEERING_PRESET, (STEERING_PRESET, _PAPER)),
            DemoStep("generated", "generated"),
            DemoStep("filters", "filters"),
            DemoStep("try_it", "try_it"),
            DemoStep("export", "overview"),
        ),
        start=1,
    )
)


def get_step_number() -> int | None:
    """None outside Present mode."""
    return {str(number): number for number in DEMO_STEPS}.get(st.query_params.get("present", ""))


def find_step_run(step: DemoStep, recent_runs: list[Run]) -> Run:
    def is_suitable(run: Run) -> bool:
        is_own_run, state = run.config == step.preset, run.status.state
        if state.is_active and step.preset and not is_own_run:
            return False  # the sliders would show its weights instead of the preset's
        # A stopped or steered run does not demonstrate its preset, unless that is the lesson.
        return run.config == STEERING_PRESET or (
            (state.is_active or state == State.FINISHED) and not run.read_weight_changes()
        )

    for config in step.run_configs:
        candidates = [run for run in recent_runs if run.config == config and not run.parent_id]
        if runs := filter_valid_runs(candidates, is_suitable):
            return runs[0]
    return DEMO_RUN


def render_step_link(number: int, label: str, icon: str, translate: Translator) -> None:
    """Disabled if there is no step `number`."""
    step = DEMO_STEPS.get(number)
    st.page_link(
        create_page(step.page_name if step else "overview"),
        label=label,
        icon=f":material/{icon}:",
        query_params={"present": str(number), "lang": translate.language},
        disabled=step is None,
    )


def render_presenter_bar(number: int, translate: Translator) -> None:
    name = DEMO_STEPS[number].name
    with st.container(key="presenter", horizontal=True, gap="xsmall", vertical_alignment="center"):
        position = html.build_tag(f"{number} / {len(DEMO_STEPS)}")
        render_html(
            html.build_container(
                "script",
                html.build_container("say", translate(f"present.{name}_say")),
                html.build_container("note", position, translate(f"present.{name}_do")),
            )
        )
        with st.container(
            horizontal=True, gap="xxsmall", width="content", vertical_alignment="center"
        ):
            render_step_link(number - 1, translate("present.back"), "arrow_back", translate)
            render_step_link(number + 1, translate("present.next"), "arrow_forward", translate)
            st.button(
                translate("present.exit"),
                key="exit_presentation",
                type="tertiary",
                on_click=_exit_presentation,
            )


def _exit_presentation() -> None:
    st.query_params.pop("present", None)
