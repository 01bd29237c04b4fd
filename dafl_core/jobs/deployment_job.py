"""`measure_deployment`: latency and accuracy of some points of a run's frontier."""

from copy import replace

from dafl_core.evaluation.evaluator import TeacherEvaluation, create_evaluation, predict_labels
from dafl_core.jobs.evaluation_job import (
    check_stored_teacher,
    open_own_dataset,
    open_report_dataset,
)
from dafl_core.onnx_graphs.latency import profile_layers
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.pipeline.candidate_files import CandidateFileBuilder
from dafl_core.pipeline.model_files import get_frontier
from dafl_core.search.selection import select_for_deployment
from dafl_core.storage.file_warnings import (
    CANDIDATE_ADVICE,
    list_accuracy_warnings,
    list_estimate_warnings,
    list_exceeded_drops,
    list_speed_warnings,
)
from dafl_core.storage.quality_warnings import get_advice
from dafl_core.storage.run import Run
from dafl_core.storage.schema import CandidateMetrics, Deployment, LatencySetting
from dafl_core.storage.store import RunStore

# Scoring a dozen candidates on more images than this many pixels would take over a few minutes.
_MAX_SCORED_PIXELS, _MAX_SCORED_IMAGES = 1000 * 224**2, 10_000


def measure_deployment(
    store: RunStore, run: Run, data: str | None = None, setting: LatencySetting | None = None
) -> Deployment:
    """Stores the result with the run. The defaults are the run's own images and setting."""
    run.check_has_student()
    setting = setting or run.latency_setting
    dataset = open_report_dataset(store, run, data) if data else open_own_dataset(store, run)
    with store.acquire_lock():
        builder = CandidateFileBuilder(run)
        graphs = {item: builder.build_graph(item) for item in (builder.teacher, builder.student)}
        teacher_layers, student_layers = (profile_layers(g, setting) for g in graphs.values())
        graphs |= builder.build_possible_graphs(
            select_for_deployment(get_frontier(run), builder.student)
        )
        files = [builder.build_file(spec, graph=graph) for spec, graph in graphs.items()]
        candidates = [
            CandidateMetrics(
                spec=spec,
                latency_ms=latency,
                bytes=len(file),
                agreement_estimate=builder.estimate_agreement(spec, graph),
            )
            for (spec, graph), file, latency in zip(
                graphs.items(), files, builder.measure_latencies(files, setting), strict=True
            )
        ]
        del files
        warnings = run.profile.warnings
        if dataset:
            height, width = builder.teacher.resolution
            max_count = min(_MAX_SCORED_IMAGES, _MAX_SCORED_PIXELS // (height * width))
            dataset = dataset.select_images(dataset.create_subset_mask(max_count))
            teacher = check_stored_teacher(run, dataset)
            warnings = list(dict.fromkeys(warnings + teacher.warnings))
            candidates = _score_candidates(run, candidates, list(graphs.values()), teacher)
        else:
            candidates = [
                replace(item, warnings=list_estimate_warnings(item.agreement_estimate))
                for item in candidates
            ]
    speedups = (candidates[0].latency_ms / item.latency_ms for item in candidates)
    candidates = [
        item
        if builder.is_teacher(item.spec)
        else replace(item, warnings=item.warnings + list_speed_warnings(speedup))
        for item, speedup in zip(candidates, speedups, strict=True)
    ]
    deployment = Deployment(
        setting=setting,
        eval_name=dataset.name if dataset else None,
        eval_size=dataset.size if dataset else None,
        candidates=candidates,
        teacher_layers=teacher_layers,
        student_layers=student_layers,
        warnings=warnings,
    )
    if run.is_writable:
        run.write_deployment(deployment)
    return deployment


def _score_candidates(
    run: Run, candidates: list[CandidateMetrics], graphs: list[bytes], teacher: TeacherEvaluation
) -> list[CandidateMetrics]:
    predictions = predict_labels(list(map(create_onnx_predictor, graphs[1:])), teacher.dataset)
    scored = []
    for index, predicted in enumerate([teacher.teacher_predictions, *predictions]):
        evaluation = create_evaluation(predicted, teacher)
        advice = get_advice(run.config) if index == 1 else CANDIDATE_ADVICE
        warnings = list_accuracy_warnings(evaluation, advice)
        if index == 1 and run.config.max_drop is not None:
            warnings += list_exceeded_drops(evaluation, run.config.max_drop)
        if not run.is_conclusive(evaluation):
            warnings += list_estimate_warnings(candidates[index].agreement_estimate)
        scored.append(
            replace(
                candidates[index],
                accuracy=evaluation.accuracy,
                agreement=evaluation.agreement,
                recall_by_class=evaluation.recall_by_class,
                warnings=warnings,
            )
        )
    return scored
