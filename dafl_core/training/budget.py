"""A run's time or step budget. Its timer stops while the caller evaluates the student."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_SETUP_FRACTION = 0.99


class TrainingBudget:
    """Limited by `max_seconds` if that is given, and by `max_steps` otherwise."""

    def __init__(self, *, max_seconds: float | None = None, max_steps: int | None = None) -> None:
        self.max_seconds, self.max_steps = max_seconds, max_steps
        self._accumulated_seconds = self._training_start_fraction = 0.0
        self._start_time: float | None = None
        self._previous_fraction: float | None = None

    @property
    def seconds(self) -> float:
        if self._start_time is None:
            return self._accumulated_seconds
        return self._accumulated_seconds + time.perf_counter() - self._start_time

    @contextmanager
    def run_timer(self, is_running: bool = True) -> Iterator[None]:
        """Starts or stops the timer, and restores its state on exit."""
        was_running = self._start_time is not None
        self._set_timer(is_running)
        try:
            yield
        finally:
            self._set_timer(was_running)

    def _set_timer(self, is_running: bool) -> None:
        self._accumulated_seconds = self.seconds
        self._start_time = time.perf_counter() if is_running else None

    def get_fraction(self, step: int) -> float:
        """The used fraction of the budget after `step` steps, from 0 to 1."""
        if self.max_seconds:
            return min(self.seconds / self.max_seconds, 1.0)
        return min(step / (self.max_steps or 1), 1.0)

    def start_training_phase(self) -> None:
        """Marks the end of the setup and of the generator's warmup."""
        self._training_start_fraction = min(self.get_fraction(0), _MAX_SETUP_FRACTION)

    def get_training_fraction(self, step: int) -> float:
        """The used fraction of what remained of the budget at `start_training_phase`."""
        start_fraction = self._training_start_fraction
        return (self.get_fraction(step) - start_fraction) / (1 - start_fraction)

    def get_warmup_fraction(self, update_count: int, warmup_fraction: float) -> float:
        """The completed fraction of a warmup that takes `warmup_fraction` of the budget.

        `update_count` is the number of generator updates so far.
        """
        if self.max_seconds:
            return min(self.get_fraction(0) / warmup_fraction, 1.0)
        # Without training steps, the budget counts the updates themselves.
        updates_per_step = warmup_fraction / (1 - warmup_fraction) if warmup_fraction < 1 else 1
        return min(update_count / ((self.max_steps or 1) * updates_per_step), 1.0)

    def is_exhausted(self, step: int) -> bool:
        """Call once per step. True if over half of a step like the last would exceed the budget."""
        fraction = self.get_fraction(step)
        increment = 0.0 if self._previous_fraction is None else fraction - self._previous_fraction
        self._previous_fraction = fraction
        return fraction + increment / 2 >= 1
