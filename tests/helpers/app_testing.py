"""Pages under Streamlit's AppTest, which runs them in this process."""

import json

from streamlit.testing.v1 import AppTest

from tests.helpers.paths import REPOSITORY_ROOT

PAGES = {"overview": REPOSITORY_ROOT / "app.py"} | {
    path.stem: path for path in sorted((REPOSITORY_ROOT / "pages").glob("*.py"))
}


def open_page(page_name, **query_params):
    app = AppTest.from_file(PAGES[page_name], default_timeout=60)
    app.query_params.update(query_params)
    return assert_no_exception(app.run())


def assert_no_exception(app):
    assert not app.exception
    return app


def get_html(block):
    """The HTML of `st.html` elements and of SVG chart components, without the stylesheet."""
    elements = [element.proto.body for element in block.get("html")]
    components = [json.loads(element.proto.json) for element in block.get("bidi_component")]
    texts = elements + [data for data in components if isinstance(data, str)]
    return " ".join(text for text in texts if not text.startswith("<style>"))


def click_button(app, label_prefix):
    return next(button for button in app.button if button.label.startswith(label_prefix)).click()
