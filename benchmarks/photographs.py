"""Prints one row of the photograph table. Each seed is a `dafl distill` process of its own.

python -m benchmarks.photographs --seeds 0,1 --teacher timm:resnet18 --eval PATH --seconds 600
"""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.commands import run_command
from dafl_core.config.options import parse_integers
from dafl_core.storage.run import Run


def measure_row(flags: list[str], seeds: tuple[int, ...]) -> dict[str, str]:
    results = [run_command("distill", *flags, "--json", f"--seed={s}") for s in seeds]
    summaries = [json.loads(result.output) for result in results]
    drops = [100 * (summary["teacher_accuracy"] - summary["accuracy"]) for summary in summaries]
    estimates = [Run(Path(summary["folder"])).profile for summary in summaries]
    return {
        "teacher": f"{100 * summaries[0]['teacher_accuracy']:.1f}",
        "mean drop": f"{statistics.mean(drops):.2f}",
        "worst drop": f"{max(drops):.2f}",
        "FLOPs": f"{max(item.student.flops / item.teacher.flops for item in estimates):.1%}",
        "steps": f"{statistics.mean(summary['steps'] for summary in summaries):,.0f}",
        "command, s": f"{max(result.seconds for result in results):.0f}",
        "peak MB": f"{max(result.peak_megabytes for result in results):,.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=parse_integers, default=(0, 1))
    arguments, flags = parser.parse_known_args()
    cells = measure_row(flags, arguments.seeds)
    for row in (cells, ["---"] * len(cells), cells.values()):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
