"""Stage 5: exports the student, scores and times its file, and ends the run."""

from copy import replace

from dafl_core.data.batching import PredictFunction
from dafl_core.errors import DaflError, Message
from dafl_core.models.restructuring import restructure_model
from dafl_core.pipeline.artifacts import export_graphs
from dafl_core.pipeline.candidate_files import CandidateFileBuilder
from dafl_core.pipeline.drop_selection import SERIES_COUNT, select_within_drop
from dafl_core.pipeline.model_files import create_run_predictor, get_frontier
from dafl_core.pipeline.recorder import RunRecorder
from dafl_core.storage.file_warnings import describe_missing_outputs
from dafl_core.storage.quality_warnings import list_missed_targets
from dafl_core.storage.run import Run
from dafl_core.storage.schema import Stage, State, Status
from dafl_core.training.monitor import StageMonitor

# Long enough to outlast a burst of other work, as the result is held against --speedup.
_FINAL_TIMING_SECONDS = 6.0


def export_candidate(
    recorder: RunRecorder, monitor: StageMonitor, failure: Message | None, *, is_trial: bool
) -> None:
    """`failure` is why training ended early. A sweep's trial exports its graphs on first use."""
    run, config, setup = recorder.run, recorder.run.config, recorder.prepared.setup
    is_stopped = monitor.should_stop() and (monitor.progress.fraction < 1 or setup.timer)
    state = State.FAILED if failure else State.STOPPED if is_stopped else State.FINISHED
    message = failure or Message("")
    monitor.start_stage(Stage.EXPORT, 2 + SERIES_COUNT * (config.max_drop is not None))
    monitor.advance()
    recorder.write_device_notes()

    # Any other student is exported once its score is shown.
    is_scored_in_onnx = config.searches_student or run.profile.precision == "int8"
    if is_scored_in_onnx or not is_trial:
        recorder.write_image_splits(is_required=is_scored_in_onnx)
    predict_student = None
    if is_scored_in_onnx:
        try:
            predict_student = _export_selected_student(recorder, monitor)
            if monitor.should_stop() and config.max_drop is not None and state == State.FINISHED:
                state = State.STOPPED
        except DaflError as error:
            # The student is kept, and scored in torch.
            state, message = State.FAILED, error.message
            run.set_profile(replace(run.profile, precision="float32"))
    monitor.advance()
    final_metrics = recorder.finalize_run(predict_student)
    status = Status(state=State.RUNNING, progress=recorder.progress, final_metrics=final_metrics)
    run.set_status(status)
    # A stored run never executes its factory, so that graph cannot be exported later.
    if is_scored_in_onnx or not is_trial or config.uses_custom_factory:
        try:
            if not is_scored_in_onnx:
                export_graphs(run, setup.teacher, recorder.student)
            _record_latencies(run, is_brief=not config.speedup or state != State.FINISHED)
        except DaflError as error:
            message = message or error.message
    run.write_frontier(get_frontier(run))
    try:
        recorder.write_representation_analysis()
    except Exception:  # noqa: BLE001 - it is for display only, and the student is already saved
        run.log_exception("The representation analysis failed.")
    if state == State.FINISHED and (missed_targets := list_missed_targets(run)):
        state, message = State.FAILED, missed_targets[0]
    run.set_status(replace(status, state=state, message=message))


def _export_selected_student(recorder: RunRecorder, monitor: StageMonitor) -> PredictFunction:
    """Writes the graph of the file that `export` gives, and returns a predictor that runs it."""
    run, inputs = recorder.run, recorder.prepared.inputs
    teacher = inputs.teacher
    export_graphs(run, teacher, recorder.student)
    if run.config.max_drop is not None and (
        selected := select_within_drop(run, inputs.selection_dataset, monitor)
    ):
        spec, graph = selected
        if spec != run.get_stored_spec("student"):
            is_trained = spec.model == "student"
            model = restructure_model(recorder.student if is_trained else teacher, spec.resolution)
            recorder.set_student(model.requires_grad_(), spec.precision, is_trained=is_trained)
            export_graphs(run, teacher, model)
        run.write_model_file(run.student_graph_file, graph)
    profile = run.profile
    if profile.is_student_teacher and recorder.student.resolution == teacher.resolution:
        # Such a file has every output of the teacher.
        template = describe_missing_outputs([]).template
        warnings = [item for item in profile.student_warnings if item.template != template]
        run.set_profile(replace(profile, student_warnings=warnings))
    return create_run_predictor(run, run.student_graph_file)


def _record_latencies(run: Run, *, is_brief: bool) -> None:
    """Times the student's file beside the teacher's, which is the user's own if it is ONNX."""
    builder, profile = CandidateFileBuilder(run), run.profile
    files = list(map(builder.build_file, (builder.teacher, builder.student)))
    if builder.is_teacher(builder.student):
        latencies = 2 * builder.measure_latencies(files[:1])
    else:
        seconds = 0 if is_brief else _FINAL_TIMING_SECONDS
        latencies = builder.measure_latencies(files, seconds=seconds)
    profile = profile.with_measurements(run.latency_setting, files, latencies)
    if profile.precision == "int8":
        profile = replace(profile, student=replace(profile.student, bytes=len(files[1])))
    run.set_profile(profile)
