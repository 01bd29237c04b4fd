"""Recipes: a trainer config, and the config of the source that supplies training images."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

GENERATOR_LOSS_NAMES = ("onehot", "activation", "entropy")


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    init: str = "scratch"
    batch_size: int | None = None  # None: chosen from the teacher's FLOPs and the device
    generator_update_interval: int = 5  # student steps for each update of the source
    # Inherited weights: rank channels on synthetic images, and refit the next layer.
    reconstruct_weights: bool = True
    probe_priors: bool = True
    temperature: float = 8.0
    # A randomly initialized student learns more from softer targets.
    scratch_temperature_factor: float = 1.0
    match: str = "logits"
    muon_learning_rate: float | None = 0.06  # None: Adam on all parameters
    muon_weight_decay: float = 0.0
    adam_learning_rate: float = 0.02
    learning_rate_decay: bool = True
    fast_kernels: bool = True


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    """Base class of the image sources' configs."""

    uses_generator: ClassVar[bool] = False  # whether --alpha, --beta and --onehot apply
    requires_images: ClassVar[bool] = False
    requires_labels: ClassVar[bool] = False
    requires_batch_norm: ClassVar[bool] = False

    def list_loss_names(self, beta: float) -> tuple[str, ...]:
        """The loss terms that the source reports for every teacher."""
        return GENERATOR_LOSS_NAMES if self.uses_generator else ()


@dataclass(frozen=True, kw_only=True)
class RandomProceduralSourceConfig(SourceConfig):
    probe_priors: bool = True
    replay_fraction: float = 0.65  # of each batch; the remainder is newly rendered
    replay_affine_strength: float = 0.4
    replay_elastic: bool = True


@dataclass(frozen=True, kw_only=True)
class GuidedSourceConfig(RandomProceduralSourceConfig):
    uses_generator: ClassVar[bool] = True

    generator_learning_rate: float = 0.22
    generator_affine_strength: float = 0.15
    class_quota: bool = True
    batch_norm_loss: bool = True

    def list_loss_names(self, beta: float) -> tuple[str, ...]:
        return GENERATOR_LOSS_NAMES + (("quota",) if self.class_quota and beta > 0 else ())


@dataclass(frozen=True, kw_only=True)
class ConvolutionalSourceConfig(SourceConfig):
    uses_generator: ClassVar[bool] = True

    generator_learning_rate: float = 0.03
    # The fractions by which each update shrinks the generator's weights before perturbing them.
    latent_restart_rate: float = 0.05
    shared_restart_rate: float = 0.02
    # One augmentation serves the generator's update and the student's batch.
    affine_strength: float = 1.0
    elastic_strength: float = 1.0


@dataclass(frozen=True, kw_only=True)
class DcganSourceConfig(SourceConfig):
    uses_generator: ClassVar[bool] = True

    generator_learning_rate: float = 0.2
    reuse_batch: bool = True  # the student trains on the batch of the generator's update


@dataclass(frozen=True, kw_only=True)
class InversionSourceConfig(SourceConfig):
    requires_batch_norm: ClassVar[bool] = True

    generator_learning_rate: float = 0.25
    generator_affine_strength: float = 0.15
    restart_interval: int = 40
    replay_affine_strength: float = 0.7


@dataclass(frozen=True, kw_only=True)
class NoiseSourceConfig(SourceConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class DatasetSourceConfig(SourceConfig):
    requires_images: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class LabeledDatasetSourceConfig(DatasetSourceConfig):
    requires_labels: ClassVar[bool] = True


@dataclass(frozen=True)
class Recipe:
    source: SourceConfig
    trainer: TrainerConfig = TrainerConfig()
    data_free: bool = True


RECIPES = {
    "fast": Recipe(
        GuidedSourceConfig(),
        TrainerConfig(
            init="inherit", match="blocks", temperature=4.0, scratch_temperature_factor=3.0
        ),
    ),
    "dafl": Recipe(
        ConvolutionalSourceConfig(), TrainerConfig(temperature=20.0, generator_update_interval=3)
    ),
    "paper": Recipe(
        DcganSourceConfig(),
        TrainerConfig(
            batch_size=512,
            generator_update_interval=1,
            temperature=1.0,
            muon_learning_rate=None,
            adam_learning_rate=0.002,
            learning_rate_decay=False,
            fast_kernels=False,
        ),
    ),
    "noise": Recipe(NoiseSourceConfig()),
    "inversion": Recipe(
        InversionSourceConfig(),
        TrainerConfig(match="blocks", temperature=4.0, generator_update_interval=2),
    ),
    "proxy": Recipe(DatasetSourceConfig()),
    "real": Recipe(DatasetSourceConfig(), data_free=False),
    "labels": Recipe(LabeledDatasetSourceConfig(), TrainerConfig(temperature=1.0), data_free=False),
}

# For each --without value, the fields that it overrides in `fast`'s trainer and source configs.
ABLATION_OVERRIDES: dict[str, dict[str, Any]] = {
    "generator": {"source_class": RandomProceduralSourceConfig},
    "painters": {
        "source_class": ConvolutionalSourceConfig,
        "generator_learning_rate": ConvolutionalSourceConfig.generator_learning_rate,
    },
    "mixing": {"replay_fraction": 1.0},
    "probe": {"probe_priors": False},
    "quota": {"class_quota": False},
    "statistics": {"batch_norm_loss": False},
    "refit": {"reconstruct_weights": False},
    "augmentation": {
        "replay_affine_strength": 0.0,
        "generator_affine_strength": 0.0,
        "affine_strength": 0.0,
    },
    "muon": {"muon_learning_rate": None, "adam_learning_rate": 0.008},
}


def override_recipe(recipe: Recipe, overrides: Iterable[dict[str, Any]]) -> Recipe:
    """Applies `overrides` in order. Each config takes the fields that it declares."""
    values = vars(recipe.trainer) | vars(recipe.source) | {"source_class": type(recipe.source)}
    for override in overrides:
        values |= override

    def create_config(config_class: Any) -> Any:
        names = values.keys() & {field.name for field in fields(config_class)}
        return config_class(**{name: values[name] for name in names})

    return replace(
        recipe, source=create_config(values["source_class"]), trainer=create_config(TrainerConfig)
    )
