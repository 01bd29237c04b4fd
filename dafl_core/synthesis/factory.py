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

SOURCE_CLASSES: dict[type[sources.SourceConfig], type[ImageSource[Any]]] = {
    sources.PyramidSourceConfig: PyramidSource,
    sources.GuidedProceduralSourceConfig: GuidedProceduralSource,
    sources.RandomProceduralSourceConfig: RandomProceduralSource,
    sources.ConvolutionalSourceConfig: ConvolutionalSource,
    sources.DcganSourceConfig: DcganSource,
    sources.InversionSourceConfig: InversionSource,
    sources.NoiseSourceConfig: NoiseSource,
    sources.DatasetSourceConfig: DatasetSource,
    sources.LabeledDatasetSourceConfig: DatasetSource,
}


def create_source(config: sources.SourceConfig, context: SynthesisContext) -> ImageSource[Any]:
    return SOURCE_CLASSES[type(config)](config, context)
