"""SVG charts, which update without flicker and need no JavaScript in a report."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from dafl_core.reporting import palette

_LEFT_MARGIN, _RIGHT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN = 36, 8, 8, 18
_FONT_SIZE = 11  # as in style.css
_CHARACTER_WIDTH = 6.5
_MARK_LINE_COUNT = 4
_MAX_BAR_COUNT = 100
_MAX_LABELED_BAR_COUNT = 20


@dataclass(frozen=True)
class Line:
    points: Sequence[tuple[float, float]]
    color: str
    faint: bool = False
    dashed: bool = False


@dataclass(frozen=True)
class XAxis:
    maximum: float
    unit: str
    marks: Sequence[tuple[float, str]] = ()  # (x, label) of each vertical line


def build_accuracy_chart(
    lines: list[Line], label: str, x_axis: XAxis, size: tuple[int, int] = (320, 140)
) -> Markup:
    """The y axis is the log error rate, which resolves late gains. Dashed lines set its range."""
    reference = max((y for line in lines if line.dashed for _, y in line.points), default=1)
    ticks = (0, 0.8, 0.95, 0.99, 0.998) if reference > 0.96 else (0, 0.5, 0.8, 0.9, 0.97)
    return _build_line_chart(
        lines,
        label,
        x_axis=x_axis,
        y_ticks={tick: f"{100 * tick:g}%" for tick in ticks},
        size=size,
        has_mark_labels=True,
        transform_y=lambda accuracy: -math.log(max(1 - accuracy, 1e-4)),
    )


def build_loss_chart(lines: list[Line], label: str, x_axis: XAxis) -> Markup:
    values = [0.0, *(y for line in lines for _, y in line.points)]
    # Limits are powers of two, so that the axis rarely rescales during training.
    y_min, y_max = (
        sign * 2.0 ** math.ceil(math.log2(magnitude)) if magnitude > 0 else 0.0
        for sign, magnitude in ((-1, -min(values)), (1, max(values)))
    )
    y_ticks = {tick: f"{tick:.3g}" for tick in (y_min, y_max if y_max > y_min else 1.0)}
    return _build_line_chart(lines, label, x_axis=x_axis, y_ticks=y_ticks, size=(160, 70))


def compute_histogram_limit(histograms: Iterable[np.ndarray]) -> float:
    """The y limit that fits every histogram. There are few limits, so that it rarely changes."""
    limits = []
    for counts in histograms:
        largest_fraction = _bin_fractions(counts).max()
        candidates = (*(factor / len(counts) for factor in (2, 5, 20, 50, 200)), 1.0)
        limits.append(min(1.0, next(limit for limit in candidates if limit >= largest_fraction)))
    return max(limits, default=1.0)


def build_histogram(
    counts: np.ndarray,
    class_names: Sequence[str],
    label: str,
    size: tuple[int, int] = (320, 140),
    color: str = palette.GENERATED,
    y_max: float | None = None,
) -> Markup:
    """Class frequencies, with the uniform frequency dashed. Many classes are sorted and binned."""
    y_max = y_max or compute_histogram_limit([counts])
    elements = _build_bars(_bin_fractions(counts), class_names, size, color, y_max)
    uniform_fraction, axis_y = 1 / len(counts), size[1] - _BOTTOM_MARGIN
    uniform_y = axis_y - (axis_y - _TOP_MARGIN) * uniform_fraction / y_max
    label_fits = _TOP_MARGIN + _FONT_SIZE < uniform_y < axis_y - _FONT_SIZE
    uniform_label = f"{100 * uniform_fraction:.3g}%" if label_fits else ""
    elements.append(_build_grid_line(uniform_y, size[0], uniform_label, "even"))
    return _build_svg(size, label, elements)


def build_class_accuracy_chart(
    accuracies: Sequence[float | None], class_names: Sequence[str], label: str
) -> Markup:
    """From 0 to 100%, with its bars aligned to a histogram's. None has no bar."""
    values, size = np.array(accuracies, float), (320, 76)
    return _build_svg(size, label, _build_bars(values, class_names, size, palette.STUDENT, 1.0))


def _bin_fractions(counts: np.ndarray) -> np.ndarray:
    fractions = np.asarray(counts / max(counts.sum(), 1))
    if len(fractions) <= _MAX_BAR_COUNT:
        return fractions
    bins = np.array_split(np.sort(fractions)[::-1], _MAX_BAR_COUNT)
    return np.array([values.mean() for values in bins])


def _build_bars(
    fractions: np.ndarray,
    class_names: Sequence[str],
    size: tuple[int, int],
    color: str,
    y_max: float,
) -> list[Markup]:
    width, height = size
    axis_y = height - _BOTTOM_MARGIN
    pitch = (width - _LEFT_MARGIN - _RIGHT_MARGIN) / len(fractions)
    elements = [
        _build_grid_line(axis_y, width, "0"),
        _build_grid_line(_TOP_MARGIN, width, f"{100 * y_max:.3g}%"),
    ]
    for index, fraction in enumerate(fractions):
        x, bar_height = _LEFT_MARGIN + index * pitch, (axis_y - _TOP_MARGIN) * fraction / y_max
        name = class_names[index] if len(fractions) == len(class_names) else ""
        bounds = x + 0.1 * pitch, axis_y - bar_height, 0.8 * pitch, bar_height
        if not math.isnan(fraction):
            elements.append(
                Markup(
                    '<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}">'
                    "<title>{} {:.1%}</title></rect>"
                ).format(*bounds, color, name, fraction)
            )
        if len(fractions) <= _MAX_LABELED_BAR_COUNT:
            max_length = max(2, int(pitch / _CHARACTER_WIDTH))
            elements.append(_build_text(x + pitch / 2, height - 3, name[:max_length]))
    return elements


def _build_line_chart(
    lines: list[Line],
    label: str,
    *,
    x_axis: XAxis,
    y_ticks: dict[float, str],
    size: tuple[int, int],
    transform_y: Callable[[float], float] = float,
    has_mark_labels: bool = False,
) -> Markup:
    """The axes depend only on `x_axis` and `y_ticks`, so appending points does not move them."""
    (width, height), x_max = size, x_axis.maximum
    y_min, y_max = transform_y(min(y_ticks)), transform_y(max(y_ticks))

    def convert_to_pixels(x: float, y: float) -> tuple[float, float]:
        y_fraction = min(max((transform_y(y) - y_min) / (y_max - y_min), 0), 1)
        return (
            _LEFT_MARGIN + min(x / x_max, 1) * (width - _LEFT_MARGIN - _RIGHT_MARGIN),
            height - _BOTTOM_MARGIN - y_fraction * (height - _TOP_MARGIN - _BOTTOM_MARGIN),
        )

    elements = [
        _build_grid_line(convert_to_pixels(0, tick)[1], width, text)
        for tick, text in y_ticks.items()
    ]
    elements += [
        _build_text(_LEFT_MARGIN, height - 3, "0", "start"),
        _build_text(width - _RIGHT_MARGIN, height - 3, f"{x_max:,g} {x_axis.unit}", "end"),
    ]
    for index, (x, text) in enumerate(x_axis.marks):
        mark_x, axis_y = convert_to_pixels(x, min(y_ticks))
        path = Markup('<path class="mark" d="M{:.1f} {}V{:.1f}"><title>{}</title></path>')
        elements.append(path.format(mark_x, _TOP_MARGIN, axis_y, text))
        if has_mark_labels:
            # Successive labels take different lines, because marks can be close together.
            text_y = _TOP_MARGIN + _FONT_SIZE * (1 + index % _MARK_LINE_COUNT)
            offset, anchor = (3, "start") if mark_x < 0.7 * width else (-3, "end")
            elements.append(_build_text(mark_x + offset, text_y, text, anchor))
    for line in lines:
        pixels = (convert_to_pixels(x, y) for x, y in line.points if x <= 1.05 * x_max)
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in pixels)
        elements.append(
            Markup('<polyline points="{}" stroke="{}" opacity="{}" stroke-dasharray="{}"/>').format(
                points, line.color, 0.45 if line.faint else 1, "5 4" if line.dashed else "none"
            )
        )
    return _build_svg(size, label, elements)


def _build_svg(size: tuple[int, int], label: str, elements: list[Markup]) -> Markup:
    return Markup('<svg viewBox="0 0 {} {}" role="img" aria-label="{}">{}</svg>').format(
        *size, label, Markup().join(elements)
    )


def _build_text(x: float, y: float, text: str, anchor: str = "middle") -> Markup:
    return Markup('<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>').format(
        x, y, anchor, text
    )


def _build_grid_line(y: float, width: int, label: str, css_class: str = "grid") -> Markup:
    path = Markup('<path class="{}" d="M{} {:.1f}H{}"/>').format(
        css_class, _LEFT_MARGIN, y, width - _RIGHT_MARGIN
    )
    return path + _build_text(_LEFT_MARGIN - 4, y + 4, label, "end")
