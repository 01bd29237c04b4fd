"""A run as one HTML file, without scripts or external resources."""

from pathlib import PureWindowsPath

import numpy as np
from markupsafe import Markup

from dafl_core.config.options import format_flag, format_value
from dafl_core.evaluation.class_statistics import MIN_AVERAGED_IMAGE_COUNT
from dafl_core.reporting import (
    evaluation_views,
    filter_views,
    html,
    result_panels,
    run_views,
    sample_views,
)
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.live_view import build_live_view, build_progress
from dafl_core.reporting.method_diagram import build_method_diagram
from dafl_core.reporting.weight_views import build_weight_changes_panel
from dafl_core.storage.arrays import (
    LayerComparison,
    Predictions,
    RealClassMeans,
    RepresentationAnalysis,
    read_arrays,
    read_last_snapshot,
    read_optional_arrays,
)
from dafl_core.storage.queries import find_noise_baseline
from dafl_core.storage.run import Run
from dafl_core.storage.schema import RunSegment
from dafl_core.storage.store import RunStore


def render_report(store: RunStore, run: Run, translate: Translator) -> str:
    """`store` is searched for the run's noise baseline."""
    summary = run_views.format_run_summary(run, translate)
    sections = [
        html.build_headline(summary, *run_views.build_run_details(run, translate)),
        *run_views.build_run_warnings(run, translate),
    ]
    if run.has_started:
        sections += [
            result_panels.build_accuracy_panel(run, find_noise_baseline(store, run), translate),
            result_panels.build_cost_panel(run, translate),
            *run_views.build_run_notes(run, translate),
        ]
    if evaluations := run.list_evaluations():
        sections += [
            evaluation_views.build_evaluations_table(evaluations, translate),
            *evaluation_views.build_recall_panels(evaluations, translate),
        ]
    if len(history := run.list_history()) > 1:
        sections.append(_build_history_panel(history, translate))
    if not run_views.has_teacher_weights(run):
        sections.append(build_method_diagram(translate))
    sections += [
        build_progress(run, translate),
        build_live_view(run, None, translate),
        build_weight_changes_panel(run, translate),
    ]
    if run.read_events() and sample_views.can_show_training_images(run):
        snapshot, real_means = read_last_snapshot(run), _read_shareable_class_means(run)
        class_names = run.metadata.class_names
        sections.append(
            sample_views.build_class_means_panel(snapshot, real_means, class_names, translate)
        )
    analysis = read_optional_arrays(run, RepresentationAnalysis)
    if analysis and len(analysis.layer_names):
        first_layer = read_arrays(run, LayerComparison, 0)
        filters = filter_views.build_filters_panel(first_layer, translate)
        similarity = filter_views.build_similarity_panel(
            first_layer, translate, init=run_views.get_init_name(run)
        )
        sections.append(html.build_container("row", filters, similarity))
    sections += [
        _build_config_panel(run, translate),
        html.build_container("note", translate("data.privacy")),
    ]
    template = Markup((html.TEMPLATES_DIRECTORY / "report.html").read_text("utf-8"))
    document = template.format(
        language=translate.language,
        title=run_views.format_run_label(run, translate),
        style=html.build_stylesheet(),
        body=html.build_container("stack", *filter(None, sections)),
    )
    return str(document)


def _read_shareable_class_means(run: Run) -> RealClassMeans | None:
    """Format 1 stores the mean of even one image, so each class's size is checked here."""
    real_means = read_optional_arrays(run, RealClassMeans)
    predictions = read_optional_arrays(run, Predictions)
    if real_means is None or predictions is None:
        return None
    labels = predictions.labels
    counts = labels.sum(axis=0) if labels.ndim == 2 else np.bincount(labels)
    is_shareable = np.isin(real_means.classes, np.flatnonzero(counts >= MIN_AVERAGED_IMAGE_COUNT))
    if not is_shareable.any():
        return None
    return RealClassMeans(
        classes=real_means.classes[is_shareable], means=real_means.means[is_shareable]
    )


def _build_history_panel(history: list[RunSegment], translate: Translator) -> Markup:
    keys = ("run.run", "distil.recipe", "stat.seconds", "distil.unit_steps", "stat.real")
    rows = [
        (
            segment.run_id,
            segment.recipe,
            f"{segment.seconds:,.1f}",
            f"{segment.steps:,}",
            f"{segment.real_image_count:,}",
        )
        for segment in history
    ]
    table = html.build_table([translate(key) for key in keys], rows)
    return html.build_panel(translate("report.history"), table)


def _format_setting(name: str, value: object) -> str:
    """Reports are shared, so a path, which a run stores as absolute, is reduced to its name."""
    # PureWindowsPath splits on both separators, and a run may come from either system.
    if isinstance(value, str) and name != "name" and (path := PureWindowsPath(value)).root:
        return path.name
    return format_value(value)


def _build_config_panel(run: Run, translate: Translator) -> Markup:
    rows = [
        (format_flag(name), _format_setting(name, value))
        for name, value in run.config.to_mapping().items()
        if value not in (None, "")
    ]
    table = html.build_table((translate("compare.setting"), run.id), rows)
    return html.build_panel(translate("report.settings"), table)
