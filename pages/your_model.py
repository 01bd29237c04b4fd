"""Your model: configure a teacher, distil or quantize it, and download the result."""

from dataclasses import replace

import streamlit as st

from dafl_core.config.run_config import STUDENT_FIELDS, RunConfig
from dafl_core.errors import DaflError
from dafl_core.jobs.launcher import profile_in_worker
from dafl_core.reporting import html, model_views
from dafl_core.storage.schema import RunProfile
from pages.forms.model_form import ModelForm, display_form_errors
from pages.forms.run_result import render_result
from pages.shared import widgets
from pages.shared.device_setting import get_device
from pages.shared.layout import PageContext, render_page
from pages.shared.rendering import FieldErrors, render_caption, render_html

_VALIDATION_KEY = "validation"


def validate_form(
    page: PageContext, errors: FieldErrors, values: dict[str, object], *, is_quantization: bool
) -> None:
    """Stores the values, their config and its profile in the session, unless they are invalid."""
    translate = page.translate
    st.session_state.pop(_VALIDATION_KEY, None)
    with display_form_errors(page, errors), st.spinner(translate("model.checking")):
        if "teacher" not in values:
            raise DaflError(translate("model.need_teacher"), field="teacher")
        if is_quantization:
            teacher_values = {name: values[name] for name in values.keys() - set(STUDENT_FIELDS)}
            config = RunConfig.for_quantization(teacher_values).with_absolute_paths()
        else:
            config = RunConfig.from_mapping(values).with_absolute_paths()
        widgets.check_factories_allowed(config, translate)
        profile = profile_in_worker(page.store, config)
        config = replace(config, seconds=profile.budget_seconds)
        st.session_state[_VALIDATION_KEY] = (values, is_quantization), config, profile


def get_validation(
    values: dict[str, object], *, is_quantization: bool
) -> tuple[RunConfig, RunProfile] | None:
    request, config, profile = st.session_state.get(_VALIDATION_KEY, (None, None, None))
    return (config, profile) if request == (values, is_quantization) else None


def render_start_controls(
    page: PageContext, form_values: dict[str, object], errors: FieldErrors
) -> None:
    """A run starts only from validated `form_values`, so invalid input creates no run.

    Quantize has its own validation, as it accepts a teacher for which no student can be built.
    """
    translate, values = page.translate, form_values | {"device": get_device()}
    buttons = st.container(horizontal=True)
    render_caption(translate("model.quantize_note"))
    is_check_clicked = buttons.button(translate("model.check"), icon=":material/fact_check:")
    start_placeholder = buttons.empty()
    is_quantize_clicked = buttons.button(translate("model.quantize"), icon=":material/compress:")
    if is_check_clicked or is_quantize_clicked:
        start_placeholder.button(
            translate("model.start"), key="pending", icon=":material/play_arrow:", disabled=True
        )
        validate_form(page, errors, values, is_quantization=is_quantize_clicked)
    distillation = get_validation(values, is_quantization=False)
    is_start_clicked = start_placeholder.button(
        translate("model.start"),
        type="primary",
        icon=":material/play_arrow:",
        disabled=distillation is None,
    )
    # A click can arrive together with the edit that disables the button.
    if distillation:
        config, profile = distillation
        render_html(*model_views.build_profile(profile, translate))
    elif quantization := get_validation(values, is_quantization=True):
        config, profile = quantization
        is_start_clicked = is_quantize_clicked
        if warnings := model_views.build_check_warnings(profile, translate):
            render_html(*warnings)
            is_start_clicked = st.button(translate("model.quantize_anyway"))
    else:
        return
    if is_start_clicked:
        with display_form_errors(page, errors):
            widgets.start_run(page, config)


with render_page("your_model") as page:
    render_html(
        html.build_headline(page.translate("model.headline"), page.translate("model.safety"))
    )
    errors = FieldErrors()
    form_values = ModelForm(page, errors).render()
    with st.container():
        render_start_controls(page, form_values, errors)
    if not page.run.is_recorded:
        st.divider()
        render_result(page, form_values, errors)
