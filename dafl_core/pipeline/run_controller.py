"""Applies the dashboard's requests to a run in training: loss weights, pause and single steps."""

import time
from collections.abc import Callable

from dafl_core.pipeline.recorder import RunRecorder
from dafl_core.storage.control import read_control
from dafl_core.storage.schema import RunControl, WeightChange

_POLL_INTERVAL_SECONDS = 0.1


class RunController:
    """It acts between two reports, while the budget's timer is stopped."""

    def __init__(
        self, recorder: RunRecorder, should_stop: Callable[[], bool], *, accepts_weights: bool
    ) -> None:
        self._run, self._recorder, self._source = (
            recorder.run,
            recorder,
            recorder.prepared.setup.source,
        )
        self._should_stop, self._accepts_weights = should_stop, accepts_weights
        self._control, self._weights = RunControl(), self._run.get_current_weights()
        self._completed_step_count, self._next_poll_time = 0, 0.0

    def should_report(self, steps_since_report: int) -> bool:
        """True if there is a new request, or if a single step has completed."""
        if self._control.is_paused:
            return steps_since_report >= self._recorder.prepared.setup.recipe.source.update_interval
        if time.monotonic() < self._next_poll_time:
            return False
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        return read_control(self._run) != self._control

    def apply_requests(self) -> None:
        """Blocks while the run is paused."""
        has_paused = False
        while True:
            self._control = control = read_control(self._run)
            self._apply_weights(control)
            if not control.is_paused or self._should_stop():
                self._completed_step_count = control.step_count
                break
            if self._completed_step_count < control.step_count:
                self._completed_step_count += 1
                return
            if not has_paused:
                self._recorder.write_snapshot()
                self._recorder.write_status(is_paused=True)
                has_paused = True
            time.sleep(_POLL_INTERVAL_SECONDS)
        if has_paused:
            self._recorder.write_status()

    def _apply_weights(self, control: RunControl) -> None:
        if not self._accepts_weights or control.weights in (None, self._weights):
            return
        assert control.weights is not None
        self._weights, progress = control.weights, self._recorder.progress
        # The scrubber then has the last state under the previous weights.
        self._recorder.write_snapshot()
        self._source.loss_weights = self._weights.by_loss_name  # prefetched batches are unaffected
        self._run.append_weight_change(
            WeightChange(step=progress.step, seconds=progress.seconds, weights=self._weights)
        )
