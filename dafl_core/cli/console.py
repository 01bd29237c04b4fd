"""Progress bars and text output for runs and sweeps."""

import sys
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from tqdm import tqdm

from dafl_core.config.sweep_config import GRID
from dafl_core.jobs.run_job import RunCallback
from dafl_core.jobs.sweep_job import SweepCallback
from dafl_core.reporting.candidate_text import format_quality
from dafl_core.reporting.published import PUBLISHED_ACCURACIES
from dafl_core.storage.run import Run
from dafl_core.storage.run_summary import RunSummary
from dafl_core.storage.schema import Deployment, Evaluation, Progress, RunEstimate, State
from dafl_core.storage.sweep import Sweep
from dafl_core.storage.sweep_results import SeedStatistics, SweepResults

_BAR_FORMAT = "{percentage:3.0f}% |{bar}| {desc}"
_INIT_DESCRIPTIONS = {
    "inherit": "inherited weights",
    "continued": "the earlier run",
    "scratch": "scratch",
}


class RunProgressBar(RunCallback):
    def on_queued(self) -> None:
        print("Waiting for another run to finish.", file=sys.stderr)

    def on_train_start(self, estimate: RunEstimate) -> None:
        print(format_estimate(estimate), file=sys.stderr)
        self._bar = tqdm(total=1.0, bar_format=_BAR_FORMAT)

    def on_progress(self, progress: Progress) -> None:
        self._bar.n = progress.fraction
        text = "learning images from the teacher"
        if progress.step:
            text = (
                f"step {progress.step:,}, distillation loss {progress.losses['distillation']:.3f}"
            )
        if progress.remaining_seconds:
            text += f", {progress.remaining_seconds:.0f} s left"
        self._bar.set_description_str(text)

    def on_train_end(self) -> None:
        self._bar.close()
        print("Scoring and saving the student.", file=sys.stderr)


class SweepProgressBar(SweepCallback):
    _bar: Any = None

    def on_sweep_start(self, sweep: Sweep, estimate: RunEstimate) -> None:
        self._trial_count = len(sweep.read_trials())
        unfinished_count = len(sweep.list_unfinished_indices())
        print(format_estimate(estimate), file=sys.stderr)
        print(f"{unfinished_count} of {self._trial_count} trials to run.", file=sys.stderr)
        self._bar = tqdm(total=1.0, bar_format=_BAR_FORMAT)

    def on_progress(self, progress: Progress) -> None:
        self._bar.n = progress.fraction
        remaining = timedelta(seconds=round(progress.remaining_seconds or 0))
        self._bar.set_description_str(
            f"{progress.step} of {self._trial_count} trials, {remaining} left"
        )

    def on_trial_end(self, run: Run) -> None:
        if (status := run.status).state == State.FAILED:
            message = escape_control_characters(f"Run {run.id} failed: {status.message}")
            self._bar.write(message, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def escape_control_characters(text: str) -> str:
    """Replaces newlines and terminal control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_estimate(estimate: RunEstimate) -> str:
    profiles = {"Teacher": estimate.teacher, "Student": estimate.student}
    lines = [
        f"{role:<8} {profile.parameters:>12,} parameters {profile.flops / 1e6:>10,.2f} MFLOPs"
        + (f" {profile.latency_ms:>8.3f} ms in ONNX Runtime" if profile.latency_ms else "")
        for role, profile in profiles.items()
    ]
    if estimate.is_student_pending:
        lines[1] = "The student is chosen once images have been learned from the teacher."
    if estimate.teacher_accuracy is not None:
        lines.append(
            f"The teacher scores {estimate.teacher_accuracy:.2%} on {_format_dataset(estimate)}."
        )
    lines.append(
        f"The student starts from {_INIT_DESCRIPTIONS[estimate.init]}. A step takes about "
        f"{1000 * estimate.step_seconds:,.0f} ms on the {estimate.device}."
    )
    if estimate.budget_seconds:
        lines.append(
            f"The budget is {estimate.budget_seconds:g} s, about {estimate.expected_steps:,} steps."
        )
    lines += [f"note: {escape_control_characters(note)}" for note in estimate.notes]
    lines += [f"warning: {escape_control_characters(warning)}" for warning in estimate.warnings]
    if estimate.suggested_seconds:
        lines.append(
            "warning: the budget is probably too short for this teacher. "
            f"Try --seconds {estimate.suggested_seconds} or more."
        )
    return "\n".join(lines)


def format_accuracy(result: RunSummary | Evaluation, subject: str = "Student") -> str:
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
    rows = [("model", "precision", "resolution", "ms", "speed-up", "kB", quality, "")]
    rows += [
        (
            item.variant.model,
            item.variant.precision,
            str(max(item.variant.resolution)),
            f"{item.latency_ms:.3g}",
            f"{teacher.latency_ms / item.latency_ms:.2f}",
            f"{item.bytes / 1000:,.0f}",
            format_quality(item),
            "the run's student" if item is deployment.candidates[1] else "",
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


def _format_dataset(
    result: RunEstimate | RunSummary | SweepResults | Evaluation | Deployment,
) -> str:
    return f"{escape_control_characters(str(result.eval_name))} ({result.eval_size:,} images)"
