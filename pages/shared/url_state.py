"""Choices that are kept in the URL by name, so that links work in every language."""

from collections.abc import Mapping
from typing import Any

import streamlit as st


def bind_to_query_param(parameter: str, values: Mapping[str, object]) -> dict[str, Any]:
    """A widget's `key` and `on_change`. `values` maps each URL value to the widget's value.

    The first item is the default. Streamlit's own `bind` would put translated labels in the URL.
    """
    key = f"url_{parameter}"

    def update_query_param() -> None:
        names = [name for name, value in values.items() if value == st.session_state[key]]
        if names:
            st.query_params[parameter] = names[0]

    st.session_state[key] = values.get(
        st.query_params.get(parameter, ""), next(iter(values.values()), None)
    )
    return {"key": key, "on_change": update_query_param}


def render_lazy_tabs(parameter: str, labels: dict[str, str]) -> tuple[str, Any]:
    """Tabs of which only the open one is computed. Returns its name and its container."""
    containers = st.tabs(list(labels.values()), **bind_to_query_param(parameter, labels))
    tabs = list(zip(labels, containers, strict=True))
    return next(((name, tab) for name, tab in tabs if tab.open), tabs[0])
