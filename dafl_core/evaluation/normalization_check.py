"""Tests whether another input normalization gives a teacher a higher accuracy. Needs no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dafl_core.config.metadata import ModelMetadata
from dafl_core.data.dataset import ImageDataset
from dafl_core.errors import Message
from dafl_core.evaluation import metrics

# (mean, std) for RGB pixels from 0 to 1.
IMAGENET_NORMALIZATION = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
COMMON_NORMALIZATIONS = (((0.0,), (1.0,)), ((0.5,), (0.5,)), IMAGENET_NORMALIZATION)

_MAX_SAMPLE_PIXELS, _MAX_SAMPLE_SIZE = 512 * 224 * 224, 2000
# A batch is also the first screening round.
_BATCH_PIXELS, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 32 * 32 * 32, 8, 64
_SIGNIFICANCE_LEVEL = 0.005
# A material gain in informedness: an absolute one, and a fraction of the distance to 1.
_MIN_GAIN, _MIN_RELATIVE_GAIN = 0.01, 0.1
# The images' own moments also compensate for a domain shift, so they need stronger evidence.
_MOMENTS_MIN_RELATIVE_GAIN, _MOMENTS_ERROR_WEIGHT = 0.2, 1.25


@dataclass(frozen=True)
class _Alternative:
    metadata: ModelMetadata
    min_relative_gain: float = _MIN_RELATIVE_GAIN
    error_weight: float = 1  # multiplies its error count in screening


@dataclass(frozen=True, kw_only=True)
class _Sample:
    """A random subset of a dataset, in random order."""

    labels: np.ndarray
    predictions: np.ndarray  # the baseline that an alternative must improve on
    batch_size: int
    # Takes an alternative and indices into the sample; returns predictions.
    predict: Callable[[_Alternative, np.ndarray], np.ndarray]

    def split_by_correctness(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the misclassified images, and those of the others."""
        error_counts = metrics.count_errors(self.predictions, self.labels)
        return np.flatnonzero(error_counts), np.flatnonzero(error_counts == 0)


def check_normalization(
    predict: Callable[[np.ndarray], np.ndarray],
    metadata: ModelMetadata,
    dataset: ImageDataset,
    predictions: np.ndarray,
) -> list[Message]:
    """At most one warning, which names settings with a significant and material gain in accuracy.

    `predictions` are those of `predict` on `dataset`, in the form of `dataset.labels`. `predict`
    is a PredictFunction; it receives float32 pixels on the scale of 0 to 255, unclipped.
    """
    assert dataset.labels is not None
    pixel_count = math.prod(metadata.input_shape[1:])
    sample_size = min(_MAX_SAMPLE_PIXELS // pixel_count, _MAX_SAMPLE_SIZE)
    mask = dataset.create_subset_mask(sample_size)
    order = np.random.default_rng(0).permutation(int(mask.sum()))
    labels, predictions = dataset.labels[mask][order], predictions[mask][order]
    if not _is_improvement(labels, predictions, labels, _MIN_RELATIVE_GAIN):
        return []  # too few errors even for a perfect alternative
    images = dataset.load_images(sample_size)

    def predict_alternative(alternative: _Alternative, indices: np.ndarray) -> np.ndarray:
        pixels = _convert_pixels(images[order[indices]], metadata, alternative.metadata)
        return metrics.convert_to_predictions(predict(pixels), multi_label=labels.ndim == 2)

    sample = _Sample(
        labels=labels,
        predictions=predictions,
        batch_size=int(np.clip(_BATCH_PIXELS // pixel_count, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE)),
        predict=predict_alternative,
    )
    alternatives, best = _list_alternatives(metadata, images), None
    # Screening can miss the best of several gains, so each gain becomes the next baseline.
    while alternatives:
        candidate = _screen_alternatives(alternatives, sample)
        if (candidate_predictions := _confirm_alternative(candidate, sample)) is None:
            break
        best, sample = candidate, replace(sample, predictions=candidate_predictions)
        alternatives.remove(candidate)
    if best is None:
        return []
    stated_accuracy = metrics.compute_accuracy(predictions, labels)
    best_accuracy = metrics.compute_accuracy(sample.predictions, labels)
    settings, field = _describe_settings(metadata, best.metadata)
    return [
        Message(
            t"The teacher scores {stated_accuracy:.1%} with the stated preprocessing and "
            t"{best_accuracy:.1%} with {settings}, on {len(labels):,} images of {dataset.name}. "
            t"Check the preprocessing against the training code, and distil again if it differs.",
            field,
        )
    ]


def _list_alternatives(stated: ModelMetadata, images: np.ndarray) -> list[_Alternative]:
    """Those that differ from `stated`, the most common first."""
    channel_count = stated.input_shape[0]

    def create_metadata(
        mean: tuple[float, ...], std: tuple[float, ...], pixel_range: int, channel_order: str
    ) -> ModelMetadata:
        step = -1 if channel_order == "bgr" else 1
        mean, std = (tuple(float(f"{x:.3g}") for x in values[::step]) for values in (mean, std))
        return replace(
            stated, mean=mean, std=std, pixel_range=pixel_range, channel_order=channel_order
        )

    mean, std = _compute_moments(images)
    order = stated.channel_order
    candidates = [
        create_metadata(common_mean, common_std, 1, order)
        for common_mean, common_std in COMMON_NORMALIZATIONS
        if len(common_mean) in (1, channel_count)
    ]
    candidates.append(create_metadata((0.0,), (1.0,), 255, order))
    if channel_count == 3:
        # Caffe and Keras subtract ImageNet's mean from pixels from 0 to 255, in either order.
        caffe_mean = tuple(255 * value for value in IMAGENET_NORMALIZATION[0])
        candidates.append(replace(stated, channel_order="rgb" if order == "bgr" else "bgr"))
        candidates += [create_metadata(caffe_mean, (1.0,), 255, name) for name in ("bgr", "rgb")]
    alternatives = [_Alternative(candidate) for candidate in candidates]
    if min(std) > 0:
        moments = create_metadata(mean, std, 1, order)
        alternatives.append(
            _Alternative(moments, _MOMENTS_MIN_RELATIVE_GAIN, _MOMENTS_ERROR_WEIGHT)
        )
    extremes = np.broadcast_to(np.reshape([0, 255], (2, 1, 1, 1)), (2, channel_count, 1, 1))
    return [
        alternative
        for alternative in alternatives
        if alternative.metadata.channel_order != order
        or not np.allclose(
            _convert_pixels(extremes, stated, alternative.metadata), extremes, atol=2
        )
    ]


def _compute_moments(images: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, for pixels from 0 to 1."""
    pixels = images[:, :, :: -(-images.shape[2] // 32), :: -(-images.shape[3] // 32)]
    mean, std = pixels.mean(axis=(0, 2, 3)) / 255, pixels.std(axis=(0, 2, 3)) / 255
    return tuple(mean.tolist()), tuple(std.tolist())


def _convert_pixels(
    images: np.ndarray, stated: ModelMetadata, alternative: ModelMetadata
) -> np.ndarray:
    """The pixels that `stated` maps to the network input that `alternative` gives for `images`."""

    def get_parameters(metadata: ModelMetadata) -> tuple[np.ndarray, np.ndarray, int]:
        mean, std = (
            np.array(values, np.float32).reshape(-1, 1, 1) * (255 / metadata.pixel_range)
            for values in (metadata.mean, metadata.std)
        )
        return mean, std, -1 if metadata.channel_order == "bgr" else 1

    mean, std, channel_step = get_parameters(alternative)
    network_input = (images[:, ::channel_step] - mean) / std
    mean, std, channel_step = get_parameters(stated)
    return np.ascontiguousarray((network_input * std + mean)[:, ::channel_step], np.float32)


def _screen_alternatives(alternatives: list[_Alternative], sample: _Sample) -> _Alternative:
    """Successive halving. Half of the images are misclassified ones, as only those can improve."""
    error_counts = dict.fromkeys(range(len(alternatives)), 0.0)
    groups, start, stop = sample.split_by_correctness(), 0, sample.batch_size // 2
    while len(error_counts) > 1:
        for group in groups:
            for indices in _split_into_batches(group[start:stop], sample.batch_size):
                for index in error_counts:
                    predictions = sample.predict(alternatives[index], indices)
                    error_count = (predictions != sample.labels[indices]).sum()
                    error_counts[index] += alternatives[index].error_weight * error_count
        ranking = sorted(error_counts, key=lambda index: (error_counts[index], index))
        error_counts = {index: error_counts[index] for index in ranking[: -(-len(ranking) // 2)]}
        start, stop = stop, 2 * stop
    return alternatives[next(iter(error_counts))]


def _confirm_alternative(alternative: _Alternative, sample: _Sample) -> np.ndarray | None:
    """Its predictions on the whole sample, or None as soon as it cannot be an improvement."""
    # Images not yet predicted count as correct. The misclassified ones come first, so that this
    # bound soon rejects an alternative that is no better.
    predictions = sample.labels.copy()
    order = np.concatenate(sample.split_by_correctness())
    for indices in _split_into_batches(order, sample.batch_size):
        predictions[indices] = sample.predict(alternative, indices)
        if not _is_improvement(
            predictions, sample.predictions, sample.labels, alternative.min_relative_gain
        ):
            return None
    return predictions


def _is_improvement(
    predictions: np.ndarray, baseline: np.ndarray, labels: np.ndarray, min_relative_gain: float
) -> bool:
    """A one-sided sign test over the images, and a minimum gain in informedness."""
    differences = metrics.count_errors(baseline, labels) - metrics.count_errors(predictions, labels)
    worse_count, changed_count = int((differences < 0).sum()), int((differences != 0).sum())
    tail = sum(math.comb(changed_count, count) for count in range(worse_count + 1))
    if tail / 2**changed_count > _SIGNIFICANCE_LEVEL or differences.sum() <= 0:
        return False
    baseline_score = metrics.compute_informedness(baseline, labels)
    gain = metrics.compute_informedness(predictions, labels) - baseline_score
    return gain >= max(_MIN_GAIN, min_relative_gain * (1 - baseline_score))


def _split_into_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def _describe_settings(stated: ModelMetadata, alternative: ModelMetadata) -> tuple[Message, str]:
    """The flags that change `stated` into `alternative`, and the RunConfig field to blame."""
    channel_order = Message(t"--channel-order {alternative.channel_order}")
    if replace(stated, channel_order=alternative.channel_order) == alternative:
        return channel_order, "channel_order"
    mean, std = (",".join(f"{x:g}" for x in v) for v in (alternative.mean, alternative.std))
    settings, field = Message(t"--mean {mean} and --std {std}"), "mean"
    if alternative.pixel_range != stated.pixel_range:
        settings = Message(t"--pixel-range {alternative.pixel_range}, {settings}")
        field = "pixel_range"
    if alternative.channel_order != stated.channel_order:
        settings = Message(t"{channel_order}, {settings}")
    return settings, field
