"""What follows training: exporting the student, selecting its variant, and timing its file."""

from collections.abc import Callable
from copy import replace

from dafl_core import pipeline
from dafl_core.evaluation.evaluator import PredictFunction
from dafl_core.jobs.graph_variants import VariantBuilder
from dafl_core.jobs.model_files import create_run_predictor
from dafl_core.jobs.variant_selection import select_variant
from dafl_core.storage.file_warnings import describe_missing_outputs
from dafl_core.storage.run import Run

# Long enough to outlast a burst of other work, as the result is held against --speedup.
_DELIVERY_TIMING_SECONDS = 6.0


def deliver_student(
    run: Run,
    prepared: pipeline.PreparedRun,
    recorder: pipeline.RunRecorder,
    should_stop: Callable[[], bool],
) -> PredictFunction:
    """Writes the graph of the file that `export` gives, and returns a predictor that runs it."""
    teacher = prepared.inputs.teacher
    pipeline.export_graphs(run, teacher, prepared.trainer.student)
    if run.config.max_drop is not None and (
        selected := select_variant(run, prepared.inputs.selection_dataset, should_stop)
    ):
        variant, graph = selected
        if variant != run.get_stored_variant("student"):
            recorder.replace_student(variant)
            pipeline.export_graphs(run, teacher, prepared.trainer.student)
        run.write_model_file(run.student_graph_file, graph)
    estimate, student = run.estimate, run.get_stored_variant("student")
    if estimate.is_student_teacher and student.resolution == teacher.resolution:
        # Such a file has every output of the teacher.
        template = describe_missing_outputs([]).template
        warnings = [item for item in estimate.student_warnings if item.template != template]
        run.set_estimate(replace(estimate, student_warnings=warnings))
    return create_run_predictor(run, run.student_graph_file)


def record_latencies(run: Run, *, is_brief: bool) -> None:
    """Times the student's file beside the teacher's, which is the user's own if it is ONNX."""
    builder, estimate = VariantBuilder(run), run.estimate
    files = list(map(builder.build_file, (builder.teacher, builder.student)))
    if builder.is_teacher(builder.student):
        latencies = 2 * builder.measure_latencies(files[:1])
    else:
        seconds = 0 if is_brief else _DELIVERY_TIMING_SECONDS
        latencies = builder.measure_latencies(files, seconds=seconds)
    estimate = estimate.with_measurements(run.latency_setting, files, latencies)
    if estimate.precision == "int8":
        estimate = replace(estimate, student=replace(estimate.student, bytes=len(files[1])))
    run.set_estimate(estimate)
