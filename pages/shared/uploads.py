"""A file uploader that hands over each file and then empties itself."""

from collections.abc import Callable

import streamlit as st


def render_uploader(
    label: str,
    key: str,
    on_upload: Callable[[str, bytes], None],
    max_megabytes: int | None = None,
) -> None:
    """Calls `on_upload(file_name, content)` for a new file, and then renders an empty uploader.

    An uploader loses its file when it is hidden, and cannot be cleared by another widget, so the
    caller keeps the file instead.
    """
    count_key = f"{key}_count"
    upload_count = st.session_state.get(count_key, 0)
    # Not in `on_change`: any click interrupts a slow `on_upload`, and a callback is not repeated.
    if upload := st.session_state.get(f"{key}_{upload_count}"):
        on_upload(upload.name, upload.getvalue())
        upload_count = st.session_state[count_key] = upload_count + 1
    st.file_uploader(label, key=f"{key}_{upload_count}", max_upload_size=max_megabytes)
