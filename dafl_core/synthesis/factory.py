"""The table from config class to image source."""

from typing import Any

from dafl_core.config import sources
from dafl_core.synthesis.base import ImageSource, SynthesisContext
from dafl_core.synthesis.sources.convolutional import ConvolutionalSource
from dafl_core.synthesis.sources.dataset import DatasetSource
from dafl_core.synthesis.sources.dcgan import DcganSource
from dafl_core.synthesis.sources.guided_procedural import GuidedProceduralSource
from dafl_core.synthesis.sources.inversion import InversionSource
from dafl_core.synthesis.sources.noise import NoiseSource
from dafl_core.synthesis.sources.pyramid import PyramidSource
from dafl_core.synthesis.sources.random_procedural import RandomProceduralSource

# By the name that a run's recipe stores.
SOURCES: dict[str, tuple[type[sources.SourceConfig], type[ImageSource[Any]]]] = {
    "pyramid": (sources.PyramidSourceConfig, PyramidSource),
    "guided_procedural": (sources.GuidedProceduralSourceConfig, GuidedProceduralSource),
    "random_procedural": (sources.RandomProceduralSourceConfig, RandomProceduralSource),
    "convolutional": (sources.ConvolutionalSourceConfig, ConvolutionalSource),
    "dcgan": (sources.DcganSourceConfig, DcganSource),
    "inversion": (sources.InversionSourceConfig, InversionSource),
    "noise": (sources.NoiseSourceConfig, NoiseSource),
    "dataset": (sources.DatasetSourceConfig, DatasetSource),
    "labeled_dataset": (sources.LabeledDatasetSourceConfig, DatasetSource),
}


def create_source(config: sources.SourceConfig, context: SynthesisContext) -> ImageSource[Any]:
    return dict(SOURCES.values())[type(config)](config, context)
