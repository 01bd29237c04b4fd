"""Trains the variants of the `ingredients` experiment in one process, and prints their accuracy.

python -m benchmarks.ablation --seeds 0,1,2 --teacher cifar10 --steps 200 --eval PATH

It stores no run, so a large teacher's variant takes little more than its training.
"""

import argparse
import statistics
import time
from collections import defaultdict

from dafl_core.cli.parser import create_parser
from dafl_core.config.options import parse_integers, parse_names
from dafl_core.config.run_config import OPTIONS, RunConfig
from dafl_core.config.sweep_config import SweepConfig
from dafl_core.evaluation.evaluator import TeacherEvaluation, predict_labels
from dafl_core.evaluation.metrics import compute_accuracy
from dafl_core.models.inference import create_torch_predictor
from dafl_core.pipeline.inputs import load_run_inputs
from dafl_core.pipeline.run_setup import create_setup
from dafl_core.pipeline.stages import distill_student
from dafl_core.storage.store import get_default_store
from dafl_core.training.monitor import StageMonitor

_VARIANTS = "whole,generator,quota,statistics,refit,augmentation,muon,softening,blocks"


def measure_drop(config: RunConfig, evaluation: TeacherEvaluation) -> tuple[float, float]:
    """The points that the last student loses, and the CPU seconds of its training."""
    inputs = load_run_inputs(get_default_store(), config, teacher_evaluation=evaluation)
    start_seconds = time.process_time()
    setup = create_setup(inputs.teacher, inputs.metadata, config)
    student = distill_student(setup, StageMonitor(setup.budget, setup.recipe))
    seconds = time.process_time() - start_seconds
    (predictions,) = predict_labels([create_torch_predictor(student)], evaluation.dataset)
    accuracy = compute_accuracy(predictions, evaluation.labels)
    return 100 * (evaluation.teacher_accuracy - accuracy), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=parse_integers, default=(0, 1, 2))
    parser.add_argument("--variants", type=parse_names, default=_VARIANTS)
    arguments, flags = parser.parse_known_args()
    values = vars(create_parser().parse_args(["distill", *flags]))
    settings = {name: values[name] for name in values.keys() & OPTIONS.keys()}
    config = SweepConfig.from_mapping(settings | {"kind": "ingredients", "seed": arguments.seeds})
    evaluation = load_run_inputs(get_default_store(), config.base_config).teacher_evaluation
    if evaluation is None:
        parser.error("--eval: labelled images are required")

    results = defaultdict(list)
    for trial in config.create_trials():
        if trial.variant_name in arguments.variants:
            results[trial.variant_name].append(result := measure_drop(trial.config, evaluation))
            print(f"{trial.variant_name}, seed {trial.config.seed}: {result[0]:.2f}", flush=True)
    print("| variant | points lost: mean (best–worst) | CPU seconds |\n|---|---|---|")
    for name, rows in results.items():
        drops, seconds = zip(*rows, strict=True)
        loss = f"{statistics.mean(drops):.2f} ({min(drops):.2f}–{max(drops):.2f})"
        print(f"| `{name}` | {loss} | {statistics.mean(seconds):.0f} |")


if __name__ == "__main__":
    main()
