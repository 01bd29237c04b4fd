"""HTML elements for the pages and the report. Every argument that is not Markup is escaped."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import batched, chain
from pathlib import Path

import numpy as np
from markupsafe import Markup, escape
from PIL import Image

from dafl_core.evaluation.class_statistics import THUMBNAIL_SIDE
from dafl_core.reporting import palette

TEMPLATES_DIRECTORY = Path(__file__).with_name("templates")
TILE_SIZE = 96
_SI_PREFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))
_PHONE_COLUMN_COUNT = 5
_PHOTOGRAPH_CLASS = Markup(' class="dafl-photograph"')

type GalleryRow = tuple[str, Sequence[object]]  # label, cells


@cache
def build_stylesheet() -> Markup:
    """style.css, then the other stylesheets, which may override it."""
    roles = ("TEACHER", "STUDENT", "GENERATED", "REAL", "BASELINE", "WARNING")
    variables = ";".join(f"--{role.lower()}:{getattr(palette, role)}" for role in roles)
    paths = sorted(TEMPLATES_DIRECTORY.glob("*.css"), key=lambda path: path.stem != "style")
    rules = "".join(path.read_text("utf-8") for path in paths)
    return Markup(f"<style>:root{{{variables}}}{rules}</style>")


def build_container(css_class: str, *children: object) -> Markup:
    """A div of the class `dafl-<css_class>`."""
    return Markup('<div class="dafl-{}">{}</div>').format(
        css_class, Markup().join(map(escape, children))
    )


def build_headline(text: str, *details: object) -> Markup:
    heading = Markup("<h1>{}</h1>").format(text)
    return build_container("head", heading, build_container("note", *details))


def build_bold(text: str) -> Markup:
    return Markup("<b>{}</b>").format(text)


def build_tag(text: str) -> Markup:
    return Markup('<span class="dafl-tag">{}</span>').format(text)


def build_notice(text: str, *, warning: bool = False) -> Markup:
    role = "alert" if warning else "status"
    return Markup('<div class="dafl-notice dafl-{0}" role="{0}">{1}</div>').format(role, text)


def build_panel(title: str, *children: object, note: str = "") -> Markup:
    heading = Markup("<h2>{}</h2>").format(title)
    return build_container("panel", heading, *children, build_container("note", note))


def build_details(summary: str, *children: object) -> Markup:
    """`children` are collapsed under `summary`."""
    return Markup("<details><summary>{}</summary>{}</details>").format(
        summary, build_container("details", *children)
    )


def build_metric(label: str, value: str, detail: str) -> Markup:
    return build_container(
        "stat", build_container("note", label), build_bold(value), build_container("note", detail)
    )


def build_bar_list(rows: Iterable[tuple[str, float, str, str]]) -> Markup:
    """Horizontal bars. Each row is (label, fraction from 0 to 1, formatted value, color)."""
    template = Markup(
        '<span>{}</span><div><i style="width:{:.1%};background:{}"></i></div><b>{}</b>'
    )
    bars = (
        template.format(label, min(max(fraction, 0), 1), color, value)
        for label, fraction, value, color in rows
    )
    return build_container("meters", *bars)


def build_progress_bar(fraction: float) -> Markup:
    return build_container("progress", Markup('<i style="width:{:.1%}"></i>').format(fraction))


def build_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    def build_row(cells: Sequence[object], tag: str) -> Markup:
        return Markup("<tr>{}</tr>").format(
            Markup().join(Markup("<{0}>{1}</{0}>").format(tag, cell) for cell in cells)
        )

    body = Markup().join(build_row(row, "td") for row in rows)
    table = Markup("<table>{}{}</table>").format(build_row(header, "th"), body)
    return build_container("table", table)


def is_photograph(pixels: np.ndarray) -> bool:
    """For [..., H, W]: True if it is too large for its pixels to be of interest."""
    return bool(min(pixels.shape[-2:]) > THUMBNAIL_SIDE)


def build_image(pixels: np.ndarray, description: str) -> Markup:
    """uint8 [C, H, W] as an inline PNG. It is upscaled smoothly only if it is a photograph."""
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return Markup(
        '<img src="data:image/png;base64,{0}" alt="{1}" title="{1}" decoding="sync"{2}>'
    ).format(
        base64.b64encode(buffer.getvalue()).decode(),
        description,
        _PHOTOGRAPH_CLASS * is_photograph(pixels),
    )


def build_gallery(
    rows: Sequence[GalleryRow],
    column_count: int,
    *,
    tile_size: int = TILE_SIZE,
    wrap_after: int | None = None,
) -> Markup:
    """A grid of images or captions. Each row is padded or truncated to `column_count` cells.

    Tiles grow to `tile_size` pixels. Columns wrap after `wrap_after`, and sooner on a phone.
    """
    has_labels = any(label for label, _ in rows)
    labels = [build_container("row-label", label) for label, _ in rows if has_labels]
    columns = [
        [build_container("cell", items[index] if index < len(items) else "") for _, items in rows]
        for index in range(column_count)
    ]
    line_length = min(wrap_after or column_count, column_count)
    block_length = math.ceil(line_length / math.ceil(line_length / _PHONE_COLUMN_COUNT))
    template = Markup(
        '<div class="dafl-gallery" style="--rows:{0};--columns:{1}repeat({2},minmax(0,{4}px));'
        '--block-columns:{1}repeat({3},minmax(0,{4}px))">{5}</div>'
    )
    lines = []
    for line in batched(columns, line_length, strict=False):
        # Each block repeats the labels, which the stylesheet shows only if the blocks are stacked.
        blocks = Markup().join(
            build_container("block", *labels, *chain.from_iterable(block))
            for block in batched(line, block_length, strict=False)
        )
        label_column = "minmax(min-content,max-content) " * has_labels
        lines.append(
            template.format(len(rows), label_column, line_length, block_length, tile_size, blocks)
        )
    return Markup().join(lines)


def format_si(number: float, unit: str = "") -> str:
    """Three significant digits and an SI prefix, such as `61.7 kB`."""
    divisor, prefix = next((pair for pair in _SI_PREFIXES if number >= pair[0]), (1, ""))
    mantissa = number / divisor
    # From 999.5, the format .3g switches to exponent notation.
    return f"{mantissa:{'.3g' if mantissa < 999.5 else '.0f'}} {prefix}{unit}".strip()
