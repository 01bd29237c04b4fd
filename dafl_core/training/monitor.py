"""Reports the progress of every stage, and passes a request to stop to it."""

from collections.abc import Callable, Iterator, Sequence
from copy import replace

from dafl_core.config.recipes import Recipe
from dafl_core.storage.schema import Progress, Stage
from dafl_core.training.budget import TrainingBudget


class StageAborted(Exception):
    """Raised in a stage that is of no use to a stopped run."""


class StageMonitor:
    def __init__(
        self,
        budget: TrainingBudget,
        recipe: Recipe,
        *,
        on_progress: Callable[[Progress], None] = lambda _: None,
        should_stop: Callable[[], bool] = lambda: False,
        should_report: Callable[[int], bool] = lambda _: False,
        step_seconds: float = 0,
    ) -> None:
        """`on_progress` runs with the timer stopped. `step_seconds` is measured before the run.

        `should_report(steps since the last report)` requests an early report.
        """
        self.budget, self.should_stop, self._recipe = budget, should_stop, recipe
        self._on_progress, self._should_report = on_progress, should_report
        self._step_seconds = step_seconds
        self.progress = Progress()  # the latest report
        self._first_step_end_seconds = 0.0
        self.start_stage(Stage.SYNTHESIS)

    def start_stage(self, stage: Stage, unit_count: int = 1, *, aborts: bool = False) -> None:
        """`unit_count` bounds the calls of `track` and `advance`. With `aborts`, both raise
        StageAborted once the run should stop."""
        self._stage, self._unit_count, self._aborts = stage, unit_count, aborts
        self._completed_units = self._next_report_seconds = 0.0
        self._start_seconds = self.budget.seconds

    def is_report_due(self, step_count: int) -> bool:
        is_due = self.budget.seconds >= self._next_report_seconds
        return is_due or self._should_report(step_count)

    def advance(self, units: float = 1) -> None:
        """Call before each unit of work of a stage that has no losses."""
        fraction = min(1, self._completed_units / self._unit_count)
        if self._stage == Stage.EXPORT:  # it is outside the budget
            self._send(replace(self.progress, stage=self._stage, stage_fraction=fraction))
        elif self.is_report_due(self._recipe.source.update_interval):
            self.report({}, fraction)
        if self._aborts and self.should_stop():
            raise StageAborted
        self._completed_units += units

    def track[Item](self, items: Sequence[Item]) -> Iterator[Item]:
        """One unit of work. Once the run should stop, it ends after the current item."""
        self._completed_units += not items
        for item in items:
            self.advance(1 / len(items))
            yield item
            if self.should_stop() and not self._aborts:
                return

    def report(self, losses: dict[str, float], stage_fraction: float, step: int = 0) -> None:
        budget, warmup_fraction = self.budget, self._recipe.source.warmup_fraction
        fraction, seconds = budget.get_fraction(step), budget.seconds
        warmup_progress = stage_fraction if self._stage == Stage.SYNTHESIS else 1
        remaining_seconds: float | None = None
        if budget.max_seconds:
            remaining_seconds = max(0.0, budget.max_seconds - seconds)
        else:
            fraction = (1 - warmup_fraction) * fraction + warmup_fraction * warmup_progress
            # The first step also builds the optimizers, so the measured step stands in for it.
            if step <= 1:
                self._first_step_end_seconds = seconds
            elapsed = seconds - self._first_step_end_seconds + self._step_seconds
            step_count = (budget.max_steps or 0) - step if warmup_fraction < 1 else 0
            # Nothing predicts how long the search takes.
            if self._stage == Stage.TRAINING or not self._recipe.search.is_enabled:
                remaining_seconds = step_count * elapsed / max(step, 1)
                remaining_seconds += (seconds - self._start_seconds) * (1 / warmup_progress - 1)
        if self._stage == Stage.TRAINING and stage_fraction == 1:
            fraction, remaining_seconds = 1.0, 0.0
        self._send(
            Progress(
                step=step,
                seconds=seconds,
                fraction=fraction,
                losses=losses,
                remaining_seconds=remaining_seconds,
                stage=self._stage,
                stage_fraction=stage_fraction,
            )
        )

    def _send(self, progress: Progress) -> None:
        self.progress = progress
        self._next_report_seconds = progress.seconds + self._recipe.trainer.report_seconds
        with self.budget.run_timer(is_running=False):
            self._on_progress(progress)
