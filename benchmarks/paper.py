"""Prints the CIFAR table: each data-free row, and then its ceiling on real images.

python -m benchmarks.paper cpu
python -m benchmarks.paper gpu --flowers PATH

Each dataset has a training split and a test or validation split. `gpu` first trains its teachers.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands import run_command
from benchmarks.photographs import measure_row
from dafl_core.config.options import parse_integers
from dafl_core.config.run_config import RunConfig

_GPU_TEACHER_EPOCHS = 100


class Row(NamedTuple):
    dataset: str
    student: str
    init: str
    seconds: int


ROWS = {
    "cpu": [
        Row("cifar10", "resnet20", "scratch", 900),
        Row("cifar100", "resnet20", "scratch", 1800),
    ],
    "gpu": [
        Row("cifar10", "resnet18-cifar", "scratch", 180),
        Row("cifar100", "resnet18-cifar", "scratch", 300),
        Row("flowers", "half", "inherit", 60),
    ],
}


def train_gpu_teacher(dataset: str, data: str, directory: Path) -> Path:
    """A ResNet-34 for CIFAR, or a fine-tuned ResNet-18. An existing file is reused."""
    path = directory / f"{dataset}-teacher.safetensors"
    if path.exists():
        return path
    if dataset == "flowers":
        arguments = ["resnet18.tv_in1k", f"--train={Path(data, 'train')}", f"--out={path}"]
        subprocess.run([sys.executable, "-m", "benchmarks.fine_tune", *arguments], check=True)
    else:
        flags = [f"--teacher={dataset}", f"--data={data}", f"--epochs={_GPU_TEACHER_EPOCHS}"]
        run_command("pretrain", "--arch=resnet34-cifar", "--device=cuda", f"--out={path}", *flags)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hardware", choices=ROWS)
    parser.add_argument("--cifar10", default="CIFAR10", metavar="PATH")
    parser.add_argument("--cifar100", default="CIFAR100", metavar="PATH")
    parser.add_argument("--flowers", metavar="PATH", help="without it, that row is left out")
    parser.add_argument("--seeds", type=parse_integers, default=(0, 1))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every budget")
    parser.add_argument("--teachers", type=Path, default=Path(), metavar="DIRECTORY")
    arguments = parser.parse_args()
    is_gpu, has_header = arguments.hardware == "gpu", False
    for row in ROWS[arguments.hardware]:
        if not (data := getattr(arguments, row.dataset)):
            continue
        teacher = (
            train_gpu_teacher(row.dataset, data, arguments.teachers) if is_gpu else row.dataset
        )
        config = RunConfig(
            teacher=str(teacher),
            student=row.student,
            init=row.init,
            seconds=arguments.scale * row.seconds,
            eval=data,
            device="cuda" if is_gpu else "cpu",
        )
        trainer = config.requested_recipe.trainer
        real_flags = ["--recipe=real", f"--data={data}", f"--match={trainer.match}"]
        real_flags.append(f"--temperature={trainer.temperature}")
        for images, flags in {"generated": [], "real": real_flags}.items():
            cells = {"row": f"{row.dataset} → {row.student}", "images": images}
            cells |= measure_row([*config.to_cli_arguments(), *flags], arguments.seeds)
            if not has_header:
                print(f"| {' | '.join(cells)} |\n" + "|---" * len(cells) + "|")
            print(f"| {' | '.join(cells.values())} |", flush=True)
            has_header = True


if __name__ == "__main__":
    main()
