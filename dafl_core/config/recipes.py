"""Recipes: the configs of the image source, the search, the trainer and its optimizers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dafl_core.config import sources
from dafl_core.config.sources import SourceConfig


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    is_enabled: bool = True  # False: the initial student is trained as it is
    # Whether widths may differ from --student's ratio, within its FLOPs and parameters.
    allocates_widths: bool = False
    calibrates_on_priors: bool = False  # False: on training batches
    uses_forward_selection: bool = False  # to rank channels, in place of Optimal Brain Surgeon
    refits_layers: bool = False  # by ridge regression, where a layer loses inputs
    # Forward FLOPs for each second of the budget; calibration then takes a tenth of it on a CPU.
    calibration_flops_per_second: float = 2e9
    calibration_images_per_step: int = 4
    min_calibration_count: int = 16
    # The error on real images after training, for each unit of error on generated ones before it.
    depth_error_factor: float = 0.8
    width_error_factor: float = 1.2
    # A channel that no generated image excites may still respond to real ones.
    min_pruning_error: float = 0.002


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    init: str = "scratch"  # or inherit; in a resolved recipe, also continued
    batch_size: int | None = None  # None: chosen from the teacher's FLOPs and the device
    temperature: float = 8.0
    # A randomly initialized student learns more from softer targets.
    scratch_temperature_factor: float = 1.0
    match: str = "logits"
    # A student can reproduce blocks of equal shape closely, but not a layer wider than its own.
    block_loss_weight: float = 500.0
    projected_loss_weight: float = 20.0
    forcing_fraction: float = 0.0  # of training, over which teacher forcing decays to 0
    updates_batch_norm: bool = False  # inherited layers keep the statistics of the real data
    fast_kernels: bool = True
    report_seconds: float = 0.5
    max_snapshot_overhead: float = 0.1  # for each kind of snapshot, of the training time


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    adam_learning_rate: float = 0.02
    # Adam moves every weight equally, so a layer's output changes in proportion to its fan-in.
    max_full_rate_fan_in: int = 128
    muon_learning_rate: float | None = 0.06  # None: Adam on all parameters
    muon_weight_decay: float = 0.0
    # If set, EigenbasisAdam replaces both. It is divided by the layer count, of at least 20.
    relative_learning_rate: float | None = None
    uses_eigenbasis: bool = True
    learning_rate_decay: bool = True
    is_finetuning: bool = False  # inherited weights are near an optimum, and take lower rates
    finetuning_scale: float = 1.2  # divided by the square root of the depth
    # A longer run fine-tunes at a lower rate, or inherited weights overfit the synthetic images.
    max_full_rate_steps: int = 500


@dataclass(frozen=True)
class Recipe:
    """`resolve_recipe` adapts one of RECIPES to a teacher. The engine reads only that result."""

    source: SourceConfig
    trainer: TrainerConfig = TrainerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    search: SearchConfig = SearchConfig()


RECIPES = {
    "fast": Recipe(
        sources.GuidedProceduralSourceConfig(),
        TrainerConfig(
            init="inherit", match="blocks", temperature=4.0, scratch_temperature_factor=3.0
        ),
    ),
    "dafl": Recipe(sources.ConvolutionalSourceConfig(), TrainerConfig(temperature=20.0)),
    "paper": Recipe(
        sources.DcganSourceConfig(),
        TrainerConfig(batch_size=512, temperature=1.0, fast_kernels=False),
        OptimizerConfig(
            muon_learning_rate=None, adam_learning_rate=0.002, learning_rate_decay=False
        ),
    ),
    "noise": Recipe(sources.NoiseSourceConfig()),
    "inversion": Recipe(
        sources.InversionSourceConfig(), TrainerConfig(match="blocks", temperature=4.0)
    ),
    "proxy": Recipe(sources.DatasetSourceConfig()),
    "real": Recipe(sources.DatasetSourceConfig()),
    "labels": Recipe(sources.LabeledDatasetSourceConfig(), TrainerConfig(temperature=1.0)),
}
REAL_DATA_RECIPES = ("real", "labels")  # the others are data-free

# For each --without value, the fields that it overrides in `fast`.
ABLATION_OVERRIDES: dict[str, dict[str, Any]] = {
    "generator": {"source": sources.RandomProceduralSourceConfig()},
    "painters": {"source": sources.ConvolutionalSourceConfig(update_interval=5)},
    "mixing": {"replay_fraction": 1.0},
    "probe": {"scores_priors": False},
    "quota": {"uses_target_class_loss": False},
    "statistics": {"batch_norm_weight": 0.0},
    "refit": {"is_enabled": False},
    "augmentation": {
        "augmentation": sources.AugmentationConfig(),
        "generator_affine_strength": 0.0,
        "generator_uses_shifts": False,
    },
    "muon": {"muon_learning_rate": None, "adam_learning_rate": 0.008, "uses_eigenbasis": False},
}


def override_recipe(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """`source` replaces that config. Then each config takes the fields that it declares."""
    configs = vars(recipe) | {"source": overrides.get("source", recipe.source)}
    return Recipe(
        **{
            section: replace(config, **{k: v for k, v in overrides.items() if k in vars(config)})
            for section, config in configs.items()
        }
    )
