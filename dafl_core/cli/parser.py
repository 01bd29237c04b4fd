"""The command line's flags, its entry point and its exit status."""

import argparse
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from dafl_core.cli import commands, console
from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.choices import INTERFACES, PRECISIONS, RUNTIMES
from dafl_core.config.options import format_flag
from dafl_core.config.run_config import (
    DEVICE_NAMES,
    OPTIONS,
    QUANTIZATION_STEPS,
    STUDENT_FIELDS,
    RunConfig,
)
from dafl_core.config.sweep_config import AXES, EXPERIMENT_SEEDS, EXPERIMENTS, VARIANT_FIELDS
from dafl_core.errors import DaflError, describe_os_error, summarize_exception
from dafl_core.storage.store import get_default_store

_BUDGET_NAMES = ("seconds", "steps")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DaflError(t"{message}. See `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> int:
    # The help has α and β, which a legacy code page such as cp1252 cannot encode.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        options = vars(create_parser().parse_args(arguments))
        return int(options.pop("handler")(**options) or 0)
    except DaflError as error:
        message: str = str(error)
    except OSError as error:
        message = describe_os_error(error)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return commands.INTERRUPTED_EXIT_STATUS
    except Exception as error:  # noqa: BLE001 - a fault of this package or of the user's code
        message = f"{type(error).__name__}: {summarize_exception(error)}."
        with suppress(OSError):
            path = get_default_store().write_error_log(traceback.format_exc())
            message += f" The traceback is in {path}."
    print("error:", console.escape_control_characters(message), file=sys.stderr)
    return 1


def create_parser() -> argparse.ArgumentParser:
    root = _Parser(prog="dafl", description="Distil an image classifier without its training data.")
    subcommands = root.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str,
        handler: Callable[..., object],
        summary: str,
        *,
        takes_run: bool = False,
        has_json_output: bool = True,
        has_warnings: bool = True,
    ) -> argparse.ArgumentParser:
        subparser = subcommands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(handler=handler)
        if takes_run:
            subparser.add_argument("run", metavar="RUN", help="a run's ID or directory")
        if has_json_output:
            subparser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        if has_json_output and has_warnings:
            subparser.add_argument(
                "--strict", action="store_true", help="exit with 3 if there are warnings"
            )
        return subparser

    distill = add_command("distill", commands.handle_distill, "distil a student")
    _add_run_options(distill, show_defaults=True)
    distill.add_argument(
        "--dry-run", action="store_true", help="check the input and size the student, then stop"
    )

    resume = add_command(
        "continue",
        commands.handle_continue,
        "train a run's student further, as a new run",
        takes_run=True,
    )
    _add_run_options(resume, show_defaults=False)

    quantize = add_command(
        "quantize", commands.handle_quantize, "convert the unchanged teacher to int8, without data"
    )
    _add_run_options(quantize, show_defaults=True, excluded_names=(*STUDENT_FIELDS, *_BUDGET_NAMES))
    quantize.add_argument(
        "--seconds", default=argparse.SUPPRESS, metavar="N", help="of generating images"
    )
    quantize.add_argument(
        "--steps",
        default=argparse.SUPPRESS,
        metavar="N",
        help=f"updates of the generator (default: {QUANTIZATION_STEPS})",
    )

    for subparser in (distill, quantize, resume):
        subparser.add_argument(
            "--out", metavar="DIR", help="the run's directory (default: the store)"
        )

    sweep = add_command(
        "sweep", commands.handle_sweep, "run a grid over α, β and seeds, or resume it"
    )
    _add_sweep_options(sweep, axis_defaults={name: str(getattr(RunConfig, name)) for name in AXES})

    experiment = add_command("experiment", commands.handle_sweep, "run a comparison or an ablation")
    experiment.add_argument(
        "kind",
        choices=EXPERIMENTS,
        help="; ".join(f"{name}: {purpose}" for name, purpose in EXPERIMENTS.items()),
    )
    seeds = ",".join(map(str, EXPERIMENT_SEEDS))
    _add_sweep_options(experiment, axis_defaults={"seed": seeds}, excluded_names=VARIANT_FIELDS)
    experiment.add_argument(
        "--train", metavar="PATH", help="labelled training images, for the variants labels and real"
    )
    experiment.add_argument("--proxy", metavar="PATH", help="other images, for the variant proxy")

    evaluate = add_command(
        "evaluate", commands.handle_evaluate, "score a run on labelled images", takes_run=True
    )
    action = evaluate.add_mutually_exclusive_group(required=True)
    action.add_argument("--data", metavar="PATH", help="a file, a directory or a dataset's name")
    action.add_argument("--remove", metavar="ID", help="remove a stored evaluation, by its eval_id")
    evaluate.add_argument(
        "--classes", metavar=OPTIONS["classes"].metavar, help="default: the run's class names"
    )

    export = add_command(
        "export",
        commands.handle_export,
        "write a run's student or samples",
        takes_run=True,
    )
    export.add_argument("--onnx", metavar="FILE", help="one self-contained ONNX file")
    export.add_argument("--torch", metavar="FILE.pt2", help="loads in torch without this package")
    export.add_argument("--safetensors", metavar="FILE", help="the weights alone")
    export.add_argument("--samples", metavar="FILE.npz", help="generated images and their labels")
    export.add_argument("--model", choices=("student", "teacher"), default="student")
    export.add_argument("--precision", choices=PRECISIONS, help="of --onnx (default: the run's)")
    export.add_argument(
        "--resolution", type=int, metavar="SIDE", help="the longer side at which --onnx computes"
    )
    export.add_argument(
        "--interface",
        choices=INTERFACES,
        help="the teacher's own input and output, or pixels from 0 to 1 and logits "
        "(default: original for --onnx of an ONNX teacher, else pixels)",
    )
    export.add_argument(
        "--runtime", choices=RUNTIMES, help=f"{OPTIONS['runtime'].help} (default: the run's)"
    )
    export.add_argument("--force", action="store_true", help="replace a file that no export wrote")
    for name in ("arch", "student"):
        export.add_argument(
            format_flag(name),
            metavar="FILE.py:FACTORY",
            help="the run's own code, which --interface original may need again",
        )

    deploy = add_command(
        "deploy",
        commands.handle_deploy,
        "time and score a run's student beside int8 and resizing",
        takes_run=True,
    )
    deploy.add_argument("--data", metavar="PATH", help="labelled images (default: the run's)")
    for name in ("latency_batch", "latency_threads"):
        deploy.add_argument(
            format_flag(name), metavar="N", help=f"{OPTIONS[name].help} (default: the run's)"
        )

    report = add_command(
        "report",
        commands.handle_report,
        "write a one-file report",
        takes_run=True,
        has_json_output=False,
    )
    report.add_argument("--html", required=True, metavar="FILE")
    report.add_argument("--language", choices=("en", "ko"), default="en")

    add_command("runs", commands.handle_runs, "list the stored runs", has_warnings=False)

    pretrain = add_command(
        "pretrain",
        commands.handle_pretrain,
        "train a teacher like a bundled one",
        has_warnings=False,
    )
    pretrain.add_argument("--data", required=True, metavar="PATH", help="labelled training images")
    pretrain.add_argument(
        "--teacher",
        choices=tuple(BUNDLED_TEACHERS),
        help="whose recipe to follow (default: mnist, or one that suits --arch and the labels)",
    )
    pretrain.add_argument(
        "--arch", metavar="NAME", help="a built-in architecture, such as resnet20"
    )
    pretrain.add_argument("--classes", metavar="A,B,…|FILE", help="default: that teacher's")
    pretrain.add_argument("--device", choices=DEVICE_NAMES, default="auto")
    pretrain.add_argument(
        "--eval", dest="eval_dataset", metavar="PATH", help="labelled images to score it on"
    )
    pretrain.add_argument("--epochs", type=int, help="default: that teacher's")
    pretrain.add_argument("--seed", type=int, default=0)
    pretrain.add_argument(
        "--out",
        type=_expand_path,
        metavar="FILE",
        help="default: ARCH.safetensors or TEACHER.safetensors",
    )

    dashboard = add_command(
        "dashboard", commands.handle_dashboard, "open the dashboard", has_json_output=False
    )
    dashboard.add_argument(
        "--arch",
        action="append",
        default=[],
        metavar="FILE.py:FACTORY",
        help="offer your own architecture; may be repeated",
    )
    dashboard.add_argument("--port", type=int)
    dashboard.add_argument("--headless", action="store_true", help="do not open a browser")
    return root


def _expand_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _add_run_options(
    parser: argparse.ArgumentParser, *, show_defaults: bool, excluded_names: Sequence[str] = ()
) -> None:
    for name, option in OPTIONS.items():
        if name in excluded_names:
            continue
        default = (
            f" (default: {getattr(RunConfig, name)})"
            if show_defaults and getattr(RunConfig, name) not in (None, "")
            else ""
        )
        parser.add_argument(
            format_flag(name),
            default=argparse.SUPPRESS,
            metavar=option.metavar or "|".join(option.choices or "N"),
            help=option.help + default,
        )


def _add_sweep_options(
    parser: argparse.ArgumentParser,
    *,
    axis_defaults: dict[str, str],
    excluded_names: Sequence[str] = (),
) -> None:
    for name, default in axis_defaults.items():
        parser.add_argument(
            format_flag(name),
            default=argparse.SUPPRESS,
            metavar="N[,N…]",
            help=f"{OPTIONS[name].help} (default: {default})",
        )
    _add_run_options(parser, show_defaults=True, excluded_names=[*axis_defaults, *excluded_names])
    parser.add_argument("--ray", metavar="ADDRESS", help="run the trials on this Ray cluster")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write a line for each run")
    parser.add_argument(
        "--out",
        type=_expand_path,
        metavar="DIR",
        help="keep it and its runs here (default: the store)",
    )
