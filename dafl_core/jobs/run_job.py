"""`execute_run`: the one implementation of a run, for the CLI, API, dashboard, sweeps and Ray.

torch is imported only once the store's lock is held, so a queued run costs the active one nothing.
"""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dafl_core import jobs, pipeline
from dafl_core.config.budgets import needs_sized_budget
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import (
    DaflError,
    Message,
    NonFiniteLossError,
    describe_os_error,
    summarize_exception,
)
from dafl_core.jobs.run_controller import RunController
from dafl_core.storage.job_directory import check_output_directory
from dafl_core.storage.run import Run
from dafl_core.storage.schema import Progress, RunEstimate, State, Status
from dafl_core.storage.store import RunStore, StoppedWhileQueuedError
from dafl_core.storage.verdict import list_missed_targets

if TYPE_CHECKING:
    from dafl_core.evaluation.evaluator import TeacherEvaluation


class RunCallback:
    """Receives a run's lifecycle events. The default methods do nothing."""

    def on_queued(self) -> None: ...

    def on_train_start(self, estimate: RunEstimate) -> None: ...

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
        if needs_sized_budget(request.config) and prepared.estimate.budget_seconds:
            run.set_budget(prepared.estimate.budget_seconds)
        _train_and_finalize(run, request, prepared, callback, should_stop)
    return run


def estimate_run(
    store: RunStore,
    config: RunConfig,
    callback: RunCallback | None = None,
    *,
    measures_latency: bool = True,
) -> RunEstimate:
    """A dry run. It holds the lock, because it both uses and measures the machine.

    Latency needs both networks exported, which takes longer than all the rest.
    """
    with (
        store.acquire_lock(on_wait=(callback or RunCallback()).on_queued),
        pipeline.preserve_caller_rng(config),
    ):
        prepared = pipeline.prepare_run(store, config)
        if prepared.search:
            return prepared.search.check_speedup(prepared.estimate)
        if not measures_latency or config.keeps_teacher:
            return prepared.estimate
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


def _train_and_finalize(
    run: Run,
    request: RunRequest,
    prepared: pipeline.PreparedRun,
    callback: RunCallback,
    should_stop: Callable[[], bool],
) -> None:
    recorder = pipeline.RunRecorder(run, prepared)
    callback.on_train_start(prepared.estimate)
    controller = RunController(
        run, prepared.trainer, recorder, should_stop, accepts_weights=not request.is_trial
    )
    state, message = State.FINISHED, Message("")
    try:
        for progress in prepared.trainer.train(should_stop, controller.should_report):
            recorder.record_progress(progress)
            callback.on_progress(progress)
            if progress.fraction < 1:
                controller.apply_requests()
        if should_stop() and (recorder.progress.fraction < 1 or prepared.search):
            state = State.STOPPED
    except NonFiniteLossError as error:
        state, message = State.FAILED, error.message
    callback.on_train_end()
    recorder.write_device_notes()

    # Such a student is scored on its ONNX file. Any other is exported once its score is shown.
    is_delivered = request.config.searches_student or run.estimate.precision == "int8"
    if is_delivered or not request.is_trial:
        recorder.write_probe_images(is_required=is_delivered)
    predict_student = None
    if is_delivered:
        try:
            predict_student = jobs.run_completion.deliver_student(
                run, prepared, recorder, should_stop
            )
            if should_stop() and request.config.max_drop is not None and state == State.FINISHED:
                state = State.STOPPED
        except DaflError as error:
            # The student is kept, and scored in torch.
            state, message = State.FAILED, error.message
            run.set_estimate(replace(run.estimate, precision="float32"))
    final_metrics = recorder.finalize_run(predict_student)
    status = Status(state=State.RUNNING, progress=recorder.progress, final_metrics=final_metrics)
    run.set_status(status)
    # A stored run never executes its factory, so that graph cannot be exported later.
    if is_delivered or not request.is_trial or request.config.uses_custom_factory:
        try:
            if not is_delivered:
                pipeline.export_graphs(run, prepared.inputs.teacher, prepared.trainer.student)
            jobs.run_completion.record_latencies(
                run, is_brief=not request.config.speedup or state != State.FINISHED
            )
        except DaflError as error:
            message = message or error.message
    try:
        recorder.write_representation_analysis()
    except Exception:  # noqa: BLE001 - it is for display only, and the student is already saved
        _log_exception(run, "The representation analysis failed.")
    if state == State.FINISHED and (missed_targets := list_missed_targets(run)):
        state, message = State.FAILED, missed_targets[0]
    run.set_status(replace(status, state=state, message=message))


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
        _log_exception(run, "The run failed.")


def _log_exception(run: Run, message: str) -> None:
    """Not through `logging`, whose handlers would show the traceback to an API caller."""
    with suppress(OSError), run.log_path.open("a", encoding="utf-8") as file:
        file.write(f"{message}\n{traceback.format_exc()}")
