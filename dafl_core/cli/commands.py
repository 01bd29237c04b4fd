"""One handler for each command. Results go to standard output, and progress to standard error."""

import itertools
import json
import os
import runpy
import sys
from collections.abc import Callable, Sized
from contextlib import closing, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from dafl_core import api, jobs, pipeline
from dafl_core.cli import console, progress
from dafl_core.config.run_config import RunConfig
from dafl_core.config.specs import FACTORIES_VARIABLE, parse_architecture_spec
from dafl_core.config.sweep_config import GRID, SweepConfig
from dafl_core.errors import DaflError
from dafl_core.jobs.sweep_job import execute_sweep
from dafl_core.storage.exports import resolve_output_paths, write_output
from dafl_core.storage.run_summary import RunSummary, encode_csv, summarize_run, summarize_store
from dafl_core.storage.schema import State, encode_output_json
from dafl_core.storage.store import get_default_store
from dafl_core.storage.sweep_results import collect_sweep_results

INTERRUPTED_EXIT_STATUS = 130
_WARNING_EXIT_STATUS = 3


def handle_distill(
    *, as_json: bool, strict: bool, dry_run: bool, out: str | None, **settings: Any
) -> int:
    if not dry_run:
        return _execute_run(partial(api.distill, out=out, **settings), as_json, strict)
    with redirect_stdout(sys.stderr):
        profile = api.forecast(callback=progress.RunProgress(), **settings)
    _print_result(profile, console.format_profile(profile), as_json)
    return _get_exit_status(console.list_profile_warnings(profile), strict)


def handle_quantize(*, as_json: bool, strict: bool, **settings: Any) -> int:
    return _execute_run(partial(api.quantize, **settings), as_json, strict)


def handle_continue(*, run: str, as_json: bool, strict: bool, **overrides: Any) -> int:
    return _execute_run(partial(api.resume, run, **overrides), as_json, strict)


def handle_sweep(
    *,
    as_json: bool,
    strict: bool,
    out: Path | None,
    ray: str | None,
    csv: Path | None,
    **values: Any,
) -> int:
    config = SweepConfig.from_mapping(values)
    store = get_default_store()
    csv_paths = resolve_output_paths(store, {"--csv": csv} if csv else {}, config.list_paths())
    with redirect_stdout(sys.stderr), closing(progress.SweepProgress()) as callback:
        sweep = execute_sweep(store, config, callback, out, ray)
    summaries = [summarize_run(run) for run in sweep.list_runs()]
    results = collect_sweep_results(sweep)
    for path in csv_paths.values():
        write_output(store, path, encode_csv(summaries))
    for summary in summaries:
        console.print_warnings(f"{summary.run}: {warning}" for warning in summary.warnings)
    text = console.format_sweep_results(sweep, results)
    _print_result(summaries if config.kind == GRID else results, text, as_json)
    if (status := sweep.status).state == State.FAILED:
        raise DaflError(t"{status.message} The same command retries them.")
    if status.state == State.STOPPED:
        print("Stopped. The same command resumes it.", file=sys.stderr)
        return INTERRUPTED_EXIT_STATUS
    return _get_exit_status([summary for summary in summaries if summary.warnings], strict)


def handle_evaluate(
    *,
    run: str,
    data: str | None,
    remove: str | None,
    classes: str | None,
    as_json: bool,
    strict: bool,
) -> int:
    evaluation = api.evaluate(run, data, classes=classes) if data is not None else None
    if remove is not None:
        api.remove_evaluation(run, remove)
    summary = summarize_run(get_default_store().open_run(run))
    result, text = vars(summary), f"Removed the evaluation {remove}."
    if evaluation:
        warnings = list(dict.fromkeys(summary.warnings + evaluation.warnings))
        result = result | asdict(evaluation) | {"warnings": warnings}
        text = console.format_evaluation(evaluation)
    console.print_warnings(result["warnings"])
    _print_result(result, text, as_json)
    return _get_exit_status(result["warnings"], strict)


def handle_deploy(*, run: str, as_json: bool, strict: bool, **options: Any) -> int:
    deployment = api.deploy(run, **options)
    warnings = deployment.warnings + deployment.candidates[1].warnings
    console.print_warnings(warnings)
    _print_result(deployment, console.format_deployment(deployment), as_json)
    return _get_exit_status(warnings, strict)


def handle_export(*, run: str, as_json: bool, strict: bool, **options: Any) -> int:
    with redirect_stdout(sys.stderr):
        result = api.export(run, **options)
    console.print_warnings(result.warnings)
    text = console.format_export(result)
    for file in result.files:
        if file.format == "torch" and file.interface:
            opened_run = get_default_store().open_run(run)
            snippet = jobs.export_formats.format_pt2_snippet(opened_run, file.path, file.interface)
            text += f"\nLoad it with:\n\n{snippet}"
    _print_result(result, text, as_json)
    return _get_exit_status(result.warnings, strict)


def handle_report(*, run: str, html: str, language: str) -> None:
    api.report(run, html, language=language)
    print(f"Wrote {html}")


def handle_runs(*, as_json: bool) -> None:
    summaries, damaged_ids = summarize_store(get_default_store())
    _print_result(summaries, console.format_runs_table(summaries), as_json)
    for run_id in damaged_ids:
        message = f"{run_id} is damaged and cannot be read."
        print(console.escape_control_characters(message), file=sys.stderr)


def handle_pretrain(
    *,
    data: str,
    teacher: str | None,
    arch: str | None,
    classes: str | None,
    eval_dataset: str | None,
    epochs: int | None,
    device: str,
    seed: int,
    out: Path | None,
    as_json: bool,
) -> None:
    output_path = out or Path(f"{arch or teacher or RunConfig.teacher}.safetensors")
    if output_path.exists() or not output_path.parent.is_dir():
        raise DaflError(t"--out: expected a new file in an existing directory; got {output_path}.")
    if epochs is not None and epochs < 1:
        raise DaflError(t"--epochs: expected at least 1; got {epochs}.")
    plan = pipeline.plan_pretraining(
        get_default_store(),
        data,
        teacher=teacher,
        arch=arch,
        classes=classes,
        eval_dataset=eval_dataset,
        epochs=epochs,
    )
    epoch_numbers, epoch_count = itertools.count(1), plan.config.epochs
    with closing(progress.ProgressDisplay()) as display:

        def show_epoch() -> None:
            epoch = next(epoch_numbers)
            display.show_progress(epoch / epoch_count, f"epoch {epoch} of {epoch_count}")

        result = pipeline.pretrain_teacher(
            plan, output_path, device=device, seed=seed, on_epoch_end=show_epoch
        )
    console.print_warnings(result["notes"])
    text = f"Wrote {output_path}."
    if eval_dataset:
        text += " Accuracy {accuracy:.2%} on {eval_name} ({eval_size:,} images).".format(**result)
    _print_result(result, text, as_json)


def handle_dashboard(*, arch: list[str], port: int | None, headless: bool) -> None:
    factories = []
    for text in arch:
        spec = parse_architecture_spec(text)
        if spec.path is None or not os.path.isfile(spec.path):
            raise DaflError(t"--arch: expected FILE.py:FACTORY with an existing file; got {text}.")
        factories.append(f"{spec.path.resolve()}:{spec.name}")
    # Streamlit reads the .streamlit directory beside the script, whatever the working directory.
    command = ["streamlit", "run", str(_find_dashboard_script())]
    if port is not None:
        command.append(f"--server.port={port}")
    if headless:
        command.append("--server.headless=true")
    os.environ[FACTORIES_VARIABLE] = json.dumps(factories)
    sys.argv = command
    runpy.run_module("streamlit", run_name="__main__")


def _find_dashboard_script() -> Path:
    """Inside an installed package, or beside the package in a checkout."""
    package_directory = Path(__file__).parents[1]
    installed_script = package_directory / "_dashboard" / "app.py"
    return installed_script if installed_script.exists() else package_directory.parent / "app.py"


def _execute_run(execute: Callable[..., RunSummary], as_json: bool, strict: bool) -> int:
    """Prints the run's progress and its result, and returns the exit status."""
    # A user's model may print, which must not mix with the result.
    with redirect_stdout(sys.stderr), closing(progress.RunProgress()) as callback:
        summary = execute(callback=callback)
    _print_result(summary, console.format_run(summary), as_json)
    is_failed = summary.state == State.FAILED
    console.print_warnings(w for w in summary.warnings if not is_failed or w != summary.message)
    if is_failed:
        raise DaflError(summary.message)
    if summary.state == State.STOPPED:
        return INTERRUPTED_EXIT_STATUS
    return _get_exit_status(summary.warnings, strict)


def _get_exit_status(warnings: Sized, strict: bool) -> int:
    return _WARNING_EXIT_STATUS if strict and warnings else 0


def _print_result(result: object, text: str, as_json: bool) -> None:
    print(encode_output_json(result) if as_json else text)
