"""`measure_deployment`: latency and accuracy of a run's student, its variants and baselines."""

from copy import replace

from dafl_core.config.run_config import PRECISIONS
from dafl_core.data.dataset import ImageDataset
from dafl_core.deployment.latency import measure_latencies, profile_layers
from dafl_core.deployment.resizing import list_resolutions
from dafl_core.evaluation.evaluator import predict_labels
from dafl_core.evaluation.metrics import compute_accuracy
from dafl_core.evaluation.onnx_inference import create_onnx_predictor
from dafl_core.jobs.graph_variants import VariantBuilder
from dafl_core.jobs.run_artifacts import open_own_dataset, open_report_dataset
from dafl_core.storage.run import Run
from dafl_core.storage.schema import Candidate, Deployment, GraphVariant, LatencySetting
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
        builder = VariantBuilder(run)
        graphs = {item: builder.build_graph(item) for item in (builder.teacher, builder.student)}
        teacher_layers, student_layers = (profile_layers(g, setting) for g in graphs.values())
        graphs |= builder.build_possible_graphs(_list_variants(builder))
        latencies = measure_latencies(list(graphs.values()), setting)
        candidates = [
            Candidate(
                variant=variant,
                latency_ms=latency,
                bytes=len(graph),
                agreement_estimate=builder.estimate_agreement(variant, graph),
            )
            for (variant, graph), latency in zip(graphs.items(), latencies, strict=True)
        ]
        if dataset:
            height, width = builder.teacher.resolution
            max_count = min(_MAX_SCORED_IMAGES, _MAX_SCORED_PIXELS // (height * width))
            dataset = dataset.select_images(dataset.create_subset_mask(max_count))
            candidates = _score_candidates(candidates, graphs, dataset)
    deployment = Deployment(
        setting=setting,
        eval_name=dataset.name if dataset else None,
        eval_size=dataset.size if dataset else None,
        candidates=candidates,
        teacher_layers=teacher_layers,
        student_layers=student_layers,
    )
    if run.is_writable:
        run.write_deployment(deployment)
    return deployment


def _list_variants(builder: VariantBuilder) -> list[GraphVariant]:
    """At each precision: the teacher at three resolutions, and the student at its own and near."""
    teacher, student = builder.teacher, builder.student
    resolutions = list_resolutions(teacher.resolution)
    index = sum(resolution > student.resolution for resolution in resolutions)
    return [
        replace(variant, precision=precision, resolution=resolution)
        for variant, variant_resolutions in (
            (teacher, resolutions[:5:2]),
            (student, [student.resolution, *resolutions[index + 2 : index + 3]]),
        )
        for resolution in variant_resolutions
        for precision in PRECISIONS
    ]


def _score_candidates(
    candidates: list[Candidate], graphs: dict[GraphVariant, bytes], dataset: ImageDataset
) -> list[Candidate]:
    assert dataset.labels is not None
    predictions = predict_labels(list(map(create_onnx_predictor, graphs.values())), dataset)
    return [
        replace(
            candidate,
            accuracy=compute_accuracy(predicted, dataset.labels),
            agreement=compute_accuracy(predicted, predictions[0]),
        )
        for candidate, predicted in zip(candidates, predictions, strict=True)
    ]
