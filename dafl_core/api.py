"""The Python API. Keyword arguments are the command line's flags, with underscores."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dafl_core import jobs, pipeline, reporting
from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import GRID, SweepConfig
from dafl_core.errors import DaflError, attribute_errors_to
from dafl_core.jobs.run_job import RunCallback, RunRequest, execute_run, profile_run
from dafl_core.jobs.sweep_job import execute_sweep
from dafl_core.storage.export_result import ExportResult
from dafl_core.storage.exports import resolve_output_paths, write_output
from dafl_core.storage.run import Run
from dafl_core.storage.run_summary import RunSummary, summarize_run, summarize_store
from dafl_core.storage.schema import Deployment, Evaluation, LatencySetting, RunProfile
from dafl_core.storage.store import get_default_store
from dafl_core.storage.sweep import Sweep
from dafl_core.storage.sweep_results import SweepResults, collect_sweep_results

if TYPE_CHECKING:
    from torch import nn

type RunReference = RunSummary | str | Path

_convert_os_errors = attribute_errors_to(None)


@_convert_os_errors
def distill(
    *, out: str | Path | None = None, callback: RunCallback | None = None, **settings: Any
) -> RunSummary:
    """Distils a student. Ctrl-C stops early and keeps it; `state` says how the run ended."""
    request = RunRequest(
        config=RunConfig.from_mapping(_describe_teacher(settings)), output_directory=_to_path(out)
    )
    return summarize_run(execute_run(get_default_store(), request, callback))


@_convert_os_errors
def quantize(
    *, out: str | Path | None = None, callback: RunCallback | None = None, **settings: Any
) -> RunSummary:
    """The unchanged teacher in int8, calibrated on generated images, as an ordinary run."""
    config = RunConfig.for_quantization(_describe_teacher(settings))
    request = RunRequest(config=config, output_directory=_to_path(out))
    return summarize_run(execute_run(get_default_store(), request, callback))


@_convert_os_errors
def resume(
    run: RunReference,
    *,
    out: str | Path | None = None,
    callback: RunCallback | None = None,
    **overrides: Any,
) -> RunSummary:
    """Trains a run's student further, as a new run."""
    parent = _open_run(run)
    parent.check_has_student()
    config = parent.config.with_resume_overrides(_describe_teacher(overrides))
    request = RunRequest(config=config, parent=parent, output_directory=_to_path(out))
    return summarize_run(execute_run(get_default_store(), request, callback))


@_convert_os_errors
def sweep(
    *, out: str | Path | None = None, ray: str | None = None, **settings: Any
) -> list[RunSummary]:
    """One run for each of `alpha` × `beta` × `seed`. A repeated call resumes the sweep."""
    return [summarize_run(run) for run in _execute_sweep(GRID, out, ray, settings).list_runs()]


@_convert_os_errors
def experiment(
    name: str, *, out: str | Path | None = None, ray: str | None = None, **settings: Any
) -> SweepResults:
    """Runs `comparison`, `losses`, `ingredients` or `compression`, as a sweep."""
    executed_sweep = _execute_sweep(name, out, ray, settings)
    if results := collect_sweep_results(executed_sweep):
        return results
    raise DaflError(t"No trial finished. The causes are in the runs of {executed_sweep.directory}.")


@_convert_os_errors
def forecast(*, callback: RunCallback | None = None, **settings: Any) -> RunProfile:
    """Validates all input, and measures the student's size and speed, without creating a run."""
    return profile_run(
        get_default_store(), RunConfig.from_mapping(_describe_teacher(settings)), callback
    )


@_convert_os_errors
def evaluate(run: RunReference, data: str | Path, *, classes: str | None = None) -> Evaluation:
    """Evaluates a run's student and teacher on labeled images, and stores the result."""
    return jobs.evaluation_job.evaluate_run(get_default_store(), _open_run(run), str(data), classes)


@_convert_os_errors
def remove_evaluation(run: RunReference, eval_id: str) -> None:
    """Removes what `evaluate` stored, with its warnings. `eval_id` is that of its result."""
    jobs.evaluation_job.remove_evaluation(_open_run(run), eval_id)


@_convert_os_errors
def export(
    run: RunReference,
    *,
    onnx: str | Path | None = None,
    torch: str | Path | None = None,
    safetensors: str | Path | None = None,
    samples: str | Path | None = None,
    model: str = "student",
    precision: str | None = None,
    resolution: int | None = None,
    interface: str | None = None,
    runtime: str | None = None,
    force: bool = False,
    teacher: nn.Module | None = None,
    arch: str | None = None,
    student: str | None = None,
) -> ExportResult:
    """Writes each file whose path is given, and returns their contracts, scores and warnings.

    Without `force`, it replaces only what an earlier export wrote. `precision`, `resolution` and
    `runtime` change the ONNX file, which is then measured again. The last three arguments are
    those of `load_student`; only `interface="original"` may need them.
    """
    arguments = {"onnx": onnx, "torch": torch, "safetensors": safetensors, "samples": samples}
    options = jobs.export_formats.ExportOptions(
        model=model,
        precision=precision,
        resolution=resolution,
        interface=interface,
        runtime=runtime,
        code_overrides=_create_code_overrides(teacher, arch, student),
    )
    destinations = {name: path for name, path in arguments.items() if path}
    return jobs.export_job.export_run(
        get_default_store(), _open_run(run), destinations, options, force=force
    )


@_convert_os_errors
def deploy(
    run: RunReference,
    *,
    data: str | Path | None = None,
    latency_batch: int | None = None,
    latency_threads: int | None = None,
) -> Deployment:
    """Times and scores the student, its variants and the baselines, and stores the result."""
    opened_run = _open_run(run)
    overrides = {"latency_batch": latency_batch, "latency_threads": latency_threads}
    config = RunConfig.from_mapping(
        {
            name: getattr(opened_run.config, name) if value is None else value
            for name, value in overrides.items()
        }
    )
    return jobs.deployment_job.measure_deployment(
        get_default_store(),
        opened_run,
        str(data) if data else None,
        LatencySetting.from_config(config),
    )


@_convert_os_errors
def report(run: RunReference, html: str | Path, *, language: str = "en") -> None:
    """Writes a single-file report that opens offline."""
    store, opened_run = get_default_store(), _open_run(run)
    input_paths = opened_run.config.get_paths().values()
    (path,) = resolve_output_paths(store, {"--html": html}, input_paths).values()
    content = reporting.render_report(store, opened_run, reporting.Translator(language))
    write_output(store, path, content.encode())


@_convert_os_errors
def list_runs() -> list[RunSummary]:
    """The store's readable runs, newest first."""
    return summarize_store(get_default_store())[0]


@_convert_os_errors
def load_student(
    run: RunReference,
    *,
    teacher: nn.Module | None = None,
    arch: str | None = None,
    student: str | None = None,
) -> nn.Module:
    """A run's student as a trainable module: float pixels from 0 to 1 in, logits out.

    A run that was made with a `FILE.py:FACTORY` needs it again, as `arch` or `student`; one
    that was made from a live module needs that as `teacher`.
    """
    overrides = _create_code_overrides(teacher, arch, student)
    return pipeline.load_stored_models(_open_run(run), **overrides)[1]


def _create_code_overrides(
    teacher: nn.Module | None, arch: str | None, student: str | None
) -> dict[str, Any]:
    arguments = {"teacher": teacher, "arch": arch, "student": student}
    return _describe_teacher(
        {name: value for name, value in arguments.items() if value is not None}
    )


def _execute_sweep(
    kind: str, out: str | Path | None, ray_address: str | None, settings: dict[str, Any]
) -> Sweep:
    config = SweepConfig.from_mapping(_describe_teacher(settings) | {"kind": kind})
    return execute_sweep(get_default_store(), config, None, _to_path(out), ray_address)


def _open_run(run: RunReference) -> Run:
    return get_default_store().open_run(run.folder if isinstance(run, RunSummary) else run)


def _to_path(path: str | Path | None) -> Path | None:
    return Path(os.path.expanduser(path)) if path else None


def _describe_teacher(settings: dict[str, Any]) -> dict[str, Any]:
    """Replaces an nn.Module under `teacher` with its name, and passes it as `teacher_module`."""
    if hasattr(settings.get("teacher"), "state_dict"):
        return settings | pipeline.get_module_settings(settings["teacher"])
    return settings
