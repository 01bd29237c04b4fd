"""Recorded previews: what a generator produces on a grid of loss weights, without a student."""

import shlex
from dataclasses import dataclass
from functools import cache

import numpy as np

from dafl_core.config.bundled import ASSETS_DIRECTORY
from dafl_core.config.run_config import RunConfig
from dafl_core.storage.schema import LossWeights
from dafl_core.storage.sweep_results import SweepResults, read_recorded_results

PREVIEWS_DIRECTORY = ASSETS_DIRECTORY / "previews"


@dataclass(frozen=True, kw_only=True)
class PreviewGrid:
    """For one recipe and one teacher. Each weight axis is ascending and starts with 0."""

    alphas: np.ndarray
    betas: np.ndarray
    onehots: np.ndarray
    counts: np.ndarray  # [α, β, one-hot, class]
    means: np.ndarray  # uint8 [α, β, one-hot, class, C, H, W]
    update_count: np.ndarray  # scalar

    def find_nearest_cell(self, config: RunConfig) -> tuple[tuple[int, int, int], LossWeights]:
        """The cell's index and its weights."""
        alpha = _find_nearest_index(self.alphas, config.alpha)
        beta = _find_nearest_index(self.betas, config.beta)
        onehot = _find_nearest_index(self.onehots, config.onehot)
        weights = LossWeights(
            float(self.onehots[onehot]), float(self.alphas[alpha]), float(self.betas[beta])
        )
        return (alpha, beta, onehot), weights


@cache
def read_preview_grid(recipe: str, teacher: str) -> PreviewGrid | None:
    # Compared with the listing, because `teacher` can be a user's path.
    paths = {path.stem: path for path in PREVIEWS_DIRECTORY.glob("*.npz")}
    if path := paths.get(f"{recipe}-{teacher}"):
        with np.load(path) as arrays:
            return PreviewGrid(**arrays)
    return None


def find_recorded_sweep(config: RunConfig) -> SweepResults | None:
    """The recorded α × β sweep with a cell that differs from `config` only in budget and seed."""
    varied_flags = ("--alpha=", "--beta=", "--seed=", "--steps=", "--seconds=", "--name=")

    def get_fixed_arguments(arguments: list[str]) -> set[str]:
        return {argument for argument in arguments if not argument.startswith(varied_flags)}

    expected_arguments = {"dafl", "sweep"} | get_fixed_arguments(config.to_cli_arguments())
    for results in _read_grid_results():
        has_cell = (config.alpha, config.beta) in results.grid
        if has_cell and get_fixed_arguments(shlex.split(results.command)) == expected_arguments:
            return results
    return None


@cache
def _read_grid_results() -> list[SweepResults]:
    return read_recorded_results("grid")


def _find_nearest_index(axis: np.ndarray, weight: float) -> int:
    """On a logarithmic scale: any positive weight is nearer to a positive one than to 0."""
    return 1 + int(np.abs(np.log(axis[1:] / weight)).argmin()) if weight else 0
