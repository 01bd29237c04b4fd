"""The device of every run and sweep that the dashboard starts.

The session holds it, and the URL mirrors it unless it is the default, so that a reload keeps it.
"""

import streamlit as st

from dafl_core.config.run_config import DEVICE_NAMES, RunConfig
from dafl_core.reporting.i18n import Translator
from pages.shared.fields import get_field_label

QUERY_PARAMETER = "device"
_STATE_KEY, _WIDGET_KEY = "device", "selected_device"


def get_device() -> str:
    if (name := st.query_params.get(QUERY_PARAMETER)) in DEVICE_NAMES:
        st.session_state[_STATE_KEY] = name
    return str(st.session_state.get(_STATE_KEY, RunConfig.device))


def encode_query_params() -> dict[str, str]:
    return {} if (name := get_device()) == RunConfig.device else {QUERY_PARAMETER: name}


def render_device_selector(translate: Translator) -> None:
    def store_device() -> None:
        st.query_params[QUERY_PARAMETER] = st.session_state[_WIDGET_KEY]

    st.session_state[_WIDGET_KEY] = get_device()
    st.selectbox(
        get_field_label("device", translate),
        DEVICE_NAMES,
        key=_WIDGET_KEY,
        on_change=store_device,
        help=translate("run.help_device"),
    )
