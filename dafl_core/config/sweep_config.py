"""A sweep's trials: a grid over α and β, or an experiment's variants, for each seed."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dafl_core.config import limits
from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.options import format_flag
from dafl_core.config.recipes import ABLATION_OVERRIDES
from dafl_core.config.run_config import RunConfig
from dafl_core.config.specs import is_local_path
from dafl_core.errors import DaflError

GRID = "grid"
EXPERIMENTS = {
    "comparison": "the paper's table: labels, real images, noise, other images and DAFL",
    "losses": "the paper's ablation: each generator loss on and off, under `dafl`",
    "ingredients": "`fast` with each component removed in turn",
    "compression": "students beside pruning, SVD, weight clustering and binarised weights",
}
AXES = ("alpha", "beta", "seed")
EXPERIMENT_SEEDS = (0, 1, 2)
# RunConfig fields that an experiment's variants set.
VARIANT_FIELDS = ("recipe", "data", "without")
_STUDENT_WIDTHS = ("0.25", "0.75")

type Variants = dict[str, dict[str, Any]]  # RunConfig overrides by variant name


@dataclass(frozen=True)
class Trial:
    variant_name: str  # empty in a grid
    config: RunConfig


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    kind: str  # GRID, or a key of EXPERIMENTS
    base_config: RunConfig
    alpha: tuple[float, ...]
    beta: tuple[float, ...]
    seed: tuple[int, ...]
    train: str | None = None  # real training images, for the variants `labels` and `real`
    proxy: str | None = None

    def __post_init__(self) -> None:
        if (self.train or self.proxy) and self.kind != "comparison":
            raise DaflError("--train and --proxy are accepted only by the experiment `comparison`.")
        if self.kind == GRID:
            return
        if self.kind not in EXPERIMENTS:
            raise DaflError(t"Unknown experiment {self.kind!r}. Use: {', '.join(EXPERIMENTS)}.")
        if len(self.alpha) > 1 or len(self.beta) > 1:
            raise DaflError("An experiment takes one --alpha and one --beta. Use `dafl sweep`.")
        for name in VARIANT_FIELDS:
            if getattr(self.base_config, name) != getattr(RunConfig, name):
                raise DaflError(t"An experiment sets {format_flag(name)} itself. Omit it.")
        # Whether a bundled teacher's test set has been downloaded is known only to the store.
        if self.base_config.eval == "none" or self.base_config.teacher not in BUNDLED_TEACHERS:
            self.check_has_labels(self.base_config.eval_dataset)

    def check_has_labels(self, eval_dataset: str | None) -> None:
        if self.kind != GRID and not eval_dataset:
            raise DaflError("An experiment compares accuracies. Give labelled images with --eval.")

    @classmethod
    def from_mapping(cls, values: dict[str, Any]) -> Self:
        """From RunConfig fields, where each of AXES may be a list, and `kind`, `train`, `proxy`."""
        base_values = dict(values)
        kind = base_values.pop("kind", GRID)
        datasets: dict[str, Any] = {
            name: str(Path(dataset).resolve() if is_local_path(str(dataset)) else dataset)
            for name in ("train", "proxy")
            if (dataset := base_values.pop(name, None))
        }
        if kind != GRID:
            base_values.setdefault("seed", EXPERIMENT_SEEDS)
        axes: dict[str, Any] = {
            name: _parse_axis(name, base_values.pop(name, getattr(RunConfig, name)))
            for name in AXES
        }
        _check_trial_count(math.prod(map(len, axes.values())))
        base_config = RunConfig.from_mapping(base_values).with_absolute_paths()
        return cls(kind=kind, base_config=base_config, **axes, **datasets)

    def to_mapping(self) -> dict[str, Any]:
        """The inverse of `from_mapping`."""
        own_values = {name: value for name, value in vars(self).items() if name != "base_config"}
        return self.base_config.to_mapping() | own_values

    def to_cli_arguments(self) -> list[str]:
        """The arguments of the `dafl` command that runs this sweep."""
        axes = {
            name: ",".join(str(value).removesuffix(".0") for value in values)
            for name in AXES
            if (values := getattr(self, name)) != (getattr(RunConfig, name),) or name == "seed"
        }
        own_values = axes | {"train": self.train, "proxy": self.proxy}
        return [
            *(["sweep"] if self.kind == GRID else ["experiment", self.kind]),
            *self.base_config.to_cli_arguments(),
            *(f"{format_flag(name)}={value}" for name, value in own_values.items() if value),
        ]

    def list_paths(self) -> list[Path]:
        datasets = (Path(text) for text in (self.train, self.proxy) if text and is_local_path(text))
        return sorted({*self.base_config.get_paths().values(), *datasets})

    def create_trials(self, unused_components: Collection[str] = ()) -> list[Trial]:
        """Ordered by seed first, so that an interrupted sweep still covers its grid."""
        # Ablating a component that the run does not use would repeat the first variant.
        variants = {
            name: variant
            for name, variant in self._create_variants().items()
            if name not in unused_components
        }
        trials = []
        for seed, alpha, beta, variant_name in itertools.product(
            self.seed, self.alpha, self.beta, variants
        ):
            name = self.base_config.name or (variant_name and f"{self.kind}: {variant_name}")
            overrides: dict[str, Any] = {"seed": seed, "alpha": alpha, "beta": beta, "name": name}
            config = replace(self.base_config, **overrides | variants[variant_name])
            trials.append(Trial(variant_name, config))
        _check_trial_count(len(trials))
        return trials

    def _create_variants(self) -> Variants:
        match self.kind:
            case "comparison":
                datasets = {"labels": self.train, "real": self.train, "proxy": self.proxy}
                return {
                    recipe: {"recipe": recipe, "data": datasets.get(recipe)}
                    for recipe in ("labels", "real", "noise", "proxy", "dafl", "fast")
                    if datasets.get(recipe, True)
                }
            case "losses":
                return _create_loss_variants()
            case "ingredients":
                return _create_ablation_variants()
            case "compression":
                widths = (self.base_config.student, *_STUDENT_WIDTHS)
                return {width: {"student": width} for width in widths}
        return {"": {}}


def _create_loss_variants() -> Variants:
    weight_fields = {"onehot": "onehot", "activation": "alpha", "entropy": "beta"}
    return {
        "+".join(enabled_losses) or "none": {"recipe": "dafl"}
        | {field: 0.0 for loss, field in weight_fields.items() if loss not in enabled_losses}
        for loss_count in range(len(weight_fields) + 1)
        for enabled_losses in itertools.combinations(weight_fields, loss_count)
    }


def _create_ablation_variants() -> Variants:
    return {
        "whole": {},
        "inheritance": {"init": "scratch"},
        **{name: {"without": (name,)} for name in ABLATION_OVERRIDES},
        "softening": {"temperature": 1.0},
        "blocks": {"match": "logits"},
        "features": {"match": "features"},
        "fsp": {"match": "fsp"},
    }


def _check_trial_count(trial_count: int) -> None:
    limits.check_limit(trial_count, limits.MAX_TRIAL_COUNT, "The sweep", "trials")


def _parse_axis(name: str, value: Any) -> tuple[Any, ...]:
    """From a comma list, a number or an iterable; each item is validated as field `name`."""
    items = value.split(",") if isinstance(value, str) else value
    items = list(items) if hasattr(items, "__iter__") else [items]
    if not items:
        raise DaflError(t"{format_flag(name)}: expected at least one value; got none.")
    limits.check_limit(len(items), limits.MAX_TRIAL_COUNT, format_flag(name), "values")
    configs = (RunConfig.from_mapping({name: str(item)}) for item in items)
    return tuple(sorted({getattr(config, name) for config in configs}))
