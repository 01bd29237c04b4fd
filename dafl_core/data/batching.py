"""Runs a model on any number of images in bounded memory."""

import math
from collections.abc import Callable

import numpy as np

type PredictFunction = Callable[[np.ndarray], np.ndarray]  # uint8 [N, C, H, W] to logits

_MAX_BATCH_ELEMENTS = 2**19


def create_batched_predictor(forward: Callable[[np.ndarray], np.ndarray]) -> PredictFunction:
    """`forward` receives float32 pixels from 0 to 1, in batches of bounded size."""

    def predict(images: np.ndarray) -> np.ndarray:
        batch_size = max(1, _MAX_BATCH_ELEMENTS // math.prod(images.shape[1:]))
        batches = (
            images[start : start + batch_size] for start in range(0, len(images), batch_size)
        )
        return np.concatenate([forward(batch.astype(np.float32) / 255) for batch in batches])

    return predict
