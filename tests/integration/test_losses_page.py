"""The Losses page says how it read the labels of the user's table, or asks."""

import pytest

from tests.helpers.app_testing import assert_no_exception, get_html, open_page

AMBIGUOUS_TABLE = "a,b,class,label\n0.9,0.1,a,a\n0.2,0.8,b,b\n0.3,0.7,b,a"


def open_table(text, **query_params):
    app = open_page("losses", **query_params)
    app.pills[0].set_value("own").run()
    return assert_no_exception(app.text_area[0].set_value(text).run())


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("en", "“label”, numbered as in the headings (1 → c1)"),
        ("ko", "열 이름의 번호 기준(1 → c1)"),
    ],
)
def test_page_shows_the_column_and_the_numbering(language, expected):
    app = open_table("c1,c2,c3,label\n.7,.2,.1,1\n.1,.8,.1,2\n.2,.2,.6,2", lang=language)
    assert expected in app.main.selectbox[0].options[app.main.selectbox[0].value]
    assert "<b>66.7%</b>" in get_html(app)


def test_page_asks_and_keeps_the_answer_for_that_table_only():
    app = open_table(AMBIGUOUS_TABLE)
    assert "Which column" in get_html(app) and "100%" not in get_html(app)
    app.main.selectbox[0].set_value(1).run()
    for example in ("first", "own"):
        app.pills[0].set_value(example).run()
    assert "<b>66.7%</b>" in get_html(app)
    app.text_area[0].set_value(AMBIGUOUS_TABLE + "\n0.9,0.1,a,b").run()
    assert "Which column" in get_html(app)
