"""A sweep's label, method note and progress."""

from datetime import timedelta

from markupsafe import Markup

from dafl_core.config.sweep_config import GRID
from dafl_core.reporting import html
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.run_views import format_step_count, format_teacher_name
from dafl_core.reporting.sweep_charts import WARNING_SIGN, format_variant_label
from dafl_core.storage.schema import State
from dafl_core.storage.sweep import Sweep
from dafl_core.storage.sweep_results import SweepResults

_MAX_ERROR_COUNT = 3
_MAX_WARNING_COUNT = 4


def format_sweep_label(sweep: Sweep | SweepResults, translate: Translator) -> str:
    """A SweepResults is labeled as recorded."""
    if isinstance(sweep, SweepResults):
        return f"{sweep.teacher} · {translate('run.recorded')}"
    config, base_config = sweep.config, sweep.config.base_config
    name = base_config.name or format_teacher_name(base_config.teacher)
    if config.kind == GRID:
        name += f" {base_config.recipe} {len(config.alpha)}×{len(config.beta)}×{len(config.seed)}"
    return f"{name} · {sweep.id[-6:]}"


def build_results_notes(results: SweepResults, translate: Translator) -> list[Markup]:
    """The method, then the worst seed's warnings for each cell or row, worst first."""
    warnings: dict[str, str] = {}
    for trial in sorted(results.scores, key=lambda trial: trial.value):
        if trial.warnings:
            label = f"α = {trial.alpha:g}, β = {trial.beta:g}"
            if results.kind == "compression":
                label = f"{translate('role.student')} {trial.row}"
            elif results.kind != GRID:
                label = format_variant_label(results.kind, trial.row, translate)
            text = " ".join(map(translate.format_message, trial.warnings))
            warnings.setdefault(label, f"{WARNING_SIGN} {label}: {text}")
    elements = [html.build_notice(text, warning=True) for text in warnings.values()]
    if (hidden_count := len(elements) - _MAX_WARNING_COUNT) > 0:
        note = html.build_container("note", translate("sweep.more_warnings", count=hidden_count))
        elements[_MAX_WARNING_COUNT:] = [note]
    return [_build_method_note(results, translate), *elements]


def _build_method_note(results: SweepResults, translate: Translator) -> Markup:
    """The evaluation set, seed count, budget, hardware and command that produced `results`."""
    evaluation = (
        translate("run.measured_on", name=results.eval_name, size=results.eval_size)
        if results.eval_name
        else translate("sweep.no_labels")
    )
    step_counts = sorted({trial.steps for trial in results.scores})
    # A recording may give some variants a budget in steps and the others one in seconds.
    budget = format_step_count(step_counts[0], translate)
    if len(step_counts) > 1:
        budget = translate("sweep.step_range", low=step_counts[0], high=step_counts[-1])
    if results.seconds:
        budget = translate("sweep.seconds", seconds=results.seconds, steps=budget)
    method = translate(
        "sweep.method",
        seeds=len({trial.seed for trial in results.scores}),
        budget=budget,
        hardware="; ".join(results.hardware),
    )
    command = Markup("<br><code>{}</code>").format(results.command)
    return html.build_container("note", f"{evaluation} {method} ", command)


def build_sweep_progress(sweep: Sweep, translate: Translator) -> list[Markup]:
    """The sweep's state and, once it is inactive, the distinct errors of its failed trials."""
    status = sweep.status
    elements = []
    if status.state == State.QUEUED:
        elements.append(html.build_notice(translate("sweep.queued")))
    elif status.state == State.RUNNING:
        progress = status.progress
        text = translate(
            "sweep.progress" if progress.remaining_seconds else "sweep.progress_without_time",
            done=progress.step,
            total=len(sweep.read_trials()),
            left=timedelta(seconds=round(progress.remaining_seconds or 0)),
        )
        bar = html.build_progress_bar(progress.fraction)
        elements.append(html.build_container("panel", text, bar))
    elif status.state != State.FINISHED:
        state_label = translate(f"state.{status.state.value}")
        text = f"{state_label}. {translate.format_message(status.message)}"
        elements.append(html.build_notice(text, warning=True))
    if not status.state.is_active:
        statuses = [run.status for run in sweep.list_runs()]
        errors = sorted({item.message for item in statuses if item.state == State.FAILED})
        elements += [
            html.build_notice(translate.format_message(error), warning=True)
            for error in errors[:_MAX_ERROR_COUNT]
        ]
    return elements
