"""The recorded preview of what a config's generator produces."""

from markupsafe import Markup

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.run_config import RunConfig
from dafl_core.evaluation.metrics import compute_effective_classes, is_collapsed
from dafl_core.reporting import html, sample_views, svg_charts, weight_views
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.previews import find_recorded_sweep, read_preview_grid


def build_preview_panel(config: RunConfig, translate: Translator) -> Markup:
    """For the recipe and the teacher of `config`, or a notice that there is none."""
    if not config.requested_recipe.source.uses_generator:
        return html.build_notice(translate("preview.no_generator", recipe=config.recipe))
    grid = read_preview_grid(config.recipe, config.teacher)
    if grid is None:
        return html.build_notice(translate("preview.missing", recipe=config.recipe))

    cell, weights = grid.find_nearest_cell(config)
    counts, class_names = grid.counts[cell], BUNDLED_TEACHERS[config.teacher].metadata.class_names
    images = [
        html.build_image(image, name) if count else sample_views.IMAGE_PLACEHOLDER
        for image, name, count in zip(grid.means[cell], class_names, counts, strict=True)
    ]
    title = translate(
        "preview.collapsed" if is_collapsed(counts) else "preview.title",
        used=compute_effective_classes(counts),
        classes=len(counts),
    )
    note = translate(
        "preview.note",
        recipe=config.recipe,
        teacher=config.teacher,
        weights=weight_views.format_weights(weights, translate),
        updates=int(grid.update_count),
    )
    if results := find_recorded_sweep(config):
        accuracy = results.grid[config.alpha, config.beta]
        note += " " + translate(
            "preview.accuracy",
            accuracy=accuracy.mean,
            seeds=len(accuracy.trials),
            steps=accuracy.trials[0].steps,
            name=results.eval_name,
        )
    color = sample_views.select_histogram_color(counts)
    histogram = svg_charts.build_histogram(counts, class_names, title, (320, 76), color)
    gallery = html.build_gallery([("", images)], len(images), wrap_after=5)
    return html.build_container("preview", html.build_panel(title, histogram, gallery, note=note))
