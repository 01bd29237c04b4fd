"""`export_run`: writes a run's files, and measures any that the run itself has not."""

from collections.abc import Mapping
from contextlib import suppress
from copy import replace
from pathlib import Path

from dafl_core.errors import DaflError, Message
from dafl_core.evaluation.evaluator import create_evaluation, predict_labels, run_teacher
from dafl_core.jobs.evaluation_job import open_own_dataset
from dafl_core.jobs.export_formats import FILE_CREATORS, ExportOptions, FileContent
from dafl_core.onnx_graphs.original_file import create_test_feeds
from dafl_core.onnx_graphs.runtime_check import check_in_runtime, is_runtime_installed
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.pipeline.candidate_files import CandidateFileBuilder
from dafl_core.storage import file_warnings, quality_warnings
from dafl_core.storage.export_result import ExportedFile, ExportResult
from dafl_core.storage.exports import resolve_output_paths, write_output
from dafl_core.storage.run import Run
from dafl_core.storage.schema import CandidateSpec, State
from dafl_core.storage.store import RunStore


def export_run(
    store: RunStore,
    run: Run,
    destinations: Mapping[str, str | Path],
    options: ExportOptions,
    *,
    force: bool = False,
) -> ExportResult:
    """`destinations` are by key of FILE_CREATORS. No file is written unless all can be created."""
    if not destinations:
        raise DaflError("Name a file to write with --onnx, --torch, --safetensors or --samples.")
    changes_onnx = options.precision or options.runtime or options.resolution is not None
    if changes_onnx and "onnx" not in destinations:
        raise DaflError(
            "--precision, --resolution and --runtime apply to the file of --onnx. Name one."
        )
    if options.interface and not destinations.keys() & {"onnx", "torch"}:
        raise DaflError("--interface applies to the file of --onnx or --torch. Name one.")
    flags = {f"--{name}": path for name, path in destinations.items()}
    paths = resolve_output_paths(store, flags, run.config.get_paths().values(), force=force)
    contents = {name: FILE_CREATORS[name](run, options) for name in destinations}

    if onnx_file := contents.get("onnx"):
        result = _measure_onnx_file(store, run, options, onnx_file)
    else:
        result = _describe_stored_model(run, options.model)
    files, warnings = [], [*result.warnings]
    for name, item in contents.items():
        write_output(store, path := paths[f"--{name}"], item.content)
        warnings += item.warnings
        files.append(
            ExportedFile(
                format=name,
                path=str(path),
                bytes=len(item.content),
                interface=item.interface,
                input=item.contract.input if item.contract else None,
                output=item.contract.output if item.contract else None,
            )
        )
    return replace(result, files=files, warnings=list(dict.fromkeys(warnings)))


def _describe_stored_model(run: Run, model: str) -> ExportResult:
    result = ExportResult(run=run.id, model=model, runtime=run.config.runtime)
    if not run.has_started:
        return result
    spec, status = run.get_stored_spec(model), run.status
    result = replace(result, precision=spec.precision, resolution=max(spec.resolution))
    if model == "teacher":
        return replace(
            result, warnings=quality_warnings.list_teacher_warnings(run, run.list_evaluations())
        )
    warnings = quality_warnings.list_run_warnings(run)
    if status.state == State.FAILED:
        warnings.append(status.message)
    if evaluation := run.get_primary_evaluation():
        result = result.with_evaluation(evaluation)
    if status.final_metrics and status.final_metrics.agreement_estimate:
        result = result.with_estimate(status.final_metrics.agreement_estimate)
    return replace(result, speedup=run.profile.speedup, warnings=warnings)


def _measure_onnx_file(
    store: RunStore, run: Run, options: ExportOptions, file: FileContent
) -> ExportResult:
    """Whatever the run has not measured: another candidate, or the speed in another runtime."""
    builder, runtime = CandidateFileBuilder(run), options.runtime or run.config.runtime
    spec = builder.get_spec(options.model, options.precision, options.resolution)
    is_requantized = spec.precision == "int8" and runtime != run.config.runtime
    is_stored = spec in (builder.teacher, builder.student) and not is_requantized
    if is_stored:
        result = replace(_describe_stored_model(run, options.model), runtime=runtime)
        if runtime == "onnxruntime":
            return result
    else:
        result = ExportResult(
            run=run.id,
            model=options.model,
            precision=spec.precision,
            resolution=max(spec.resolution),
            runtime=runtime,
        )
        result = _score_graph(store, run, spec, file.graph, result)
        teacher_warnings = quality_warnings.list_teacher_warnings(run, run.list_evaluations())
        result = replace(result, warnings=teacher_warnings + result.warnings)
    speedup, warnings = _measure_in_runtime(run, spec, runtime, file)
    if not builder.is_teacher(spec):
        warnings += file_warnings.list_speed_warnings(speedup, runtime)
    return replace(result, speedup=speedup, warnings=result.warnings + warnings)


def _measure_in_runtime(
    run: Run, spec: CandidateSpec, runtime: str, file: FileContent
) -> tuple[float | None, list[Message]]:
    """The speed-up over the teacher's file, and any failure. None if `runtime` is not installed."""
    builder = CandidateFileBuilder(run)

    def build_file(other: CandidateSpec) -> bytes:
        return builder.build_file(other, file.interface, builder.build_graph(other, runtime))

    if runtime == "onnxruntime":
        teacher_ms, file_ms = builder.measure_latencies([build_file(builder.teacher), file.content])
        return teacher_ms / file_ms, []
    if not is_runtime_installed(runtime):
        return None, []
    (feed,) = create_test_feeds(file.content, run.metadata, str(file.interface), image_count=1)
    return check_in_runtime(
        runtime,
        file.content,
        float32_content=build_file(replace(spec, precision="float32")),
        teacher_content=build_file(builder.teacher),
        feed=feed,
        thread_count=run.config.latency_threads,
    )


def _score_graph(
    store: RunStore, run: Run, spec: CandidateSpec, graph: bytes, result: ExportResult
) -> ExportResult:
    builder, warnings = CandidateFileBuilder(run), []
    max_drop = run.config.max_drop if spec.model == "student" else None
    if dataset := open_own_dataset(store, run):
        teacher = run_teacher(create_onnx_predictor(builder.build_graph(builder.teacher)), dataset)
        (predictions,) = predict_labels([create_onnx_predictor(graph)], dataset)
        evaluation = create_evaluation(predictions, teacher)
        result = result.with_evaluation(evaluation)
        warnings = file_warnings.list_accuracy_warnings(evaluation, file_warnings.CANDIDATE_ADVICE)
        if max_drop is not None:
            warnings += file_warnings.list_exceeded_drops(evaluation, max_drop)
        if run.is_conclusive(evaluation):
            return replace(result, warnings=warnings)
    with suppress(DaflError):  # a run of the user's own code may have no generated images
        estimate = builder.estimate_agreement(spec, graph)
        if max_drop is None:
            warnings += file_warnings.list_estimate_warnings(estimate)
        else:
            warnings += file_warnings.list_estimated_excess(estimate, max_drop)
        return replace(result.with_estimate(estimate), warnings=warnings)
    unknown = Message(
        "This file's accuracy is unknown. Measure it with `dafl deploy RUN --data PATH`."
    )
    return replace(result, warnings=[*warnings, unknown])
