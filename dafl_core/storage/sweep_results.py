"""A sweep's results without its runs: the API's result, and the recorded experiments."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from msgspec import Struct, field

from dafl_core.config.bundled import ASSETS_DIRECTORY
from dafl_core.errors import Message
from dafl_core.storage.quality_warnings import list_run_warnings
from dafl_core.storage.schema import BaselineResult, State, decode_json
from dafl_core.storage.sweep import Sweep

RECORDED_RESULTS_DIRECTORY = ASSETS_DIRECTORY / "experiments"


class TrialResult(Struct, frozen=True, kw_only=True):
    """Of one finished trial. `row`, `seed`, `run`, `accuracy` and `bytes` are released names."""

    row: str  # the variant's name
    alpha: float
    beta: float
    seed: int
    run: str | None  # None in recorded results
    data_free: bool
    accuracy: float | None
    effective_classes: float = field(name="classes")
    steps: int
    bytes: int
    warnings: list[Message] = field(default_factory=list)

    @property
    def value(self) -> float:
        """`accuracy` or, without labeled images, `effective_classes`."""
        return self.effective_classes if self.accuracy is None else self.accuracy


@dataclass(frozen=True)
class SeedStatistics:
    """Of `TrialResult.value` over seeds."""

    mean: float
    minimum: float
    maximum: float
    trials: list[TrialResult]


class SweepResults(Struct, frozen=True, kw_only=True):
    """The field names are released, as attributes and as --json keys."""

    kind: str
    teacher: str
    command: str
    hardware: list[str]
    seconds: float | None
    steps: int | None
    eval_name: str | None
    eval_size: int | None
    teacher_accuracy: float | None
    teacher_bytes: int
    scores: list[TrialResult]
    baselines: list[BaselineResult]

    @property
    def rows(self) -> dict[str, SeedStatistics]:
        """By variant name."""
        return self._aggregate_by(lambda trial: trial.row)

    @property
    def grid(self) -> dict[tuple[float, float], SeedStatistics]:
        """By (α, β)."""
        return self._aggregate_by(lambda trial: (trial.alpha, trial.beta))

    def _aggregate_by[Key: Hashable](
        self, get_key: Callable[[TrialResult], Key]
    ) -> dict[Key, SeedStatistics]:
        groups = defaultdict(list)
        for trial in self.scores:
            groups[get_key(trial)].append(trial)
        aggregates = {}
        for key, trials in groups.items():
            values = [trial.value for trial in trials]
            mean = statistics.mean(values)
            aggregates[key] = SeedStatistics(mean, min(values), max(values), trials)
        return aggregates


def collect_sweep_results(sweep: Sweep) -> SweepResults | None:
    """None until a trial has finished. A stopped trial had less compute, and is excluded."""
    trial_results, estimates = [], []
    for index, trial in enumerate(sweep.read_trials()):
        if (run := sweep.get_trial_run(index)) and (status := run.status).state == State.FINISHED:
            assert status.final_metrics is not None
            estimates.append(run.profile)
            trial_results.append(
                TrialResult(
                    row=trial.variant_name,
                    alpha=trial.config.alpha,
                    beta=trial.config.beta,
                    seed=trial.config.seed,
                    run=run.id,
                    data_free=not trial.config.trains_on_real_data,
                    accuracy=status.final_metrics.accuracy,
                    effective_classes=status.final_metrics.effective_classes,
                    steps=status.progress.step,
                    bytes=run.profile.student.bytes,
                    warnings=list_run_warnings(run),
                )
            )
    if not trial_results:
        return None
    config, profile = sweep.config.base_config, estimates[0]
    return SweepResults(
        kind=sweep.config.kind,
        teacher=config.teacher,
        command=shlex.join(["dafl", *sweep.config.to_cli_arguments()]),
        hardware=sorted({profile.hardware for profile in estimates}),
        seconds=profile.budget_seconds or config.budget_seconds,
        steps=config.steps,
        eval_name=profile.eval_name,
        eval_size=profile.eval_size,
        teacher_accuracy=profile.teacher_accuracy,
        teacher_bytes=profile.teacher.bytes,
        scores=trial_results,
        baselines=sweep.read_baselines(),
    )


def read_recorded_results(kind: str) -> list[SweepResults]:
    """The results of `kind` that ship with the package, MNIST teachers first."""
    paths = RECORDED_RESULTS_DIRECTORY.glob(f"{kind}-*.json")
    results = (decode_json(path.read_bytes(), SweepResults) for path in paths)
    return sorted(results, key=lambda item: (not item.teacher.startswith("mnist"), item.teacher))
