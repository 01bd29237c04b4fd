"""Prints the accuracy table: last students on a full test set, over seeds.

python -m benchmarks.accuracy --data MNIST
python -m benchmarks.accuracy --data FashionMNIST --seeds 3 teacher=fashion seconds=60
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import dafl_core
from dafl_core.evaluation.class_statistics import compute_class_mean_correlation
from dafl_core.storage.arrays import RealClassMeans, read_arrays, read_last_snapshot
from dafl_core.storage.run import Run

ROWS: dict[str, dict[str, Any]] = {
    "fast-10": {"seconds": 10},
    "fast-60": {"seconds": 60},
    "scratch-10": {"init": "scratch", "seconds": 10},
    "dafl-20": {"recipe": "dafl", "seconds": 20},
    "dafl-120": {"recipe": "dafl", "seconds": 120},
    "collapse-20": {"recipe": "dafl", "beta": 0, "seconds": 20},
    "paper-180": {"recipe": "paper", "seconds": 180},
}
# `paper` is a speed baseline; its student is far from convergence at 180 s.
_SINGLE_SEED_ROWS = {"paper-180"}


def measure_row(row_name: str, settings: dict[str, Any], data: str, seed_count: int) -> str:
    """One Markdown table row."""
    with tempfile.TemporaryDirectory() as directory:
        summaries = [
            dafl_core.distill(eval=data, seed=seed, out=Path(directory, str(seed)), **settings)
            for seed in range(1 if row_name in _SINGLE_SEED_ROWS else seed_count)
        ]
        class_mean_results = [
            compute_class_mean_correlation(
                read_last_snapshot(run), read_arrays(run, RealClassMeans)
            )
            or (0, 0, 0.0)
            for run in (Run(Path(summary.folder)) for summary in summaries)
        ]
    matched_counts, _, correlations = zip(*class_mean_results, strict=True)
    budget_seconds = float(settings.get("seconds", "nan"))
    accuracies = [100 * (summary.accuracy or 0) for summary in summaries]
    teacher_accuracy = 100 * (summaries[0].teacher_accuracy or 0)
    mean_accuracy, min_accuracy = statistics.mean(accuracies), min(accuracies)
    effective_classes = [summary.effective_classes or 0 for summary in summaries]
    cells = [
        f"`{row_name}`",
        f"{teacher_accuracy:.2f}",
        f"{mean_accuracy:.2f} (−{teacher_accuracy - mean_accuracy:.2f})",
        f"{min_accuracy:.2f} (−{teacher_accuracy - min_accuracy:.2f})",
        f"{min(effective_classes):.1f}–{max(effective_classes):.1f}",
        f"{sum(bool(summary.collapsed) for summary in summaries)} of {len(summaries)}",
        f"{min(matched_counts)}–{max(matched_counts)}, r {statistics.mean(correlations):.2f}",
        f"{statistics.mean(1000 * summary.seconds / summary.steps for summary in summaries):,.0f}",
        f"{max(abs(summary.seconds / budget_seconds - 1) for summary in summaries):.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="MNIST", help="the test set: a path or a name")
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="one custom row")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()
    rows = {row_name: ROWS[row_name] for row_name in arguments.rows}
    if arguments.settings:
        rows = {"custom": dict(setting.split("=", 1) for setting in arguments.settings)}
    print("| row | teacher | mean | worst | classes in use | collapsed | class means ", end="")
    print("| ms a step | off budget |\n" + "|---" * 9 + "|")
    for row_name, settings in rows.items():
        print(measure_row(row_name, settings, arguments.data, arguments.seeds), flush=True)


if __name__ == "__main__":
    main()
