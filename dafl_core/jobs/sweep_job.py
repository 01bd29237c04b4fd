"""`execute_sweep`: runs a sweep's unfinished trials, locally or on a Ray cluster."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dafl_core import pipeline
from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import SweepConfig
from dafl_core.errors import DaflError, Message
from dafl_core.jobs import ray_executor
from dafl_core.jobs.run_job import RunCallback, RunRequest, execute_run, handle_stop_signals
from dafl_core.storage.run import ModelFile, Run
from dafl_core.storage.schema import Progress, RunProfile, State, Status
from dafl_core.storage.store import RunStore, StoppedWhileQueuedError
from dafl_core.storage.sweep import Sweep

if TYPE_CHECKING:
    from dafl_core.evaluation.evaluator import TeacherEvaluation

# Loading, evaluation and saving for each trial; assumed until the first trial has been timed.
_INITIAL_OVERHEAD_SECONDS = 2.0
# A queued run polls the store's lock every 0.05 s, so it acquires the lock between two trials.
_TRIAL_INTERVAL_SECONDS = 0.1

type TrialExecutor = LocalExecutor | ray_executor.RayExecutor


class SweepCallback:
    """Receives a sweep's lifecycle events. The default methods do nothing."""

    def on_sweep_start(self, sweep: Sweep, profile: RunProfile) -> None: ...

    def on_progress(self, progress: Progress) -> None: ...

    def on_trial_end(self, run: Run) -> None: ...


class LocalExecutor(RunCallback):
    def __init__(self, store: RunStore, teacher_evaluation: TeacherEvaluation | None) -> None:
        self._store, self._teacher_evaluation = store, teacher_evaluation

    def execute_trials(
        self,
        sweep: Sweep,
        configs: dict[int, RunConfig],
        should_stop: Callable[[], bool],
        on_progress: Callable[[], None],
    ) -> Iterator[Run]:
        """Yields each trial's run when it ends. `configs` is keyed by trial index."""
        self._on_progress = on_progress
        previous_run: Run | None = None
        for index, config in configs.items():
            if should_stop():
                return
            run = sweep.create_trial_run(index, config)
            # All trials have the same teacher, and tracing it takes seconds.
            if previous_run and previous_run.has_model_file(ModelFile.TEACHER_ONNX):
                content = previous_run.read_model_file(ModelFile.TEACHER_ONNX)
                run.write_model_file(ModelFile.TEACHER_ONNX, content)
            request = RunRequest(
                config=config,
                queued_run=run,
                is_trial=True,
                teacher_evaluation=self._teacher_evaluation,
            )
            yield (previous_run := execute_run(self._store, request, self, should_stop))
            time.sleep(_TRIAL_INTERVAL_SECONDS)

    def on_progress(self, progress: Progress) -> None:
        self._on_progress()


def execute_sweep(
    store: RunStore,
    config: SweepConfig,
    callback: SweepCallback | None = None,
    output_directory: Path | None = None,
    ray_address: str | None = None,
) -> Sweep:
    """Resumes the sweep if it exists; otherwise creates it, once all input is validated."""
    sweep = store.locate_sweep(config, output_directory)
    with ExitStack() as stack:
        if is_resumed := sweep.exists():
            is_complete = sweep.read_trials() and not sweep.list_unfinished_indices()
            if is_complete and not sweep.status.state.is_active:
                sweep.set_status(replace(sweep.status, state=State.FINISHED, message=Message("")))
                return sweep
            stack.enter_context(_supervise_sweep(sweep))
        if ray_address:
            ray_executor.check_address(ray_address)

        with store.acquire_lock(lambda: is_resumed and sweep.is_stop_requested()):
            validated = pipeline.validate_sweep_inputs(
                store, config, trains_locally=not ray_address, stored_trials=sweep.read_trials()
            )
            needs_baselines = config.kind == "compression" and not sweep.has_baselines()
            baselines = validated.evaluate_baselines() if needs_baselines else None
        executor: TrialExecutor = LocalExecutor(store, validated.teacher_evaluation)
        if ray_address:
            executor = stack.enter_context(ray_executor.connect(ray_address, validated.trials))

        if not is_resumed:
            sweep.create(config)
            stack.enter_context(_supervise_sweep(sweep))
        if baselines is not None:
            sweep.write_baselines(baselines)
        sweep.write_trials(validated.trials)
        is_signaled = stack.enter_context(handle_stop_signals())
        _execute_unfinished_trials(
            sweep,
            validated,
            executor,
            callback or SweepCallback(),
            lambda: is_signaled() or sweep.is_stop_requested(),
        )
    return sweep


def _execute_unfinished_trials(
    sweep: Sweep,
    validated: pipeline.ValidatedSweep,
    executor: TrialExecutor,
    callback: SweepCallback,
    should_stop: Callable[[], bool],
) -> None:
    trials = validated.trials
    configs = {index: trials[index].config for index in sweep.list_unfinished_indices()}
    profile = validated.profile
    training_seconds = profile.budget_seconds or (profile.expected_steps * profile.step_seconds)
    estimator = _ProgressEstimator(len(trials), len(trials) - len(configs), training_seconds)

    def report_progress() -> None:
        progress = estimator.get_progress()
        sweep.set_status(Status(state=State.RUNNING, progress=progress))
        callback.on_progress(progress)

    callback.on_sweep_start(sweep, profile)
    report_progress()
    for run in executor.execute_trials(sweep, configs, should_stop, report_progress):
        estimator.record_trial_end()
        callback.on_trial_end(run)
        report_progress()

    state, message = State.FINISHED, Message("")
    if unfinished_indices := sweep.list_unfinished_indices():
        state = State.STOPPED if should_stop() else State.FAILED
        message = Message(t"{len(unfinished_indices)} of {len(trials)} trials did not finish.")
    sweep.set_status(replace(sweep.status, state=state, message=message))


class _ProgressEstimator:
    """A sweep's Progress, in which a step is a trial."""

    def __init__(self, trial_count: int, skipped_count: int, training_seconds: float) -> None:
        self._trial_count, self._skipped_count, self._ended_count = trial_count, skipped_count, 0
        self._start_time = self._trial_start_time = time.monotonic()
        self._seconds_per_trial = training_seconds + _INITIAL_OVERHEAD_SECONDS

    def record_trial_end(self) -> None:
        self._ended_count += 1
        self._trial_start_time = time.monotonic()
        self._seconds_per_trial = (self._trial_start_time - self._start_time) / self._ended_count

    def get_progress(self) -> Progress:
        completed_count = self._skipped_count + self._ended_count
        trial_fraction = (time.monotonic() - self._trial_start_time) / self._seconds_per_trial
        position = min(completed_count + min(0.95, trial_fraction), self._trial_count)
        return Progress(
            step=completed_count,
            seconds=position * self._seconds_per_trial,
            fraction=position / self._trial_count,
            remaining_seconds=(self._trial_count - position) * self._seconds_per_trial,
        )


@contextmanager
def _supervise_sweep(sweep: Sweep) -> Iterator[None]:
    """Holds the sweep's lock, and records in its status why it ended early."""
    with sweep.acquire_lock(), sweep.send_heartbeats():
        if sweep.status.state != State.QUEUED:
            sweep.mark_queued()
        sweep.register_worker(os.getpid())
        try:
            yield
        except StoppedWhileQueuedError:
            sweep.set_status(Status(state=State.STOPPED))
        except DaflError as error:
            sweep.set_status(Status(state=State.FAILED, message=error.message))
            raise
