import base64
import io
import re

import numpy as np
import pytest
from markupsafe import escape
from PIL import Image

from dafl_core.reporting import html, palette, svg_charts
from dafl_core.reporting.colormaps import apply_diverging_colormap, normalize_brightness

UNSAFE_TEXT = '"><script>{0}&'
BUILDERS = {
    "container": lambda text: html.build_container(text, text),
    "headline": lambda text: html.build_headline(text, text),
    "tag": html.build_tag,
    "notice": html.build_notice,
    "panel": lambda text: html.build_panel(text, text, note=text),
    "metric": lambda text: html.build_metric(text, text, text),
    "bar_list": lambda text: html.build_bar_list([(text, 0.5, text, text)]),
    "table": lambda text: html.build_table([text], [[text]]),
    "image": lambda text: html.build_image(np.zeros((1, 2, 2), np.uint8), text),
    "gallery": lambda text: html.build_gallery([(text, [text])], 2),
    "histogram": lambda text: svg_charts.build_histogram(np.ones(2), [text, text], text),
    "accuracy_chart": lambda text: svg_charts.build_accuracy_chart(
        [], text, svg_charts.XAxis(1, text, [(0, text)])
    ),
    "loss_chart": lambda text: svg_charts.build_loss_chart(
        [], text, svg_charts.XAxis(1, text, [(0, text)])
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_text_is_escaped_exactly_once(name):
    element = str(html.build_container("stack", BUILDERS[name](UNSAFE_TEXT)))
    assert "<script" not in element
    assert str(escape(UNSAFE_TEXT)) in element
    assert "&amp;lt;" not in element


@pytest.mark.parametrize("channel_count", [1, 3])
def test_image_encoding_is_lossless(channel_count):
    pixels = np.random.default_rng(0).integers(256, size=(channel_count, 4, 5), dtype=np.uint8)
    content = base64.b64decode(re.search('base64,([^"]+)', html.build_image(pixels, ""))[1])
    actual = np.atleast_3d(Image.open(io.BytesIO(content))).transpose(2, 0, 1)
    np.testing.assert_array_equal(actual, pixels)


def test_gallery_pads_and_truncates_rows():
    gallery = str(html.build_gallery([("", ["a"]), ("", ["b", "c", "d"])], 2))
    assert re.findall('"dafl-cell">(.*?)<', gallery) == ["a", "b", "", "c"]  # column-major


@pytest.mark.parametrize(
    ("number", "expected"),
    [(0, "0 B"), (999, "999 B"), (61_706, "61.7 kB"), (999_600, "1000 kB"), (2.5e9, "2.5 GB")],
)
def test_format_si(number, expected):
    assert html.format_si(number, "B") == expected


def test_histogram_bins_a_thousand_classes():
    chart = svg_charts.build_histogram(np.arange(1000), list(map(str, range(1000))), "")
    assert chart.count("<rect") == 100


def test_diverging_colormap_maps_the_limits_to_its_stops():
    colors = apply_diverging_colormap(np.array([[[-2, 0, 2]]]), limit=2)  # [3, 1, 3]
    expected = [palette.NEGATIVE, palette.ZERO, palette.POSITIVE]
    np.testing.assert_array_equal(colors[:, 0].T, expected)


def test_brightness_is_normalized_for_each_image():
    images = np.array([[-1, 0.05, 0.1], [0, 4, 8]]).reshape(2, 1, 1, 3)
    actual = normalize_brightness(images).reshape(2, 3)
    np.testing.assert_allclose(actual, [[0, 127.5, 255]] * 2, atol=1)
