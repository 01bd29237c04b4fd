"""Input size limits. Each is above what real inputs need."""

import math

from dafl_core.config.metadata import ImageShape
from dafl_core.errors import DaflError, Message

GIB = 1024**3
MAX_CHECKPOINT_BYTES = 8 * GIB
MAX_DATASET_BYTES = 200 * GIB
MAX_UNPACKED_BYTES = 200 * GIB
MAX_IMAGE_COUNT = 5_000_000
MAX_IMAGE_PIXELS = 120_000_000
MAX_INPUT_SIDE = 1024
MAX_CLASS_COUNT = 25_000
MAX_LATENCY_BATCH_SIZE, MAX_LATENCY_THREAD_COUNT = 256, 256
MAX_TRIAL_COUNT = 2_000
MAX_RAY_INPUT_BYTES = GIB
MAX_TABLE_BYTES = 5 * 1024**2
MAX_TABLE_ROWS = 10_000
MAX_TABLE_CLASSES = 1_000
HALF_FLOP_RATIO = 0.6  # the fraction of the teacher's FLOPs that --student half may have
MAX_RELIABLE_LOGIT_ERROR = 0.5  # the fraction of the teacher's logit variance that a file loses
MIN_CONCLUSIVE_IMAGE_COUNT = 100  # fewer labeled images cannot select or clear a student
MAX_RESIDENT_IMAGE_BYTES = 500 * 1024**2


def check_limit(value: int, limit: int, subject: str, unit: str) -> None:
    if value > limit:
        actual, maximum = (
            Message.from_parts("{0} " + unit, [f"{count:,}"], None) for count in (value, limit)
        )
        raise DaflError(t"{subject} has {actual}; the limit is {maximum}.")


def get_max_resident_image_count(shape: ImageShape) -> int:
    """The number of uint8 images that are held in memory; a larger dataset is subsampled."""
    return MAX_RESIDENT_IMAGE_BYTES // math.prod(shape)
