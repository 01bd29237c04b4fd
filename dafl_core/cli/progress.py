"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import sys
import time
from datetime import timedelta
from typing import Any

from tqdm import tqdm

from dafl_core.cli.console import escape_control_characters, format_profile
from dafl_core.jobs.run_job import RunCallback
from dafl_core.jobs.sweep_job import SweepCallback
from dafl_core.storage.run import Run
from dafl_core.storage.schema import Progress, RunProfile, Stage, State
from dafl_core.storage.sweep import Sweep

_BAR_FORMAT = "{percentage:3.0f}% |{bar}| {desc}"
# A log gets a line for each phase, for each tenth of the work, and at least once a minute.
_LINES_PER_JOB, _MAX_LINE_INTERVAL_SECONDS = 10, 60
_STAGE_NAMES = {
    Stage.SYNTHESIS: "generating images",
    Stage.SENSITIVITY: "measuring the teacher's sensitivity",
    Stage.SEARCH: "choosing the student",
    Stage.TRAINING: "the student is ready",  # before its first step
}


class ProgressDisplay:
    def __init__(self) -> None:
        self._bar: Any = None
        self._line_key: tuple[str, int] | None = None
        self._line_time = 0.0

    def show_progress(self, fraction: float, text: str, phase: str = "") -> None:
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(total=1.0, bar_format=_BAR_FORMAT)
            self._bar.n = fraction
            self._bar.set_description_str(text)
            return
        key, now = (phase, int(_LINES_PER_JOB * fraction)), time.monotonic()
        if key != self._line_key or now - self._line_time > _MAX_LINE_INTERVAL_SECONDS:
            print(f"{fraction:4.0%} {text}", file=sys.stderr)
            self._line_key, self._line_time = key, now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class RunProgress(ProgressDisplay, RunCallback):
    def on_queued(self) -> None:
        print("Waiting for another run to finish.", file=sys.stderr)

    def on_train_start(self, profile: RunProfile) -> None:
        print(format_profile(profile), file=sys.stderr)
        self._is_searched = profile.is_student_pending

    def on_progress(self, progress: Progress) -> None:
        text = phase = _STAGE_NAMES[progress.stage]
        if progress.is_selecting:
            text += f" ({progress.stage_fraction:.0%})"
        if progress.step:
            phase, loss = "training", progress.losses["distillation"]
            text = f"step {progress.step:,}, distillation loss {loss:.3f}"
        if progress.remaining_seconds:
            # A search may choose a student that needs no training.
            bound = "at most " if self._is_searched and not progress.step else ""
            text += f", {bound}{progress.remaining_seconds:,.0f} s left"
        self.show_progress(progress.fraction, text, phase)

    def on_train_end(self) -> None:
        self.close()
        print("Scoring and saving the student.", file=sys.stderr)


class SweepProgress(ProgressDisplay, SweepCallback):
    def on_sweep_start(self, sweep: Sweep, profile: RunProfile) -> None:
        self._trial_count = len(sweep.read_trials())
        unfinished_count = len(sweep.list_unfinished_indices())
        print(format_profile(profile), file=sys.stderr)
        print(f"{unfinished_count} of {self._trial_count} trials to run.", file=sys.stderr)

    def on_progress(self, progress: Progress) -> None:
        remaining = timedelta(seconds=round(progress.remaining_seconds or 0))
        text = f"{progress.step} of {self._trial_count} trials, {remaining} left"
        self.show_progress(progress.fraction, text)

    def on_trial_end(self, run: Run) -> None:
        if (status := run.status).state == State.FAILED:
            message = escape_control_characters(f"Run {run.id} failed: {status.message}")
            tqdm.write(message, file=sys.stderr)
