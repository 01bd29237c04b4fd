"""The dashboard's pages, and links between them."""

from pathlib import Path

import streamlit as st

_APP_DIRECTORY = Path(__file__).parents[2]
PAGE_ICONS = {
    "overview": "home",
    "losses": "functions",
    "distil": "play_circle",
    "generated": "grid_view",
    "filters": "filter_alt",
    "try_it": "draw",
    "compare": "compare_arrows",
    "your_model": "upload_file",
    "deploy": "rocket_launch",
}


def create_page(name: str) -> st.Page:
    return st.Page(
        _APP_DIRECTORY / ("app.py" if name == "overview" else f"pages/{name}.py"),
        default=name == "overview",
    )
