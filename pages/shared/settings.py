"""The settings of the next run. The session holds them, and the URL mirrors them.

They start as the selected run's. The URL carries only those that differ from it, so a link to a
run shows that run's settings, and a reload keeps any change.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import streamlit as st

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.presets import DEFAULT_PRESET
from dafl_core.config.recipes import RECIPES
from dafl_core.config.run_config import DEFAULT_SECONDS, OPTIONS, RunConfig
from dafl_core.errors import DaflError
from dafl_core.storage.queries import get_task_fields
from dafl_core.storage.run import Run
from pages.shared.rendering import get_translator

type Settings = dict[str, Any]

BUDGET_UNITS = ("steps", "seconds")
_STUDENT_CHOICES = ("half", "0.25", "0.75", "resnet20")
# A preset leaves the other settings as they are.
_PRESET_FIELDS = ("recipe", "alpha", "beta", "onehot", "init", "temperature", "steps", "seconds")
_FIELDS = (*_PRESET_FIELDS, "teacher", "student", "seed", "name", "data")
SETTING_NAMES = (*_FIELDS, "unit")
# What stands for None in a widget and in the URL.
_UNSET_VALUES = {"init": "default", "temperature": 0.0, "data": ""}
_SETTINGS_KEY, _SOURCE_KEY, _VERSIONS_KEY = "distil_settings", "distil_source", "distil_versions"
# The largest integer that a number input holds exactly.
_MAX_STEPS = 2**53 - 1


def get_settings() -> Settings:
    settings: Settings = st.session_state[_SETTINGS_KEY]
    return settings


def load_settings(run: Run, preset: RunConfig | None = None) -> None:
    """Reads them again if there is a `preset`, or if `run` was not the selected run before."""
    if preset:
        st.session_state[_SETTINGS_KEY] = _convert_to_settings(preset)
    elif st.session_state.get(_SOURCE_KEY) != run.id:
        st.session_state[_SETTINGS_KEY] = _get_run_settings(run) | _parse_query_params(run)
    st.session_state[_SOURCE_KEY] = run.id


def apply_preset(preset: RunConfig) -> None:
    values = _convert_to_settings(preset)
    get_settings().update({name: values[name] for name in (*_PRESET_FIELDS, "unit")})


def encode_query_params(run: Run) -> dict[str, str]:
    """The settings that differ from those of `run`."""
    run_settings = _get_run_settings(run)
    return {
        name: _encode_value(value)
        for name, value in get_settings().items()
        if value != run_settings[name]
    }


def list_choices(name: str, run: Run) -> list[str]:
    """For `teacher` or `student`. Only the selected run, never a link, can add a path to them."""
    choices = BUNDLED_TEACHERS if name == "teacher" else _STUDENT_CHOICES
    return list(dict.fromkeys([*choices, _get_run_settings(run)[name]]))


def bind_setting(name: str, on_change: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """The `key` and `on_change` of a widget whose default is the setting's current value.

    A setting that changes by other means gets a new widget. A value assigned to an existing one
    is lost if the rerun is interrupted; the browser then reports its own, as if the user had.
    """
    versions, value = st.session_state.setdefault(_VERSIONS_KEY, {}), get_settings()[name]
    version, displayed_value = versions.get(name, (0, value))
    version += displayed_value != value
    versions[name] = version, value
    # A widget sends the label of its option, and labels are translated.
    key = f"distil_{name}_{get_translator().language}_{version}"

    def store_value() -> None:
        get_settings()[name] = st.session_state[key]
        versions[name] = version, st.session_state[key]
        on_change()

    return {"key": key, "on_change": store_value}


def create_config(run: Run) -> RunConfig:
    """With the teacher of `run` come its architecture, preprocessing and labeled images."""
    settings = get_settings()
    values = {name: settings[name] for name in _FIELDS}
    values |= {unit: None for unit in BUDGET_UNITS if unit != settings["unit"]}
    if values["temperature"]:
        values["temperature"] = max(values["temperature"], OPTIONS["temperature"].minimum or 0)
    values |= {name: None for name, value in _UNSET_VALUES.items() if values[name] == value}
    requires_images = RECIPES[settings["recipe"]].source.requires_images
    values["data"] = settings["data"].strip() if requires_images else None
    is_same_task = settings["teacher"] == run.config.teacher and not run.is_recorded
    return RunConfig.from_mapping((get_task_fields(run.config) if is_same_task else {}) | values)


def _encode_value(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _get_run_settings(run: Run) -> Settings:
    is_digit_demo = run.is_recorded and run.config.teacher == DEFAULT_PRESET.teacher
    if run.config.keeps_teacher:  # its student and its budget are not those of a distillation
        return _convert_to_settings(RunConfig(teacher=run.config.teacher))
    return _convert_to_settings(DEFAULT_PRESET if is_digit_demo else run.config)


def _convert_to_settings(config: RunConfig) -> Settings:
    return {name: getattr(config, name) for name in _FIELDS} | {
        "unit": "steps" if config.steps else "seconds",
        "steps": config.steps or DEFAULT_PRESET.steps,
        "seconds": float(config.seconds or DEFAULT_SECONDS),
        **{name: getattr(config, name) or value for name, value in _UNSET_VALUES.items()},
    }


def _parse_query_params(run: Run) -> Settings:
    """Omits invalid values."""
    choices = {name: list_choices(name, run) for name in ("teacher", "student")}
    choices["unit"] = list(BUDGET_UNITS)
    values: Settings = {}
    for name in st.query_params.keys() & SETTING_NAMES:
        text = st.query_params[name]
        if name in choices:
            values |= {name: text} if text in choices[name] else {}
        elif name in _UNSET_VALUES and text == _encode_value(_UNSET_VALUES[name]):
            values[name] = _UNSET_VALUES[name]
        else:
            with suppress(DaflError):
                value = OPTIONS[name].convert(name, text)
                OPTIONS[name].validate(name, value)
                values[name] = min(value, _MAX_STEPS) if name == "steps" else value
    return values
