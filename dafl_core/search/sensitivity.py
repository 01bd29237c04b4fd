"""Stage 2: the logit error of each change of the teacher, measured alone on the pool's images."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dafl_core.compression.structured_pruning import ChannelRanking, Tracker, rank_teacher
from dafl_core.config.metadata import Resolution
from dafl_core.config.recipes import SearchConfig
from dafl_core.estimation.agreement import compute_logit_error, compute_logit_variance
from dafl_core.models.classifier import Classifier
from dafl_core.models.inference import create_torch_predictor
from dafl_core.models.profiling import count_flops
from dafl_core.models.restructuring import restructure_model
from dafl_core.search.search_space import SearchSpace, try_restructuring
from dafl_core.storage.schema import CandidateSpec
from dafl_core.synthesis.image_pool import MAX_SPLIT_SIZE, ImagePool, convert_to_uint8

LOOP_COUNT = 4  # calls of `track`: resolutions, blocks, the ranking and the error curves
_BLOCK_PIXEL_COUNT = 2**18
_MAX_COVERAGE_IMAGE_COUNT = 512


@dataclass(frozen=True, kw_only=True)
class Sensitivity:
    """Errors are those of `compute_logit_error`. A change that the teacher rejects is absent."""

    space: SearchSpace
    resolution_errors: dict[Resolution, float]
    resolution_flop_ratios: dict[Resolution, float]
    block_errors: dict[str, float]
    ranking: ChannelRanking
    width_error_scale: float  # converts the ranking's error curves

    def create_student(self, spec: CandidateSpec) -> Classifier:
        model = self.ranking.teacher
        if spec.model == "pruned":
            model = self.ranking.create_student(spec.widths, self.space.fixed_widths)
        return restructure_model(model, spec.resolution, spec.removed_blocks).requires_grad_()


def measure_sensitivity(
    teacher: Classifier,
    pool: ImagePool,
    space: SearchSpace,
    config: SearchConfig,
    track: Tracker = iter,
) -> Sensitivity:
    predict_teacher, crop_shape = create_torch_predictor(teacher), pool.crop_shape
    is_multi_label, domain = teacher.is_multi_label, pool.image_domain
    compute_error = partial(compute_logit_error, multi_label=is_multi_label, domain=domain)
    crops = pool.calibration.select_images(MAX_SPLIT_SIZE)

    resolution_errors, flop_ratios = {teacher.resolution: 0.0}, {teacher.resolution: 1.0}
    if space.lower_resolutions:
        images = pool.get_calibration_images(teacher.input_shape)
        logits = predict_teacher(images)
    for resolution in track(space.lower_resolutions):
        if model := try_restructuring(teacher, resolution, crop_shape=crop_shape):
            error = compute_error(create_torch_predictor(model)(images), logits)
            # The maximum removes some of the noise of a small sample.
            resolution_errors[resolution] = max(error, *resolution_errors.values())
            flop_ratios[resolution] = count_flops(model) / max(1, count_flops(teacher))

    count = max(4, _BLOCK_PIXEL_COUNT // crops[0, 0].numel())
    images = convert_to_uint8(pool.calibration.select_images(count)).cpu().numpy()
    logits = predict_teacher(images)
    block_errors = {
        block: compute_error(create_torch_predictor(model)(images), logits)
        for block in track(space.blocks)
        if (model := try_restructuring(teacher, removed_blocks=(block,), crop_shape=crop_shape))
    }

    variance = compute_logit_variance(logits, multi_label=is_multi_label, domain=domain)
    if pool.training:
        known_logits = pool.sample_for_display(_MAX_COVERAGE_IMAGE_COUNT).logits
        logits = logits if known_logits is None else known_logits
    # Pruning also harms the classes that have no image, unmeasured.
    class_coverage = len(np.unique(logits.argmax(axis=1))) / teacher.class_count
    return Sensitivity(
        space=space,
        resolution_errors=resolution_errors,
        resolution_flop_ratios=flop_ratios,
        block_errors=block_errors,
        ranking=rank_teacher(teacher, space.groups, crops, config, track),
        width_error_scale=1 / (variance * class_coverage),
    )
