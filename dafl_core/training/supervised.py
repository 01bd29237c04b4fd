"""Supervised training, which produces the bundled teachers."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR, LambdaLR, LRScheduler, OneCycleLR

from dafl_core.config.bundled import PretrainingConfig
from dafl_core.config.recipes import OptimizerConfig, TrainerConfig
from dafl_core.losses import LossTerms
from dafl_core.models.classifier import Classifier
from dafl_core.models.cuda_graphs import GraphedPass
from dafl_core.models.device import create_device_config
from dafl_core.synthesis.augmentation import apply_flip_and_shift, apply_random_affine
from dafl_core.training.optimizer import compute_rate_factor, create_optimizers

# (fraction of the steps at which a phase ends, fraction of each side that it trains at)
_RESIZING_PHASES = ((0.25, 0.5), (0.65, 0.75), (math.inf, 1.0))


def train_supervised(
    model: Classifier, images: np.ndarray, labels: np.ndarray, config: PretrainingConfig
) -> Iterator[float]:
    """Trains `model` in place on uint8 [N, C, H, W] `images`. Yields each epoch's last loss."""
    pixels, targets = (torch.from_numpy(array).to(model.device) for array in (images, labels))
    optimizer_config = OptimizerConfig(
        muon_learning_rate=config.muon_learning_rate,
        muon_weight_decay=config.weight_decay,
        adam_learning_rate=config.learning_rate,
    )
    device_config = create_device_config(
        model.device, 0, TrainerConfig(batch_size=config.batch_size)
    )
    device_config.prepare_model(model)
    optimizers: list[Optimizer] = (
        create_optimizers(model, optimizer_config, device_config)
        if config.muon_learning_rate
        else [_create_adamw(model, config)]
    )
    step_count = config.epochs * math.ceil(len(pixels) / config.batch_size)
    schedulers = [_create_scheduler(optimizer, config, step_count) for optimizer in optimizers]

    def compute_gradients(batch: Tensor, batch_targets: Tensor) -> LossTerms:
        loss = functional.cross_entropy(device_config.compute_logits(model, batch), batch_targets)
        loss.backward()
        return {"loss": loss}

    gradient_pass = GraphedPass(model.parameters())
    model.train()
    for _ in range(config.epochs):
        for indices in torch.randperm(len(pixels), device=model.device).split(config.batch_size):
            batch = _augment_batch(pixels[indices], config, schedulers[0].last_epoch / step_count)
            terms = gradient_pass.run(compute_gradients, batch, targets[indices])
            for scheduler in schedulers:
                scheduler.optimizer.step()
                scheduler.step()
        yield terms["loss"].item()
    model.eval()


def _augment_batch(pixels: Tensor, config: PretrainingConfig, fraction: float) -> Tensor:
    """`fraction` is the completed part of the training."""
    images = apply_random_affine(pixels / 255, config.affine_strength)
    images = apply_flip_and_shift(images) if config.flip_and_shift else images
    scale = next(scale for end, scale in _RESIZING_PHASES if fraction < end)
    if config.progressive_resizing and scale < 1:
        images = functional.interpolate(images, scale_factor=scale, mode="bilinear")
    return images


def _create_adamw(model: Classifier, config: PretrainingConfig) -> Optimizer:
    return torch.optim.AdamW(
        model.parameters(), config.learning_rate, weight_decay=config.weight_decay, fused=True
    )


def _create_scheduler(
    optimizer: Optimizer, config: PretrainingConfig, step_count: int
) -> LRScheduler:
    if config.schedule == "linear":
        return LambdaLR(optimizer, lambda step: compute_rate_factor(step / step_count))
    if config.schedule == "one_cycle":
        return OneCycleLR(optimizer, config.learning_rate, step_count + 1, pct_start=0.15)
    return ConstantLR(optimizer, factor=1)
