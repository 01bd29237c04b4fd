"""Prints what a run without labeled images spends outside its budget, over several processes.

python -m benchmarks.overhead --seconds 10
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time


def measure_overhead(flags: list[str]) -> dict[str, float]:
    """Seconds by phase. `imports` is the sum of every module's own time, lazy ones included."""
    command = [sys.executable, "-X", "importtime", "-m", "dafl_core", "distill", *flags]
    start_time = time.perf_counter()
    process = subprocess.run(
        [*command, "--eval=none", "--json"], capture_output=True, text=True, check=True
    )
    overhead = time.perf_counter() - start_time - json.loads(process.stdout)["seconds"]
    import_seconds = sum(map(int, re.findall(r"import time: +(\d+)", process.stderr))) / 1e6
    return {
        "outside the budget": overhead,
        "imports": import_seconds,
        "beyond imports": overhead - import_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    results = [measure_overhead(flags) for _ in range(arguments.repeats)]
    for name in results[0]:
        seconds = [result[name] for result in results]
        print(f"{name}: {statistics.mean(seconds):.1f} s (worst {max(seconds):.1f} s)")


if __name__ == "__main__":
    main()
