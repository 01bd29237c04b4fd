"""Adapts a Classifier to the NumPy prediction interface of the evaluator."""

import numpy as np
import torch

from dafl_core.data.batching import PredictFunction, create_batched_predictor
from dafl_core.models.classifier import Classifier


def create_torch_predictor(model: Classifier) -> PredictFunction:
    @torch.no_grad()
    def forward(pixels: np.ndarray) -> np.ndarray:
        images = torch.from_numpy(pixels).to(model.device)
        return np.asarray(model(images).cpu())

    return create_batched_predictor(forward)
