"""The teachers and evaluation samples that ship with the package."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dafl_core.config.metadata import ImageDomain, ModelMetadata, create_numeric_class_names

ASSETS_DIRECTORY = Path(__file__).parent.parent / "assets"


@dataclass(frozen=True, kw_only=True)
class PretrainingConfig:
    epochs: int
    learning_rate: float
    affine_strength: float
    batch_size: int = 128
    flip_and_shift: bool = False
    progressive_resizing: bool = False  # the first steps use smaller images, which cost less
    muon_learning_rate: float | None = None  # of hidden weights; None: AdamW on all parameters
    weight_decay: float = 0.05  # decoupled
    schedule: Literal["one_cycle", "linear", "constant"] = "one_cycle"


@dataclass(frozen=True, kw_only=True)
class BundledTeacher:
    name: str
    metadata: ModelMetadata
    # Labeled images for reporting: a bundled sample, or else a test set that can be downloaded.
    sample_name: str | None = None
    download_name: str | None = None
    # The object in each training image spans this fraction of the image, and is centered.
    # None for photographs.
    object_scale: float | None = None
    pretraining: PretrainingConfig

    @property
    def image_domain(self) -> ImageDomain:
        return ImageDomain.PHOTOGRAPHS if self.object_scale is None else ImageDomain.SHAPES

    @property
    def image_splits_path(self) -> Path:
        """Generated images, for a teacher of photographs."""
        return self.weights_path.with_suffix(".npz")

    @property
    def weights_path(self) -> Path:
        return ASSETS_DIRECTORY / "teachers" / f"{self.name}.safetensors"


def get_object_scale(teacher_name: str) -> float | None:
    """None for photographs, and for a teacher that is not bundled."""
    teacher = BUNDLED_TEACHERS.get(teacher_name)
    return teacher.object_scale if teacher else None


def get_sample_path(sample_name: str) -> Path:
    return ASSETS_DIRECTORY / "samples" / f"{sample_name}.npz"


def _create_mnist_teacher(
    name: str, arch: str, input_side: int, pretraining: PretrainingConfig
) -> BundledTeacher:
    metadata = ModelMetadata(
        arch=arch,
        input_shape=(1, input_side, input_side),
        mean=(0.1307,),
        std=(0.3081,),
        class_names=create_numeric_class_names(10),
    )
    return BundledTeacher(
        name=name,
        metadata=metadata,
        sample_name="mnist-sample",
        object_scale=20 / 28,
        pretraining=pretraining,
    )


def _create_cifar_teacher(
    class_names: str, epochs: int, mean: tuple[float, ...], std: tuple[float, ...]
) -> BundledTeacher:
    metadata = ModelMetadata(
        arch="resnet32",
        input_shape=(3, 32, 32),
        mean=mean,
        std=std,
        class_names=tuple(class_names.split()),
    )
    return BundledTeacher(
        name=f"cifar{metadata.class_count}",
        metadata=metadata,
        download_name=f"CIFAR{metadata.class_count}",
        pretraining=PretrainingConfig(
            epochs=epochs,
            learning_rate=0.02,
            affine_strength=0,
            flip_and_shift=True,
            progressive_resizing=True,
            muon_learning_rate=0.05,
            weight_decay=0.03,
            schedule="linear",
        ),
    )


_CIFAR10_CLASS_NAMES = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR100_CLASS_NAMES = (
    "apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus "
    "butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch "
    "crab crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo "
    "keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain "
    "mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain "
    "plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk "
    "skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone "
    "television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm"
)
_FASHION_CLASS_NAMES = "T-shirt,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"

BUNDLED_TEACHERS = {
    teacher.name: teacher
    for teacher in (
        _create_mnist_teacher(
            "mnist",
            "lenet5",
            32,
            PretrainingConfig(epochs=20, learning_rate=4e-3, affine_strength=0.6),
        ),
        # The DAFL authors' training recipe, for comparison with the paper's tables.
        _create_mnist_teacher(
            "mnist-paper",
            "lenet5",
            32,
            PretrainingConfig(
                epochs=9,
                learning_rate=2e-3,
                affine_strength=0,
                batch_size=256,
                weight_decay=0,
                schedule="constant",
            ),
        ),
        _create_mnist_teacher(
            "mnist-hinton",
            "hinton",
            28,
            PretrainingConfig(epochs=8, learning_rate=1e-3, affine_strength=0.4),
        ),
        BundledTeacher(
            name="fashion",
            metadata=ModelMetadata(
                arch="lenet5",
                input_shape=(1, 32, 32),
                mean=(0.2860,),
                std=(0.3530,),
                class_names=tuple(_FASHION_CLASS_NAMES.split(",")),
            ),
            sample_name="fashion-sample",
            object_scale=1.0,
            pretraining=PretrainingConfig(epochs=20, learning_rate=4e-3, affine_strength=0.15),
        ),
        _create_cifar_teacher(
            _CIFAR10_CLASS_NAMES, 13, (0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)
        ),
        _create_cifar_teacher(
            _CIFAR100_CLASS_NAMES, 9, (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)
        ),
    )
}
BUNDLED_SAMPLES = frozenset(
    teacher.sample_name for teacher in BUNDLED_TEACHERS.values() if teacher.sample_name
)
