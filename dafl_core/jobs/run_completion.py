"""What follows training: exporting the student, selecting its variant, and scoring its file."""

from copy import replace

from dafl_core import pipeline
from dafl_core.deployment.latency import measure_latencies
from dafl_core.evaluation.evaluator import PredictFunction
from dafl_core.jobs.graph_variants import select_variant
from dafl_core.jobs.model_files import create_run_predictor, get_model_bytes
from dafl_core.storage.run import ModelFile, Run

# Long enough to outlast a burst of other work, as the result is held against --speedup.
_DELIVERY_TIMING_SECONDS = 6.0


def deliver_student(
    run: Run, prepared: pipeline.PreparedRun, recorder: pipeline.RunRecorder
) -> PredictFunction:
    """Writes the ONNX file that `export` gives, and returns a predictor that runs that file."""
    teacher = prepared.inputs.teacher
    if prepared.search:
        run.write_model_file(ModelFile.TEACHER_ONNX, prepared.search.teacher_graph)
    pipeline.export_graphs(run, teacher, prepared.trainer.student)
    if run.config.max_drop is not None:
        variant, graph = select_variant(run, prepared.inputs.selection_dataset)
        recorder.replace_student(variant)
        pipeline.export_graphs(run, teacher, prepared.trainer.student)
        run.write_model_file(run.student_graph_file, graph)
    return create_run_predictor(run, run.student_graph_file)


def record_latencies(run: Run) -> None:
    graphs = [get_model_bytes(run, f) for f in (ModelFile.TEACHER_ONNX, run.student_graph_file)]
    setting = run.latency_setting
    latencies = measure_latencies(
        graphs, setting, _DELIVERY_TIMING_SECONDS if run.config.speedup else 0
    )
    estimate = run.estimate.with_latencies(setting, *latencies)
    if estimate.precision == "int8":
        estimate = replace(estimate, student=replace(estimate.student, bytes=len(graphs[1])))
    run.set_estimate(estimate)
