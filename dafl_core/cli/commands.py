"""One handler for each command. Results go to standard output, and progress to standard error."""

import json
import os
import runpy
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from msgspec.structs import asdict
from tqdm import tqdm

from dafl_core import api, jobs, pipeline
from dafl_core.cli import console
from dafl_core.config.run_config import RunConfig
from dafl_core.config.specs import FACTORIES_VARIABLE, parse_architecture_spec
from dafl_core.config.sweep_config import GRID, SweepConfig
from dafl_core.errors import DaflError
from dafl_core.jobs.sweep_job import execute_sweep
from dafl_core.storage.exports import resolve_output_paths, write_output
from dafl_core.storage.run_summary import RunSummary, encode_csv, summarize_run, summarize_store
from dafl_core.storage.schema import AgreementEstimate, State, encode_output_json
from dafl_core.storage.store import get_default_store
from dafl_core.storage.sweep_results import collect_sweep_results
from dafl_core.storage.verdict import list_estimate_warnings

INTERRUPTED_EXIT_STATUS = 130


def handle_distill(*, as_json: bool, dry_run: bool, out: str | None, **settings: Any) -> int:
    # A user's model may print, which must not mix with the result.
    with redirect_stdout(sys.stderr):
        callback = console.RunProgressBar()
        result = (
            api.forecast(callback=callback, **settings)
            if dry_run
            else api.distill(out=out, callback=callback, **settings)
        )
    if isinstance(result, RunSummary):
        return _report_run(result, as_json)
    _print_result(result, console.format_estimate(result), as_json)
    return 0


def handle_continue(*, run: str, as_json: bool, out: str | None, **overrides: Any) -> int:
    with redirect_stdout(sys.stderr):
        summary = api.resume(run, out=out, callback=console.RunProgressBar(), **overrides)
    return _report_run(summary, as_json)


def handle_sweep(
    *, as_json: bool, out: Path | None, ray: str | None, csv: Path | None, **values: Any
) -> int:
    config = SweepConfig.from_mapping(values)
    store = get_default_store()
    csv_paths = resolve_output_paths(store, {"--csv": csv} if csv else {}, config.list_paths())
    with redirect_stdout(sys.stderr), closing(console.SweepProgressBar()) as progress_bar:
        sweep = execute_sweep(store, config, progress_bar, out, ray)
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
    return 0


def handle_evaluate(*, run: str, data: str, classes: str | None, as_json: bool) -> None:
    evaluation = api.evaluate(run, data, classes=classes)
    summary = summarize_run(get_default_store().open_run(run))
    warnings = list(dict.fromkeys(summary.warnings + evaluation.warnings))
    console.print_warnings(warnings)
    result = vars(summary) | asdict(evaluation) | {"warnings": warnings}
    _print_result(result, console.format_accuracy(evaluation), as_json)


def handle_deploy(*, run: str, as_json: bool, **options: Any) -> None:
    deployment = api.deploy(run, **options)
    _print_result(deployment, console.format_deployment(deployment), as_json)


def handle_export(
    *, run: str, model: str, precision: str | None, resolution: int | None, **paths: str | None
) -> None:
    evaluation = api.export(run, model=model, precision=precision, resolution=resolution, **paths)
    opened_run = get_default_store().open_run(run)
    console.print_warnings(summarize_run(opened_run).warnings)
    for path in filter(None, paths.values()):
        print(f"Wrote {path}")
    if isinstance(evaluation, AgreementEstimate):
        console.print_warnings(list_estimate_warnings(evaluation))
        print(console.format_agreement_range(evaluation.low, evaluation.high))
    elif evaluation:
        console.print_warnings(evaluation.warnings)
        print(console.format_accuracy(evaluation, "This file"))
    elif precision or resolution:
        print("This file's accuracy is unknown. Measure it with `dafl deploy RUN --data PATH`.")
    if paths["torch"]:
        snippet = jobs.run_artifacts.format_pt2_snippet(
            opened_run, os.path.expanduser(paths["torch"])
        )
        print(f"Load it with:\n\n{snippet}")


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
    with tqdm(total=plan.config.epochs, unit="epoch", delay=0.01) as progress_bar:
        result = pipeline.pretrain_teacher(
            plan, output_path, device=device, seed=seed, on_epoch_end=progress_bar.update
        )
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


def _report_run(summary: RunSummary, as_json: bool) -> int:
    """Prints the run's result, and returns the exit status."""
    _print_result(summary, console.format_run(summary), as_json)
    console.print_warnings(summary.warnings)
    if summary.state == State.FAILED:
        raise DaflError(summary.message)
    console.print_warnings(filter(None, [summary.message]))
    return INTERRUPTED_EXIT_STATUS if summary.state == State.STOPPED else 0


def _print_result(result: object, text: str, as_json: bool) -> None:
    print(encode_output_json(result) if as_json else text)
