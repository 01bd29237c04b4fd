"""The Distil page's settings other than the loss weights."""

import math
from collections.abc import Callable
from pathlib import Path

import streamlit as st
from safetensors import SafetensorError, safe_open

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.presets import DEFAULT_PRESET
from dafl_core.config.recipes import RECIPES
from dafl_core.config.run_config import OPTIONS
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.run_views import format_teacher_name
from dafl_core.storage.run import ModelFile, Run
from pages.shared.layout import PageContext
from pages.shared.rendering import render_caption
from pages.shared.settings import BUDGET_UNITS, bind_setting, get_settings, list_choices


def render_settings_form(page: PageContext) -> None:
    """Also replaces a recipe that cannot run with the other settings."""
    translate, settings = page.translate, get_settings()
    recipes = _list_runnable_recipes(page.run)
    if settings["recipe"] not in recipes:
        settings["recipe"] = DEFAULT_PRESET.recipe

    model_column, recipe_column, budget_column = st.columns(3)
    with model_column:
        for name in ("teacher", "student"):
            _render_selectbox(name, list_choices(name, page.run), translate, format_teacher_name)
    with recipe_column:
        _render_selectbox("recipe", recipes, translate)
        render_caption(translate(f"distil.recipe_{settings['recipe']}"))
    with budget_column:
        st.segmented_control(
            translate("distil.unit"),
            BUDGET_UNITS,
            default=settings["unit"],
            format_func=lambda unit: translate(f"distil.unit_{unit}"),
            required=True,
            **bind_setting("unit"),
        )
        if settings["unit"] == "steps":
            _render_number_input("steps", translate, minimum=1, step=500)
        else:
            _render_number_input("seconds", translate, minimum=0.1, step=5.0)
    with st.expander(translate("distil.more"), key="distil_more"):
        _render_more_settings(translate)


def _render_more_settings(translate: Translator) -> None:
    left, right = st.columns(2)
    with left:
        inits = ["default", *(OPTIONS["init"].choices or ())]
        _render_selectbox("init", inits, translate, lambda init: translate(f"distil.init_{init}"))
        _render_number_input("temperature", translate, minimum=0.0, step=1.0)
        _render_number_input("seed", translate, minimum=0, step=1)
    with right:
        for name in ("name", "data"):
            st.text_input(translate(f"distil.{name}"), get_settings()[name], **bind_setting(name))


def _render_selectbox(
    name: str, options: list[str], translate: Translator, format_option: Callable[[str], str] = str
) -> None:
    index = options.index(get_settings()[name])
    st.selectbox(translate(f"distil.{name}"), options, index, format_option, **bind_setting(name))


def _render_number_input(name: str, translate: Translator, minimum: float, step: float) -> None:
    """The input is for integers if `minimum` is one."""
    maximum, number_type = OPTIONS[name].maximum, type(minimum)
    st.number_input(
        translate("distil.temperature_input" if name == "temperature" else f"distil.{name}"),
        minimum,
        number_type(maximum) if math.isfinite(maximum) else None,
        get_settings()[name],
        step,
        "%g" if number_type is float else None,
        **bind_setting(name),
    )


def _list_runnable_recipes(run: Run) -> list[str]:
    settings = get_settings()
    bundled_teacher = BUNDLED_TEACHERS.get(settings["teacher"])
    has_batch_norm = _has_running_statistics(
        bundled_teacher.weights_path
        if bundled_teacher
        else run.get_model_path(ModelFile.TEACHER_WEIGHTS)
    )
    return [
        name
        for name, recipe in RECIPES.items()
        if (has_batch_norm or not recipe.source.requires_batch_norm)
        and (settings["data"].strip() or not recipe.source.requires_images)
    ]


def _has_running_statistics(weights_path: Path) -> bool:
    """Reads only the file's header. False if a run has not stored its teacher."""
    try:
        with safe_open(weights_path, "numpy") as weights:
            return any(key.endswith("running_mean") for key in weights.offset_keys())
    except FileNotFoundError, SafetensorError:
        return False
