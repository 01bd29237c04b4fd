"""The uploader of the Your model and Losses pages."""

from streamlit.testing.v1 import AppTest


def render_app():
    import streamlit as st  # noqa: PLC0415 - AppTest runs this function's source alone

    from pages.shared.uploads import render_uploader  # noqa: PLC0415

    def store_upload(file_name, content):
        if st.session_state.pop("is_interrupted", False):
            st.rerun()
        st.session_state.setdefault("files", []).append((file_name, content))

    render_uploader("File", "file", store_upload)


def test_interrupted_upload_is_stored_once_by_the_next_rerun():
    app = AppTest.from_function(render_app).run()
    app.session_state["is_interrupted"] = True
    app.file_uploader[0].set_value(("a.csv", b"1,2", "text/csv")).run()
    app.run()
    assert app.session_state["files"] == [("a.csv", b"1,2")]
    assert app.file_uploader[0].value is None
