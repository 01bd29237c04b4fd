"""What is known about a classifier besides its weights."""

from dataclasses import dataclass
from enum import Enum, auto

type Resolution = tuple[int, int]  # height, width
type ImageShape = tuple[int, int, int]  # channels, height, width


class ImageDomain(Enum):
    PHOTOGRAPHS = auto()
    SHAPES = auto()  # procedural images, or one object on a plain background


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """The architecture, input normalization and class names of a classifier."""

    arch: str
    input_shape: ImageShape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    class_names: tuple[str, ...]
    # Before the crop: (shorter side,) or (height, width). None: the input's size.
    resize: tuple[int, ...] | None = None
    crop: str = "none"  # "center", or "none" to stretch the image to the input's size
    interpolation: str = "bilinear"
    # "floor" or "nearest": of the longer side after the resize, and of the crop's offset.
    resize_rounding: str = "floor"
    crop_rounding: str = "nearest"
    # What the network receives; `mean` and `std` are in this order and this range.
    channel_order: str = "rgb"
    pixel_range: int = 1
    multi_label: bool = False

    @property
    def class_count(self) -> int:
        return len(self.class_names)


def create_numeric_class_names(class_count: int) -> tuple[str, ...]:
    """The default class names: each class's index."""
    return tuple(str(index) for index in range(class_count))
