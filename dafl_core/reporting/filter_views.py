"""One layer of the teacher and the student: matched filters and their feature maps."""

import numpy as np
from markupsafe import Markup

from dafl_core.reporting import html, palette
from dafl_core.reporting.colormaps import apply_diverging_colormap
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.arrays import LayerComparison

FILTER_COLUMN_COUNT = 6
_FILTER_TILE_SIZE = 136
_FEATURE_MAP_COLUMN_COUNT = 9  # the input image and 8 feature maps


def build_filters_panel(
    layer: LayerComparison, translate: Translator, start_index: int = 0
) -> Markup:
    """FILTER_COLUMN_COUNT pairs from `start_index`, on the color scale of the whole layer."""
    columns = slice(start_index, start_index + FILTER_COLUMN_COUNT)
    limit = _compute_color_limit(layer.teacher, layer.student)

    def build_row(role: str, filters: np.ndarray) -> html.GalleryRow:
        return _build_filter_row(translate(f"role.{role}"), filters[columns], limit)

    similarities = np.diag(layer.similarity)[: len(layer.student)][columns]
    rows = [
        build_row("teacher", layer.teacher),
        build_row("student", layer.student),
        (translate("filters.similarity"), [f"{value:.2f}" for value in similarities]),
        build_row("initial", layer.initial),
        build_row("untrained", layer.untrained),
    ]
    gallery = html.build_gallery(rows, FILTER_COLUMN_COUNT, tile_size=_FILTER_TILE_SIZE)
    note = translate("filters.scale", limit=limit, teacher=layer.widths[0], student=layer.widths[1])
    return html.build_panel(translate("filters.matched"), gallery, note=note)


def build_checkpoint_filters_panel(
    teacher: np.ndarray, student: np.ndarray, similarities: np.ndarray, translate: Translator
) -> Markup:
    """For the result of `checkpoint_filters.match_first_filters`."""
    limit, columns = _compute_color_limit(teacher, student), slice(FILTER_COLUMN_COUNT)
    rows = [
        _build_filter_row(translate("role.teacher"), teacher[columns], limit),
        _build_filter_row(translate("role.student"), student[columns], limit),
        (translate("filters.similarity"), [f"{value:.2f}" for value in similarities[columns]]),
    ]
    gallery = html.build_gallery(rows, FILTER_COLUMN_COUNT, tile_size=_FILTER_TILE_SIZE)
    note = translate("filters.checkpoint", similarity=similarities.mean())
    return html.build_panel(translate("filters.matched"), gallery, note=note)


def build_similarity_panel(
    layer: LayerComparison, translate: Translator, init: str | None = None
) -> Markup:
    """`init` is `RunProfile.init`, which decides what step 0 means."""
    colors = {
        "student": palette.STUDENT,
        "initial": palette.BASELINE,
        "untrained": palette.BASELINE,
    }
    bars = html.build_bar_list(
        (translate(f"role.{role}"), value, f"{value:.2f}", color)
        for (role, color), value in zip(colors.items(), layer.mean_similarity.tolist(), strict=True)
    )
    note = translate(f"filters.init_{init}") if init else ""
    return html.build_panel(translate("filters.mean"), bars, note=note)


def build_feature_maps_panel(
    layer: LayerComparison, image: np.ndarray, image_index: int, translate: Translator
) -> Markup:
    """`image` is `RepresentationAnalysis.gallery_images[image_index]`."""
    feature_maps = {
        "teacher": layer.teacher_maps[image_index],
        "student": layer.student_maps[image_index],
    }
    limit = max(float(np.abs(maps).max()) for maps in feature_maps.values())
    title, input_cell = translate("filters.maps"), html.build_image(image, translate("try.seen"))
    rows = []
    for role, maps in feature_maps.items():
        cells = [html.build_image(item, title) for item in apply_diverging_colormap(maps, limit)]
        rows.append((translate(f"role.{role}"), [input_cell, *cells]))
    gallery = html.build_gallery(rows, _FEATURE_MAP_COLUMN_COUNT)
    return html.build_panel(title, gallery, note=translate("filters.maps_note"))


def _compute_color_limit(teacher: np.ndarray, student: np.ndarray) -> float:
    return float(np.quantile(np.abs(np.concatenate([teacher, student])), 0.99))


def _build_filter_row(label: str, filters: np.ndarray, limit: float) -> html.GalleryRow:
    images = apply_diverging_colormap(filters, limit)
    return label, [html.build_image(image, label) for image in images]
