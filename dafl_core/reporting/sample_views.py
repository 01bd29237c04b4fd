"""Generated images: class histograms, samples and class means."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from dafl_core.evaluation.class_statistics import center_class_means, compute_class_mean_correlation
from dafl_core.evaluation.metrics import (
    compute_class_accuracy,
    compute_effective_classes,
    compute_entropy,
    is_collapsed,
)
from dafl_core.reporting import html, palette
from dafl_core.reporting.colormaps import apply_diverging_colormap, normalize_brightness
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.svg_charts import build_class_accuracy_chart, build_histogram
from dafl_core.storage.arrays import Predictions, RealClassMeans, Snapshot, read_optional_arrays
from dafl_core.storage.run import Run
from dafl_core.storage.schema import Event

COLUMN_COUNT = 10
FIRST_PAGE = slice(COLUMN_COUNT)
IMAGE_PLACEHOLDER = html.build_container("blank")
_MIN_COLUMN_COUNT = 5
_PHOTOGRAPH_TILE_SIZE = 192
_MAX_ACCURACY_CLASS_COUNT = 100


def can_show_training_images(run: Run) -> bool:
    """False if the run trained on the user's images. Format 1 snapshots contain those."""
    return not run.config.requested_recipe.source.requires_images


def get_page_size(snapshot: Snapshot) -> int:
    """The number of classes that the Generated data page shows at once."""
    return _MIN_COLUMN_COUNT if html.is_photograph(snapshot.examples) else COLUMN_COUNT


def read_class_accuracy(run: Run, event: Event) -> Sequence[float | None] | None:
    """At `event`. The last event of an evaluated run has the whole evaluation set's."""
    status, class_count = run.status, run.metadata.class_count
    is_final = status.final_metrics and event.step == status.progress.step
    if not is_final or class_count > _MAX_ACCURACY_CLASS_COUNT:
        return event.class_accuracy
    if predictions := read_optional_arrays(run, Predictions):
        values = compute_class_accuracy(predictions.student, predictions.labels, class_count)
        return [None if np.isnan(value) else float(value) for value in values]
    return event.class_accuracy


def build_histogram_panel(
    counts: np.ndarray,
    class_names: Sequence[str],
    translate: Translator,
    title: str = "",
    *,
    y_max: float | None = None,
    class_accuracy: Sequence[float | None] | None = None,
    height: int = 110,
) -> Markup:
    """`y_max` is from `svg_charts.compute_histogram_limit`, for panels that share a scale."""
    title = title or translate("data.histogram")
    note = ""
    if counts.any():
        used, entropy = compute_effective_classes(counts), compute_entropy(counts)
        note = translate("data.entropy", used=used, classes=len(counts), entropy=entropy)
    children = [
        build_histogram(
            counts, class_names, title, (320, height), select_histogram_color(counts), y_max
        ),
        html.build_container("note", note or "\N{NO-BREAK SPACE}"),
    ]
    if class_accuracy is not None:
        label = translate("live.class_accuracy")
        chart = build_class_accuracy_chart(class_accuracy, class_names, label)
        children.append(html.build_container("class-accuracy", html.build_bold(label), chart))
    return html.build_panel(title, *children)


def build_run_samples(
    run: Run, snapshot: Snapshot, row_count: int, translate: Translator
) -> Markup:
    """A gallery of `snapshot`, or a notice if its images are the user's."""
    if not can_show_training_images(run):
        return html.build_notice(translate("live.images_hidden"))
    return build_samples_gallery(snapshot, run.metadata.class_names, row_count)


def build_samples_gallery(
    snapshot: Snapshot,
    class_names: Sequence[str],
    row_count: int,
    class_slice: slice = FIRST_PAGE,
    *,
    show_confidence: bool = False,
) -> Markup:
    """One column for each class in `snapshot.classes[class_slice]`."""
    labels = [class_names[index] for index in snapshot.classes[class_slice]]
    rows: list[html.GalleryRow] = [("", labels)]
    for row_index in range(min(row_count, snapshot.examples.shape[1])):
        images = snapshot.examples[class_slice, row_index]
        confidences = snapshot.confidence[class_slice, row_index]
        if show_confidence and row_index and np.isnan(confidences).all():
            break
        cells = [
            IMAGE_PLACEHOLDER if np.isnan(confidence) else html.build_image(image, label)
            for image, label, confidence in zip(images, labels, confidences, strict=True)
        ]
        rows.append(("", cells))
        if show_confidence:
            rows.append(("", ["" if np.isnan(value) else f"{value:.0%}" for value in confidences]))
    tile_size = _PHOTOGRAPH_TILE_SIZE if html.is_photograph(snapshot.examples) else html.TILE_SIZE
    return html.build_gallery(rows, max(len(labels), _MIN_COLUMN_COUNT), tile_size=tile_size)


def build_class_means_panel(
    snapshot: Snapshot,
    real_means: RealClassMeans | None,
    class_names: Sequence[str],
    translate: Translator,
    class_slice: slice = FIRST_PAGE,
    *,
    subtract_mean: bool = False,
) -> Markup:
    """With `subtract_mean`, each image is its difference from the mean over classes."""
    displayed_classes = snapshot.classes[class_slice]

    def build_cells(classes: np.ndarray, means: np.ndarray) -> list[Markup]:
        if subtract_mean:
            differences = center_class_means(means)
            limit = float(np.quantile(np.abs(differences), 0.995))
            images = apply_diverging_colormap(differences, limit)
        else:
            images = normalize_brightness(means)
        images_by_class = dict(zip(classes.tolist(), images, strict=True))
        return [
            html.build_image(images_by_class[index], class_names[index])
            if index in images_by_class
            else IMAGE_PLACEHOLDER
            for index in displayed_classes
        ]

    has_images = snapshot.counts[snapshot.classes] > 0
    generated_cells = build_cells(snapshot.classes[has_images], snapshot.means[has_images])
    rows: list[html.GalleryRow] = [
        ("", [class_names[index] for index in displayed_classes]),
        (translate("role.generated"), generated_cells),
    ]
    note = translate("data.no_real")
    if real_means:
        rows.append((translate("role.real"), build_cells(real_means.classes, real_means.means)))
        note = _format_correlation_note(snapshot, real_means, translate)
    gallery = html.build_gallery(rows, max(len(displayed_classes), _MIN_COLUMN_COUNT))
    return html.build_panel(translate("data.means"), gallery, note=note)


def _format_correlation_note(
    snapshot: Snapshot, real_means: RealClassMeans, translate: Translator
) -> str:
    if not (result := compute_class_mean_correlation(snapshot, real_means)):
        return ""
    matched_count, class_count, correlation = result
    return translate(
        "data.resemblance", matched=matched_count, classes=class_count, correlation=correlation
    )


def select_histogram_color(counts: np.ndarray) -> str:
    return palette.WARNING if counts.any() and is_collapsed(counts) else palette.GENERATED
