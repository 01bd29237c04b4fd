"""Text output for runs, evaluations, exports and sweeps."""

import sys
from collections.abc import Iterable, Sequence

from dafl_core.config.choices import RUNTIME_NAMES
from dafl_core.config.sweep_config import GRID
from dafl_core.reporting.candidate_text import format_quality, format_worst_class
from dafl_core.reporting.published import PUBLISHED_ACCURACIES
from dafl_core.storage.export_result import ExportResult
from dafl_core.storage.run_summary import RunSummary
from dafl_core.storage.schema import Deployment, Evaluation, RunProfile
from dafl_core.storage.sweep import Sweep
from dafl_core.storage.sweep_results import SeedStatistics, SweepResults

_MAX_LISTED_CLASSES = 20
_INIT_DESCRIPTIONS = {
    "inherit": "inherited weights",
    "continued": "the earlier run",
    "scratch": "scratch",
}


def escape_control_characters(text: str) -> str:
    """Replaces newlines and terminal control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_profile(profile: RunProfile) -> str:
    models = {"Teacher": profile.teacher, "Student": profile.student}
    lines = [
        f"{role:<8} {model.parameters:>12,} parameters {model.flops / 1e6:>10,.2f} MFLOPs"
        + (f" {model.latency_ms:>8.3f} ms in ONNX Runtime" if model.latency_ms else "")
        for role, model in models.items()
    ]
    if profile.is_student_pending:
        lines[1] = "The student is chosen once images have been learned from the teacher."
    if profile.teacher_accuracy is not None:
        lines.append(
            f"The teacher scores {profile.teacher_accuracy:.2%} on {_format_dataset(profile)}."
        )
    if profile.is_student_teacher and not profile.is_student_pending:
        lines[1] = "The teacher is not changed. The budget generates images for its calibration."
    else:
        lines.append(
            f"The student starts from {_INIT_DESCRIPTIONS[profile.init]}. A step takes about "
            f"{1000 * profile.step_seconds:,.0f} ms on the {profile.device}."
        )
        if profile.budget_seconds:
            steps = f"about {profile.expected_steps:,} steps"
            lines.append(f"The budget is {profile.budget_seconds:g} s, {steps}.")
    lines += [f"note: {escape_control_characters(note)}" for note in profile.notes]
    lines += [f"warning: {escape_control_characters(w)}" for w in list_profile_warnings(profile)]
    return "\n".join(lines)


def list_profile_warnings(profile: RunProfile) -> list[str]:
    warnings: list[str] = [*profile.warnings, *profile.student_warnings]
    if profile.suggested_seconds:
        budget = f"--seconds {profile.suggested_seconds}"
        if profile.budget_seconds is None:
            budget = f"--steps {profile.min_useful_steps}"
        warnings.append(f"the budget is probably too short for this teacher. Try {budget} or more.")
    return warnings


def format_evaluation(evaluation: Evaluation) -> str:
    """With many classes, it lists those whose recall falls most."""
    recalls = evaluation.recall_by_class
    lines = [format_accuracy(evaluation)]
    if len(recalls) > _MAX_LISTED_CLASSES:
        lines.append(f"Of {len(recalls):,} classes, these lose the most; --json has them all.")
        recalls = sorted(recalls, key=lambda item: item.recall - item.teacher_recall)
    rows = [("class", "images", "recall", "teacher's recall")]
    rows += [
        (item.name, f"{item.count:,}", f"{item.recall:.1%}", f"{item.teacher_recall:.1%}")
        for item in recalls[:_MAX_LISTED_CLASSES]
    ]
    removal = f"`dafl evaluate RUN --remove {evaluation.eval_id}` removes this evaluation."
    return "\n".join([*lines, _format_table(rows), removal])


def format_export(result: ExportResult) -> str:
    lines = []
    for file in result.files:
        lines.append(f"Wrote {file.path} ({_format_size(file.bytes)})")
        if file.input and file.output:
            lines += [f"  input:  {file.input}", f"  output: {file.output}"]
    if result.accuracy is not None:
        has_onnx = any(file.format == "onnx" for file in result.files)
        lines.append(format_accuracy(result, "The ONNX file" if has_onnx else "Student"))
    elif (low := result.estimated_agreement_low) and (high := result.estimated_agreement_high):
        lines.append(format_agreement_range(low, high))
    runtime = RUNTIME_NAMES[result.runtime]
    if result.speedup:
        lines.append(f"In {runtime} it is {result.speedup:.2f} times as fast as the teacher.")
    elif result.runtime != "onnxruntime":
        lines.append(f"Its speed in {runtime} was not measured. Test it there.")
    return "\n".join(map(escape_control_characters, lines))


def format_accuracy(
    result: RunSummary | Evaluation | ExportResult, subject: str = "Student"
) -> str:
    if result.accuracy is None:
        return "Accuracy is unknown. Measure it with `dafl evaluate RUN --data PATH`."
    return (
        f"{subject} {result.accuracy:.2%}, teacher {result.teacher_accuracy:.2%}, on "
        f"{_format_dataset(result)}. They agree on {result.agreement:.2%}."
    )


def format_agreement_range(low: float, high: float) -> str:
    return (
        f"Estimate, made without real images: it agrees with the teacher on {low:.1%} to "
        f"{high:.1%} of them."
    )


def format_run(summary: RunSummary) -> str:
    caveat = ""
    if not summary.data_free:
        cause = "was selected" if summary.selected_on_real_data else "trained"
        caveat = f" It is not data-free: it {cause} on real images."
    if summary.total_steps > summary.steps:
        caveat += (
            f" With the runs that it continues: {summary.total_seconds:.1f} s and "
            f"{summary.total_steps:,} steps."
        )
    if summary.speedup:
        caveat += (
            f"\nIn ONNX Runtime it is {summary.speedup:.2f} times as fast as the teacher: "
            f"{summary.latency_ms:.3g} ms against {summary.teacher_latency_ms:.3g} ms, "
            f"in {summary.precision} at {summary.resolution} pixels."
        )
    if summary.student_bytes and summary.teacher_bytes:
        sizes = _format_size(summary.student_bytes), _format_size(summary.teacher_bytes)
        caveat += "\nIts ONNX file has {}, and the teacher's {}.".format(*sizes)
    if (low := summary.estimated_agreement_low) and (high := summary.estimated_agreement_high):
        caveat += "\n" + format_agreement_range(low, high)
    elif summary.synthetic_agreement is not None:
        caveat += (
            f"\nOn new synthetic images it agrees with the teacher on "
            f"{summary.synthetic_agreement:.0%}."
        )
    return (
        f"Run {escape_control_characters(summary.run)} {summary.state} after "
        f"{summary.seconds:.1f} s and {summary.steps:,} steps.{caveat}\n"
        f"{format_accuracy(summary)}\nSaved in {escape_control_characters(summary.folder)}"
    )


def format_deployment(deployment: Deployment) -> str:
    teacher, setting = deployment.candidates[0], deployment.setting
    quality = "accuracy" if deployment.eval_name else "estimated agreement"
    rows = [
        ("model", "precision", "resolution", "ms", "speed-up", "kB", quality, "worst class", "")
    ]
    rows += [
        (
            item.spec.model,
            item.spec.precision,
            str(max(item.spec.resolution)),
            f"{item.latency_ms:.3g}",
            f"{teacher.latency_ms / item.latency_ms:.2f}",
            f"{item.bytes / 1000:,.0f}",
            format_quality(item),
            format_worst_class(item),
            "! " * bool(item.warnings) + "the run's student" * (item is deployment.candidates[1]),
        )
        for item in sorted(deployment.candidates, key=lambda item: -item.latency_ms)
    ]
    lines = [
        _format_table(rows),
        f"ONNX Runtime; batch size: {setting.batch_size}; threads: {setting.thread_count}.",
    ]
    if deployment.eval_name:
        lines.append(
            f"Measured on {_format_dataset(deployment)}. Choosing by accuracy uses real data."
        )
    if any(item.warnings for item in deployment.candidates):
        lines.append("! marks a file with a warning, which --json and `dafl export` give.")
    lines.append("`dafl export` writes any row, by --model, --precision and --resolution.")
    return "\n".join(lines)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print("warning:", escape_control_characters(warning), file=sys.stderr)


def format_runs_table(summaries: list[RunSummary]) -> str:
    if not summaries:
        return "There are no runs yet. Start one with `dafl distill`."
    rows = [("run", "state", "recipe", "α", "β", "seconds", "accuracy", "measured on", "name")]
    rows += [
        (
            summary.run,
            summary.state + (" (warning)" if summary.warnings else ""),
            summary.recipe + ("" if summary.data_free else " (not data-free)"),
            f"{summary.alpha:g}",
            f"{summary.beta:g}",
            f"{summary.seconds:.1f}",
            "unknown" if summary.accuracy is None else f"{summary.accuracy:.2%}",
            _format_dataset(summary) if summary.eval_name else "",
            summary.name,
        )
        for summary in summaries
    ]
    warnings = (
        escape_control_characters(f"warning: {summary.run}: {warning}")
        for summary in summaries
        for warning in summary.warnings
    )
    return "\n".join([_format_table(rows), *warnings])


def format_sweep_results(sweep: Sweep, results: SweepResults | None) -> str:
    location = f"Saved in {escape_control_characters(str(sweep.directory))}"
    if results is None:
        return location
    if results.teacher_accuracy is None:
        lines = ["Classes in use: mean (minimum–maximum) over seeds. Accuracy needs --eval."]
    else:
        lines = [
            f"Accuracy in % on {_format_dataset(results)}: mean (worst–best) over seeds. "
            f"The teacher scores {100 * results.teacher_accuracy:.2f}."
        ]
    lines.append(_format_grid(results) if results.kind == GRID else _format_variants(results))
    if any(trial.warnings for trial in results.scores):
        lines.append("! marks a cell in which a student has a warning.")
    if results.kind == GRID and results.teacher_accuracy is not None:
        lines.append("Choosing the best cell by this accuracy uses real data.")
    return "\n".join([*lines, location])


def _format_grid(results: SweepResults) -> str:
    grid = results.grid
    alphas, betas = (sorted(set(values)) for values in zip(*grid, strict=True))
    rows = [["", *(f"β = {beta:g}" for beta in betas)]]
    for alpha in alphas:
        cells = (grid.get((alpha, beta)) for beta in betas)
        rows.append([f"α = {alpha:g}", *(_format_statistics(c) if c else "–" for c in cells)])
    return _format_table(rows)


def _format_variants(results: SweepResults) -> str:
    published = PUBLISHED_ACCURACIES.get((results.kind, results.teacher), {})
    rows = [["row", "accuracy", "kB", "paper" if published else ""]]
    for name, statistics in results.rows.items():
        trial = statistics.trials[0]
        rows.append(
            [
                name if trial.data_free else f"{name} (not data-free)",
                _format_statistics(statistics),
                f"{trial.bytes / 1000:,.0f}",
                f"{100 * published[name]:.2f}" if name in published else "",
            ]
        )
    for baseline in results.baselines:
        label = f"{baseline.method}, {baseline.setting}"
        rows.append([label, f"{100 * baseline.accuracy:.2f}", f"{baseline.bytes / 1000:,.0f}", ""])
    return _format_table(rows)


def _format_statistics(statistics: SeedStatistics) -> str:
    scale = 1 if statistics.trials[0].accuracy is None else 100
    marker = " !" if any(trial.warnings for trial in statistics.trials) else ""
    return (
        f"{scale * statistics.mean:.2f} "
        f"({scale * statistics.minimum:.2f}–{scale * statistics.maximum:.2f}){marker}"
    )


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)) for row in rows)
    return "\n".join(escape_control_characters(line).rstrip() for line in lines)


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1000:.1f} kB"


def _format_dataset(
    result: RunProfile | RunSummary | SweepResults | Evaluation | Deployment | ExportResult,
) -> str:
    return f"{escape_control_characters(str(result.eval_name))} ({result.eval_size:,} images)"
