"""Prints one row of the speed-up table, with both peers timed in the same process.

python -m benchmarks.speedup --teacher timm:resnet18 --eval PATH --speedup 2 --seconds 300
"""

import argparse
import copy
import json
import statistics
from collections.abc import Callable
from pathlib import Path

import onnx
import torch_pruning
from torch import nn

from benchmarks.commands import run_command
from dafl_core.config.options import parse_integers
from dafl_core.evaluation.evaluator import predict_labels
from dafl_core.evaluation.metrics import compute_accuracy
from dafl_core.jobs.evaluation_job import open_own_dataset
from dafl_core.models.classifier import Classifier
from dafl_core.onnx_graphs.exporter import GraphExporter
from dafl_core.onnx_graphs.latency import measure_latencies
from dafl_core.onnx_graphs.quantization import quantize_statically
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.storage.run import ModelFile, Run
from dafl_core.storage.store import get_default_store
from dafl_core.teachers.loading import load_teacher

_CALIBRATION_IMAGE_COUNT = 32
_PRUNING_TRIAL_COUNT = 3


def prune_by_magnitude(teacher: Classifier, ratio: float) -> Classifier:
    """Torch-Pruning's pruner, without fine-tuning, as there are no images to fine-tune on."""
    model = copy.deepcopy(teacher).requires_grad_()
    layers = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear)]
    # A transformer's heads and residual stream have fixed widths, so its MLPs are pruned.
    ignored = [layer for name, layer in layers if not name.endswith("fc1")]
    ignored += [m for name, m in model.named_modules() if name.endswith("patch_embed.proj")]
    torch_pruning.pruner.MagnitudePruner(
        model,
        model.create_dummy_input(2),
        importance=torch_pruning.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=ratio,
        ignored_layers=ignored,
        round_to=8,
    ).step()
    return model


def prune_to_latency(
    run: Run, plain_speedup: float, convert: Callable[[bytes], bytes], speedup: float
) -> bytes:
    """The magnitude-pruned teacher, after `convert`, whose speed-up is nearest to `speedup`."""
    teacher, metadata = load_teacher(run.config)
    teacher_graph = run.read_model_file(ModelFile.TEACHER_ONNX)
    trials, width, measured = {}, 1.0, plain_speedup
    for _ in range(_PRUNING_TRIAL_COUNT):
        width = min(1.0, max(0.05, width * (measured / speedup) ** 0.7))
        graph = convert(
            GraphExporter(prune_by_magnitude(teacher, 1 - width), metadata).export_onnx()
        )
        teacher_ms, pruned_ms = measure_latencies([teacher_graph, graph], run.latency_setting)
        measured = teacher_ms / pruned_ms
        trials[abs(measured / speedup - 1)] = graph
        if min(trials) < 0.05:
            break
    return trials[min(trials)]


def print_row(runs: list[Run]) -> None:
    first = runs[0]
    dataset = open_own_dataset(get_default_store(), first)
    assert dataset is not None and dataset.labels is not None and first.config.speedup
    # The peers calibrate on images that they are then scored on, which favors them.
    images = dataset.load_images(_CALIBRATION_IMAGE_COUNT)
    teacher = first.read_model_file(ModelFile.TEACHER_ONNX)

    def quantize(graph: bytes) -> bytes:
        return quantize_statically(onnx.load_from_string(graph), images)

    quantized = quantize(teacher)
    teacher_ms, quantized_ms = measure_latencies([teacher, quantized], first.latency_setting)
    pruned = prune_to_latency(
        first,
        max(1, teacher_ms / quantized_ms),
        quantize if quantized_ms < teacher_ms else bytes,
        first.config.speedup,
    )
    students = [run.read_model_file(run.student_graph_file) for run in runs]
    teacher_ms, *latencies = measure_latencies(
        [teacher, quantized, pruned, *students], first.latency_setting, 8
    )
    speedups = [teacher_ms / latency for latency in latencies]
    predictions = predict_labels(list(map(create_onnx_predictor, (quantized, pruned))), dataset)
    accuracies = [compute_accuracy(predicted, dataset.labels) for predicted in predictions]
    accuracies += [run.list_evaluations()[0].accuracy for run in runs]
    teacher_accuracy = first.list_evaluations()[0].teacher_accuracy
    drops = [100 * (teacher_accuracy - accuracy) for accuracy in accuracies]
    cells = {
        "teacher": f"{100 * teacher_accuracy:.1f}",
        "speed-ups": ", ".join(f"{speedup:.2f}" for speedup in speedups[2:]),
        "mean drop": f"{statistics.mean(drops[2:]):.2f}",
        "worst drop": f"{max(drops[2:]):.2f}",
        "students": "; ".join(map(_describe_student, runs)),
        "int8": f"{speedups[0]:.2f}×, {drops[0]:.2f}",
        "magnitude pruning": f"{speedups[1]:.2f}×, {drops[1]:.1f}",
    }
    for row in (cells, ["---"] * len(cells), cells.values()):
        print(f"| {' | '.join(row)} |")


def _describe_student(run: Run) -> str:
    profile = run.profile
    return (
        f"{profile.precision}, {max(profile.student.resolution or ())} px, "
        f"{profile.student.parameters / profile.teacher.parameters:.0%} of the weights"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=parse_integers, default=(0, 1))
    parser.add_argument("--runs", nargs="+", type=Path, help="finished runs, instead of new ones")
    arguments, flags = parser.parse_known_args()
    directories = arguments.runs or [
        Path(json.loads(run_command("distill", *flags, "--json", f"--seed={s}").output)["folder"])
        for s in arguments.seeds
    ]
    print_row(list(map(Run, directories)))


if __name__ == "__main__":
    main()
