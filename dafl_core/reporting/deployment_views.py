"""The Deploy page's chart, its tables and its race."""

import plotly.graph_objects as go
from markupsafe import Markup

from dafl_core.errors import Message
from dafl_core.reporting import evaluation_views, html, palette
from dafl_core.reporting.candidate_text import format_quality, format_worst_class
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.plotly_charts import create_figure
from dafl_core.reporting.run_views import format_latency, format_run_warnings, list_run_messages
from dafl_core.storage.file_warnings import list_speed_warnings
from dafl_core.storage.quality_warnings import list_teacher_warnings
from dafl_core.storage.run import Run
from dafl_core.storage.schema import CandidateMetrics, Deployment, LayerTiming

_ROLE_COLORS = {
    "teacher": palette.TEACHER,
    "baseline": palette.BASELINE,
    "student": palette.STUDENT,
}


def get_role(deployment: Deployment, candidate: CandidateMetrics) -> str:
    """A baseline is the teacher, quantized or resized without training."""
    if candidate.spec.model == "student":
        return "student"
    return "teacher" if candidate == deployment.candidates[0] else "baseline"


def format_candidate(
    deployment: Deployment, candidate: CandidateMetrics, translate: Translator
) -> str:
    return translate(
        "deploy.candidate",
        role=translate(f"role.{get_role(deployment, candidate)}"),
        precision=candidate.spec.precision,
        side=max(candidate.spec.resolution),
    )


def format_headline(
    run: Run, deployment: Deployment, candidate: CandidateMetrics, translate: Translator
) -> str:
    """It asks for a check if any warning applies to `candidate`."""
    run_warnings = (
        _list_run_warnings(run)
        if candidate == deployment.candidates[1]
        else list_teacher_warnings(run, run.list_evaluations())
    )
    text = _format_measurements(deployment, candidate, translate)
    has_warnings = run_warnings or deployment.warnings or candidate.warnings
    return f"{translate('verdict.check')} {text}" if has_warnings else text


def build_warnings(
    run: Run, deployment: Deployment, candidate: CandidateMetrics, translate: Translator
) -> list[Markup]:
    """One notice each for the teacher check, for `candidate` and for the run."""
    run_warnings, is_student = _list_run_warnings(run), candidate == deployment.candidates[1]

    def format_warnings(warnings: list[Message], omitted: list[Message]) -> str:
        return " ".join(translate.format_message(text) for text in warnings if text not in omitted)

    texts = [format_warnings(deployment.warnings, run_warnings)]
    if text := format_warnings(candidate.warnings, run_warnings if is_student else []):
        texts.append(f"{format_candidate(deployment, candidate, translate)}: {text}")
    if text := format_run_warnings(run, run_warnings, translate):
        texts.append(text if is_student else translate("deploy.run_warnings", warnings=text))
    return [html.build_notice(text, warning=True) for text in texts if text]


def _list_run_warnings(run: Run) -> list[Message]:
    """Without the one about speed, which a deployment has measured again."""
    speed_warnings = list_speed_warnings(run.profile.speedup)
    return [text for text in list_run_messages(run) if text not in speed_warnings]


def build_recall_panel(
    deployment: Deployment, candidate: CandidateMetrics, translate: Translator
) -> Markup:
    if not candidate.recall_by_class:
        key = "deploy.recall_not_stored" if deployment.eval_name else "deploy.recall_unknown"
        return html.build_container("note", translate(key))
    return html.build_panel(
        translate("recall.title", name=deployment.eval_name),
        evaluation_views.build_recall_table(
            candidate.recall_by_class, translate("deploy.this_file"), translate
        ),
        note=translate("recall.note"),
    )


def _format_measurements(
    deployment: Deployment, candidate: CandidateMetrics, translate: Translator
) -> str:
    teacher = deployment.candidates[0]
    name, speedup = (
        format_candidate(deployment, candidate, translate),
        teacher.latency_ms / candidate.latency_ms,
    )
    if candidate.accuracy is None:
        return translate(
            "deploy.estimated", name=name, speedup=speedup, range=format_quality(candidate)
        )
    return translate(
        "deploy.measured",
        name=name,
        speedup=speedup,
        accuracy=candidate.accuracy,
        teacher=teacher.accuracy,
    )


def format_method_note(deployment: Deployment, translate: Translator) -> str:
    setting = deployment.setting
    note = translate("deploy.setting", batch=setting.batch_size, threads=setting.thread_count)
    if deployment.eval_name is None:
        return f"{note} {translate('deploy.estimate_note')}"
    images = translate("run.measured_on", name=deployment.eval_name, size=deployment.eval_size)
    return f"{note} {images} {translate('deploy.selection_note')}"


def create_tradeoff_chart(
    deployment: Deployment, selected_index: int, translate: Translator
) -> go.Figure:
    """Each point's `customdata` is its index among the candidates."""
    is_measured, traces = deployment.eval_name is not None, []
    for role, color in _ROLE_COLORS.items():
        points = {
            index: item
            for index, item in enumerate(deployment.candidates)
            if get_role(deployment, item) == role
        }
        estimates = [item.agreement_estimate for item in points.values()]
        error_bars = {
            "array": [item.high - item.expected for item in estimates],
            "arrayminus": [item.expected - item.low for item in estimates],
            "thickness": 1,
        }
        traces.append(
            go.Scatter(
                x=[item.latency_ms for item in points.values()],
                y=[
                    item.accuracy if is_measured else item.agreement_estimate.expected
                    for item in points.values()
                ],
                error_y=None if is_measured else error_bars,
                customdata=list(points),
                text=[format_candidate(deployment, item, translate) for item in points.values()],
                hovertemplate="%{text}<br>%{x:.3g} ms, %{y:.2%}<extra></extra>",
                name=translate(f"role.{role}"),
                mode="markers",
                unselected={"marker": {"opacity": 1}},
                marker={
                    "color": color,
                    "opacity": 1,
                    "size": [22 if index == selected_index else 13 for index in points],
                    "symbol": [
                        "diamond" if item.spec.precision == "int8" else "circle"
                        for item in points.values()
                    ],
                    "line": {
                        "width": [3 * (index == selected_index) for index in points],
                        "color": palette.GENERATED,
                    },
                },
            )
        )
    x_axis = {"title": translate("deploy.latency_axis"), "rangemode": "tozero"}
    y_axis = {"title": _get_quality_label(deployment, translate), "tickformat": ".1%"}
    return create_figure(traces, x_axis, y_axis, height=360)


def build_candidate_table(deployment: Deployment, translate: Translator) -> Markup:
    header = [translate(f"deploy.{key}") for key in ("file", "latency", "speedup")]
    header += [translate("stat.size"), _get_quality_label(deployment, translate)]
    has_recalls = any(item.recall_by_class for item in deployment.candidates)
    header += [translate("deploy.worst_class")] * has_recalls
    rows = [
        (
            format_candidate(deployment, item, translate) + " ⚠" * bool(item.warnings),
            format_latency(item.latency_ms),
            f"{deployment.candidates[0].latency_ms / item.latency_ms:.2f}×",
            html.format_si(item.bytes, "B"),
            format_quality(item),
            *[format_worst_class(item)] * has_recalls,
        )
        for item in sorted(deployment.candidates, key=lambda item: -item.latency_ms)
    ]
    return html.build_table(header, rows)


def build_layer_table(deployment: Deployment, translate: Translator) -> Markup:
    """A layer that only one network has is blank for the other."""
    networks = [
        {layer.name: layer for layer in layers}
        for layers in (deployment.teacher_layers, deployment.student_layers)
    ]

    def format_cells(layer: LayerTiming | None) -> tuple[str, str]:
        return (f"{layer.width:,}", format_latency(layer.latency_ms)) if layer else ("–", "–")

    header = [translate("deploy.layer")] + [
        f"{translate(f'role.{role}')}: {translate(f'deploy.{column}')}"
        for role in ("teacher", "student")
        for column in ("width", "time")
    ]
    rows = [
        (name, *(cell for layers in networks for cell in format_cells(layers.get(name))))
        for name in networks[0] | networks[1]
    ]
    return html.build_container(
        "stack",
        html.build_table(header, rows),
        html.build_container("note", translate("deploy.layer_note")),
    )


def build_race(
    names: list[str], image_counts: list[int], progress: float, translate: Translator
) -> Markup:
    """The leader's bar has the length `progress`, from 0 to 1."""
    return html.build_bar_list(
        (
            name,
            progress * count / max(1, *image_counts),
            translate("deploy.images", count=count),
            color,
        )
        for name, count, color in zip(
            names, image_counts, (palette.TEACHER, palette.STUDENT), strict=True
        )
    )


def _get_quality_label(deployment: Deployment, translate: Translator) -> str:
    return translate("deploy.accuracy" if deployment.eval_name else "deploy.agreement")
