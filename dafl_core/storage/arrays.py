"""The .npz records of a run, and their readers and writers.

Images are [..., C, H, W], and at most 64 pixels wide (examples: 128) except in `Samples` and
`ImageSplits`.
`field(name=…)` gives a stored key that differs from the attribute.
"""

import io

import numpy as np
from msgspec import Struct, field, structs

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.metadata import ImageDomain
from dafl_core.storage.job_directory import JobDirectory
from dafl_core.storage.run import Run


class ArrayRecord(Struct, frozen=True, eq=False):
    pass


class Snapshot(ArrayRecord, frozen=True, kw_only=True):
    """A uniform sample of the training images, grouped by the teacher's predicted class."""

    counts: np.ndarray  # [all classes]
    classes: np.ndarray  # [k]: the most frequent classes, in ascending order
    means: np.ndarray  # [k, C, H, W], from 0 to 1
    examples: np.ndarray  # uint8 [k, n, C, H, W]: the first n images of each class
    confidence: np.ndarray  # [k, n]; NaN where a class has fewer than n images


class NewestSnapshot(Snapshot, frozen=True, kw_only=True):
    """The generator's newest images instead of a uniform sample. Each report overwrites it."""


class Samples(ArrayRecord, frozen=True, kw_only=True):
    """The images of the last snapshot, at the size of training, which may be below the input's."""

    images: np.ndarray  # uint8 [N, C, H, W]
    labels: np.ndarray


class ImageSplits(ArrayRecord, frozen=True, kw_only=True):
    """Generated images, uint8 [N, C, H, W] in the input's shape."""

    calibration: np.ndarray  # for int8
    held_out: np.ndarray  # no student has trained on them
    is_photographic: np.ndarray  # a scalar: False if `held_out` are procedural

    @property
    def image_domain(self) -> ImageDomain:
        return ImageDomain.PHOTOGRAPHS if self.is_photographic else ImageDomain.SHAPES


class SelectionImages(ArrayRecord, frozen=True, kw_only=True):
    """Identifies the real images on which --max-drop selected, so that none is scored."""

    hashes: np.ndarray  # uint64 [N]


class RealClassMeans(ArrayRecord, frozen=True, kw_only=True):
    classes: np.ndarray
    means: np.ndarray


class Predictions(ArrayRecord, frozen=True, kw_only=True):
    """Class indices for the evaluation set."""

    labels: np.ndarray
    teacher: np.ndarray
    student: np.ndarray
    disagreement_indices: np.ndarray = field(name="disputed")  # a subset of the disagreements
    disagreement_images: np.ndarray = field(name="disputed_images")


class RepresentationAnalysis(ArrayRecord, frozen=True, kw_only=True):
    """Both networks' activations, on evaluation images if there are any."""

    layer_names: np.ndarray = field(name="layers")  # of each LayerComparison
    gallery_images: np.ndarray = field(name="gallery")  # the inputs of the feature maps
    gallery_logits: np.ndarray  # [(teacher, student), image, class]
    generated_logits: np.ndarray  # the teacher's, on a batch of generated images
    generated_activation: np.ndarray  # [image, 1]: the mean absolute feature
    pca_points: np.ndarray = field(name="points")  # [N, 2], of the teacher's features
    point_classes: np.ndarray
    point_is_real: np.ndarray
    teacher_layers: np.ndarray
    student_layers: np.ndarray
    cka: np.ndarray  # [teacher layer, student layer]


class LayerComparison(ArrayRecord, frozen=True, kw_only=True):
    """One layer's filters. Teacher filter i is matched to student filter i."""

    teacher: np.ndarray  # unmatched filters follow the matched ones
    student: np.ndarray
    initial: np.ndarray  # the same student filters at step 0
    untrained: np.ndarray
    similarity: np.ndarray  # [teacher, student]
    mean_similarity: np.ndarray  # of the student, the initial and the untrained network
    widths: np.ndarray  # of the teacher and the student
    teacher_maps: np.ndarray  # [gallery image, pair, 1, H, W]; no pairs for a linear layer
    student_maps: np.ndarray


_FILE_NAMES: dict[type[ArrayRecord], str] = {
    Snapshot: "snapshots/{index}.npz",
    NewestSnapshot: "newest.npz",
    Samples: "samples.npz",
    ImageSplits: "probes.npz",
    SelectionImages: "selection.npz",
    RealClassMeans: "real_means.npz",
    Predictions: "answers.npz",
    RepresentationAnalysis: "insights.npz",
    LayerComparison: "layers/{index}.npz",
}


def read_arrays[Record: ArrayRecord](
    job: JobDirectory, record_type: type[Record], index: int = 0
) -> Record:
    """`index` selects a Snapshot or a LayerComparison."""
    file_name = _FILE_NAMES[record_type].format(index=index)
    names = {item.encode_name: item.name for item in structs.fields(record_type)}
    with job.report_corruption(file_name), np.load(io.BytesIO(job.read_file(file_name))) as arrays:
        if missing_keys := names.keys() - arrays.keys():
            raise ValueError(f"missing arrays: {missing_keys}")
        return record_type(**{name: arrays[key] for key, name in names.items()})


def read_optional_arrays[Record: ArrayRecord](run: Run, record_type: type[Record]) -> Record | None:
    return read_arrays(run, record_type) if run.has_file(_FILE_NAMES[record_type]) else None


def read_bundled_splits(teacher_name: str) -> ImageSplits | None:
    teacher = BUNDLED_TEACHERS.get(teacher_name)
    if teacher is None or not teacher.image_splits_path.exists():
        return None
    with np.load(teacher.image_splits_path) as arrays:
        return ImageSplits(**arrays)


def read_last_snapshot(run: Run) -> Snapshot:
    return read_arrays(run, Snapshot, len(run.read_events()) - 1)


def write_arrays(job: JobDirectory, record: ArrayRecord, index: int = 0) -> None:
    arrays = {item.encode_name: getattr(record, item.name) for item in structs.fields(record)}
    job.write_file(_FILE_NAMES[type(record)].format(index=index), encode_npz(arrays))


def delete_arrays(run: Run, record_type: type[ArrayRecord]) -> None:
    (run.directory / _FILE_NAMES[record_type]).unlink(missing_ok=True)


def encode_npz(arrays: dict[str, np.ndarray]) -> bytes:
    np.savez_compressed(content := io.BytesIO(), allow_pickle=False, **arrays)
    return content.getvalue()
