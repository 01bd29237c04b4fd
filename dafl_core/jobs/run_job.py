"""`execute_run`: the one implementation of a run, for the CLI, API, dashboard, sweeps and Ray.

torch is imported only once the store's lock is held, so a queued run costs the active one nothing.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dafl_core import pipeline
from dafl_core.config.budgets import needs_sized_budget
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError, Message, describe_os_error, summarize_exception
from dafl_core.storage.job_directory import check_output_directory
from dafl_core.storage.run import Run
from dafl_core.storage.schema import Progress, RunProfile, Stage, State, Status
from dafl_core.storage.store import RunStore, StoppedWhileQueuedError
from dafl_core.training.monitor import StageMonitor

if TYPE_CHECKING:
    from dafl_core.evaluation.evaluator import TeacherEvaluation


class RunCallback:
    """Receives a run's lifecycle events. The default methods do nothing."""

    def on_queued(self) -> None: ...

    def on_train_start(self, profile: RunProfile) -> None: ...

    def on_progress(self, progress: Progress) -> None: ...

    def on_train_end(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    config: RunConfig
    parent: Run | None = None  # the run whose student is trained further
    # If given, invalid input fails this run. Otherwise it raises, and no run is created.
    queued_run: Run | None = None
    output_directory: Path | None = None  # of a new run; default: the store
    # A sweep's trial keeps its loss weights, and exports its graphs on first use.
    is_trial: bool = False
    teacher_evaluation: TeacherEvaluation | None = None  # from a run with the same inputs


def execute_run(
    store: RunStore,
    request: RunRequest,
    callback: RunCallback | None = None,
    is_cancelled: Callable[[], bool] | None = None,
) -> Run:
    """Once the run exists, errors are recorded in its status and its log instead of being raised.

    `is_cancelled` replaces this function's own handling of SIGINT and SIGTERM.
    """
    callback = callback or RunCallback()
    if request.output_directory:
        check_output_directory(request.output_directory)
    with ExitStack() as stack:

        def supervise_run(run: Run) -> Callable[[], bool]:
            is_signaled = is_cancelled or stack.enter_context(handle_stop_signals())
            stack.enter_context(_record_failure(run))
            return lambda: is_signaled() or run.is_stop_requested()

        run = request.queued_run
        should_stop = supervise_run(run) if run else lambda: False
        stack.enter_context(store.acquire_lock(should_stop, callback.on_queued))
        if run:
            run.set_status(Status(state=State.RUNNING))
        stack.enter_context(pipeline.preserve_caller_rng(request.config))
        prepared = pipeline.prepare_run(
            store, request.config, request.parent, request.teacher_evaluation
        )
        if run is None:
            run = store.create_run(request.config, request.output_directory, request.parent)
            should_stop = supervise_run(run)
        if needs_sized_budget(request.config) and prepared.profile.budget_seconds:
            run.set_budget(prepared.profile.budget_seconds)
        _run_stages(pipeline.RunRecorder(run, prepared), callback, should_stop, request.is_trial)
    return run


def profile_run(
    store: RunStore,
    config: RunConfig,
    callback: RunCallback | None = None,
    *,
    measures_latency: bool = True,
) -> RunProfile:
    """A dry run. It holds the lock, because it both uses and measures the machine.

    Latency needs both networks exported, which takes longer than all the rest.
    """
    with (
        store.acquire_lock(on_wait=(callback or RunCallback()).on_queued),
        pipeline.preserve_caller_rng(config),
    ):
        prepared = pipeline.prepare_run(store, config)
        if config.speedup:
            return pipeline.check_speedup(prepared, config.speedup)
        if not measures_latency or prepared.profile.is_student_teacher:
            return prepared.profile
        return pipeline.measure_planned_latencies(prepared, config)


@contextmanager
def handle_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yields a function that returns True once SIGINT or SIGTERM has been received."""
    received = threading.Event()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, lambda *_: received.set())
                stack.callback(signal.signal, signal_number, previous_handler)
        yield received.is_set


def _run_stages(
    recorder: pipeline.RunRecorder,
    callback: RunCallback,
    should_stop: Callable[[], bool],
    is_trial: bool,
) -> None:
    prepared = recorder.prepared
    callback.on_train_start(prepared.profile)
    controller = pipeline.RunController(recorder, should_stop, accepts_weights=not is_trial)

    def report_progress(progress: Progress) -> None:
        recorder.record_progress(progress)
        if progress.stage != Stage.EXPORT:
            callback.on_progress(progress)
            if progress.fraction < 1:
                controller.apply_requests()
        elif not progress.stage_fraction:
            callback.on_train_end()

    monitor = StageMonitor(
        prepared.setup.budget,
        prepared.setup.recipe,
        on_progress=report_progress,
        should_stop=should_stop,
        should_report=controller.should_report,
        step_seconds=prepared.profile.step_seconds,
    )
    pipeline.run_stages(recorder, monitor, is_trial=is_trial)


@contextmanager
def _record_failure(run: Run) -> Iterator[None]:
    try:
        with run.reserve_disk_space(), run.send_heartbeats():
            yield
    except StoppedWhileQueuedError:
        run.set_status(Status(state=State.STOPPED))
    except Exception as error:  # noqa: BLE001 - recorded below
        match error:
            case DaflError():
                message = error.message
            case OSError():
                message = describe_os_error(error)
            case _:
                message = Message(
                    t"{type(error).__name__}: {summarize_exception(error)}. "
                    t"The traceback is in the run's {run.log_path.name}."
                )
        run.set_status(replace(run.status, state=State.FAILED, message=message))
        run.log_exception("The run failed.")
