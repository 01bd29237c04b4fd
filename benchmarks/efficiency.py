"""A training step's useful FLOP rate, as a fraction of this machine's matmul rate.

python -m benchmarks.efficiency [NAME=VALUE ...]
"""

import itertools
import sys
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from dafl_core.config.run_config import RunConfig
from dafl_core.models.profiling import measure_median_latency
from dafl_core.pipeline.run_setup import create_setup
from dafl_core.teachers.loading import load_teacher
from dafl_core.training.trainer import DistillationTrainer

_MATRIX_SIDE = 2048
_DEFAULT_STEP_COUNT = 200
_PHASES = ("images and labels", "student forward", "backward and update")


def measure_matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    matrix = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE, device=device, dtype=dtype)
    return 2 * _MATRIX_SIDE**3 / measure_median_latency(lambda: matrix @ matrix, device, 1.0)


def measure_phase_seconds(trainer: DistillationTrainer, step_count: int) -> dict[str, float]:
    """The mean duration of each phase of a step, without prefetching."""
    phase_seconds = dict.fromkeys(_PHASES, 0.0)
    timestamps: list[float] = []

    def record_timestamp(*_: object) -> None:
        timestamps.append(time.perf_counter())

    with (
        trainer.student.register_forward_pre_hook(record_timestamp),
        trainer.student.register_forward_hook(record_timestamp),
    ):
        for _ in range(step_count):
            timestamps.clear()
            record_timestamp()
            trainer.train_step()
            torch.get_device_module(trainer.device_config.device).synchronize()
            record_timestamp()
            for phase, (start, end) in zip(_PHASES, itertools.pairwise(timestamps), strict=True):
                phase_seconds[phase] += (end - start) / step_count
    return phase_seconds


def count_useful_flops(trainer: DistillationTrainer) -> float:
    """Per step: the networks and renderers, forward and backward, without Muon's iteration."""
    interval = trainer.recipe.source.update_interval
    with FlopCounterMode(display=False) as step_counter:
        for _ in range(interval):
            trainer.train_step()
    with FlopCounterMode(display=False) as optimizer_counter:
        for optimizer in trainer.optimizers:
            optimizer.step()
    return float(step_counter.get_total_flops() / interval - optimizer_counter.get_total_flops())


def main() -> None:
    overrides = dict(argument.split("=", 1) for argument in sys.argv[1:])
    config = RunConfig.from_mapping({"steps": _DEFAULT_STEP_COUNT} | overrides)
    teacher, metadata = load_teacher(config)
    device = torch.device("cpu")  # a CUDA graph runs no hooks, so its phases cannot be timed
    setup = create_setup(teacher.to(device), metadata, config)
    trainer = DistillationTrainer(setup.student, setup.source, setup.recipe, setup.budget)

    trainer.train_step()  # the first step also builds the optimizers
    phase_seconds = measure_phase_seconds(trainer, config.steps or _DEFAULT_STEP_COUNT)
    step_seconds = sum(phase_seconds.values())
    rate = count_useful_flops(trainer) / step_seconds
    fractions = (f"{name} {seconds / step_seconds:.0%}" for name, seconds in phase_seconds.items())
    print(f"{1000 * step_seconds:.1f} ms a step: {', '.join(fractions)}")
    for dtype in dict.fromkeys((torch.float32, trainer.device_config.dtype)):
        peak = measure_matmul_rate(device, dtype)
        print(f"{rate / 1e9:.0f} GFLOP/s is {rate / peak:.0%} of {peak / 1e9:.0f} in {dtype}")


if __name__ == "__main__":
    main()
