"""Queries for the runs that are displayed beside another run."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.storage.run import DEMO_NOISE_RUN, DEMO_RUN, Run
from dafl_core.storage.schema import Evaluation, State
from dafl_core.storage.store import RunStore

# Queries read at most this many runs, so that a large store does not slow every page.
_MAX_SEARCHED_RUNS = 40
_TASK_FIELDS = (
    "teacher",
    "arch",
    "input_shape",
    "mean",
    "std",
    "entry",
    "output",
    "task",
    "pixel_range",
    "channel_order",
    "resize",
    "crop",
    "interpolation",
    "classes",
    "features",
    "student",
    "eval",
)


def filter_valid_runs(runs: Iterable[Run], predicate: Callable[[Run], object] = bool) -> list[Run]:
    """The runs that satisfy `predicate`, without those whose files cannot be read."""
    selected_runs = []
    for run in runs:
        with suppress(DaflError):
            if run.is_valid() and predicate(run):
                selected_runs.append(run)
    return selected_runs


def list_recent_runs(store: RunStore) -> list[Run]:
    return filter_valid_runs(store.list_runs()[:_MAX_SEARCHED_RUNS])


def find_previous_run(store: RunStore, run: Run) -> Run | None:
    """The latest earlier run of the same teacher, where both train a student."""
    if run.is_recorded or run.config.keeps_teacher:
        return None
    earlier_runs = [other for other in store.list_runs() if other.id < run.id]
    matches = filter_valid_runs(
        earlier_runs[:_MAX_SEARCHED_RUNS],
        lambda other: (
            other.config.teacher == run.config.teacher
            and not other.config.keeps_teacher
            and other.read_events()
        ),
    )
    return matches[0] if matches else None


def get_task_fields(config: RunConfig) -> dict[str, Any]:
    """The fields that define the models and the evaluation, for a run that trains a student."""
    values = {name: getattr(config, name) for name in _TASK_FIELDS}
    return values | {"student": RunConfig.student} if config.keeps_teacher else values


def create_noise_config(run: Run) -> RunConfig:
    """The same training time and, through the seed, the same initial student, trained on noise."""
    config, status = run.config, run.status
    seconds, steps = config.budget_seconds, config.steps
    if status.state != State.FINISHED:
        seconds, steps = max(0.1, round(status.progress.seconds, 1)), None
    return replace(
        config,
        recipe="noise",
        init="inherit" if run.profile.init == "inherit" else "scratch",
        seconds=seconds,
        steps=steps,
        eval=config.eval or config.eval_dataset,
        data=None,
        name="",
        device=RunConfig.device,
        alpha=RunConfig.alpha,
        beta=RunConfig.beta,
        onehot=RunConfig.onehot,
    )


def supports_noise_baseline(run: Run) -> bool:
    """For a continued, ablated or searched run, the seed does not reproduce the initial student."""
    config = run.config
    return config.recipe != "noise" and not (
        run.parent_id or config.without or config.searches_student or config.keeps_teacher
    )


def find_matching_evaluation(run: Run, evaluation: Evaluation) -> Evaluation | None:
    """That of `run` on the same images. Without an `eval_id`, the name and the size decide."""
    evaluations = run.list_evaluations()
    matches = [item for item in evaluations if item.eval_id and item.eval_id == evaluation.eval_id]
    matches += [
        item
        for item in evaluations
        if not (item.eval_id and evaluation.eval_id)
        and (item.eval_name, item.eval_size) == (evaluation.eval_name, evaluation.eval_size)
    ]
    return matches[0] if matches else None


def find_noise_baseline(store: RunStore, run: Run) -> Run | None:
    if not supports_noise_baseline(run):
        return None
    expected_config = create_noise_config(run)
    matches = filter_valid_runs(
        [DEMO_NOISE_RUN] if run == DEMO_RUN else store.list_runs()[:_MAX_SEARCHED_RUNS],
        lambda other: (
            other.config.recipe == "noise"
            and other.status.state == State.FINISHED
            and not other.parent_id
            and create_noise_config(other) == expected_config
        ),
    )
    return matches[0] if matches else None
