"""A run as one flat record: the API's result, the output of --json, and a CSV row."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass, fields

from dafl_core.errors import DaflError, Message
from dafl_core.storage.quality_warnings import list_run_warnings
from dafl_core.storage.run import ModelFile, Run
from dafl_core.storage.schema import ClassRecall, RunSegment
from dafl_core.storage.store import RunStore

_NON_CSV_FIELDS = ("folder", "recall_by_class")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The field names are released. Accuracies are from 0 to 1, or None if not measured."""

    run: str
    folder: str
    name: str
    created: str
    state: str
    message: str
    teacher: str
    student: str
    recipe: str
    data_free: bool
    init: str | None
    alpha: float
    beta: float
    onehot: float
    seed: int
    seconds: float
    steps: int
    accuracy: float | None
    teacher_accuracy: float | None
    agreement: float | None
    eval_name: str | None
    eval_size: int | None
    student_parameters: int | None
    teacher_parameters: int | None
    effective_classes: float | None
    collapsed: bool | None
    real_images: int | None
    # The totals include the runs that this one continues.
    total_seconds: float
    total_steps: int
    weight_changes: int  # made during training; `alpha`, `beta` and `onehot` are the initial ones
    synthetic_agreement: float | None
    # The range of the agreement on real images, estimated without any.
    estimated_agreement_low: float | None
    estimated_agreement_high: float | None
    selected_on_real_data: bool
    precision: str | None
    resolution: int | None  # the longer side
    # Measured in ONNX Runtime, for one batch.
    latency_ms: float | None
    teacher_latency_ms: float | None
    speedup: float | None
    # Of the ONNX files that were timed.
    student_bytes: int | None
    teacher_bytes: int | None
    recall_by_class: list[ClassRecall]  # from the same evaluation as `accuracy`
    warnings: list[Message]  # empty for a good student


def count_real_images(history: list[RunSegment]) -> int:
    # Not the sum: a continued run usually trains on the same images again.
    return max(segment.real_image_count for segment in history)


def summarize_run(run: Run) -> RunSummary:
    config, status = run.config, run.status
    profile, metrics = run.profile if run.has_started else None, status.final_metrics
    evaluation, history = run.get_primary_evaluation(), run.list_history()
    scored = evaluation or profile
    agreement_estimate = metrics.agreement_estimate if metrics else None
    return RunSummary(
        run=run.id,
        folder=str(run.directory),
        name=run.name,
        created=run.created.isoformat(timespec="seconds"),
        state=status.state.value,
        message=status.message,
        teacher=config.teacher,
        student="searched" if config.searches_student else config.student,
        recipe=config.recipe,
        data_free=all(segment.data_free for segment in history),
        init=profile.init if profile else None,
        alpha=config.alpha,
        beta=config.beta,
        onehot=config.onehot,
        seed=config.seed,
        seconds=status.progress.seconds,
        steps=status.progress.step,
        accuracy=evaluation.accuracy if evaluation else None,
        teacher_accuracy=scored.teacher_accuracy if scored else None,
        agreement=evaluation.agreement if evaluation else None,
        eval_name=scored.eval_name if scored else None,
        eval_size=scored.eval_size if scored else None,
        student_parameters=profile.student.parameters if profile else None,
        teacher_parameters=profile.teacher.parameters if profile else None,
        effective_classes=metrics.effective_classes if metrics else None,
        collapsed=metrics.collapsed if metrics else None,
        real_images=count_real_images(history) if metrics else None,
        total_seconds=sum(segment.seconds for segment in history),
        total_steps=sum(segment.steps for segment in history),
        weight_changes=len(run.read_weight_changes()),
        synthetic_agreement=metrics.synthetic_agreement if metrics else None,
        estimated_agreement_low=agreement_estimate.low if agreement_estimate else None,
        estimated_agreement_high=agreement_estimate.high if agreement_estimate else None,
        selected_on_real_data=any(segment.selected_on_real_data for segment in history),
        precision=profile.precision if profile else None,
        resolution=max(run.get_stored_spec("student").resolution) if profile else None,
        latency_ms=profile.student.latency_ms if profile and profile.speedup else None,
        teacher_latency_ms=profile.teacher.latency_ms if profile and profile.speedup else None,
        speedup=profile.speedup if profile else None,
        student_bytes=_get_file_bytes(run, "student") if profile else None,
        teacher_bytes=_get_file_bytes(run, "teacher") if profile else None,
        recall_by_class=evaluation.recall_by_class if evaluation else [],
        warnings=list_run_warnings(run),
    )


def summarize_store(store: RunStore) -> tuple[list[RunSummary], list[str]]:
    """The readable runs, newest first, and the IDs of the damaged ones."""
    summaries, damaged_ids = [], []
    for run in store.list_runs():
        try:
            summaries.append(summarize_run(run))
        except DaflError:
            damaged_ids.append(run.id)
    return summaries, damaged_ids


def encode_csv(summaries: Iterable[RunSummary]) -> bytes:
    """UTF-8 with a byte order mark, without which Excel misreads non-ASCII text."""
    names = [field.name for field in fields(RunSummary) if field.name not in _NON_CSV_FIELDS]
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(names)
    for summary in summaries:
        writer.writerow([_escape_formula(getattr(summary, name)) for name in names])
    return text.getvalue().encode("utf-8-sig")


def _get_file_bytes(run: Run, model: str) -> int | None:
    """Without a timed file, the size of the stored graph, if there is one."""
    is_teacher = model == "teacher"
    profile = run.profile.teacher if is_teacher else run.profile.student
    path = run.get_model_path(ModelFile.TEACHER_ONNX if is_teacher else run.student_graph_file)
    return profile.file_bytes or (path.stat().st_size if path.exists() else None)


def _escape_formula(value: object) -> object:
    if isinstance(value, list):
        value = " ".join(value)
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value
