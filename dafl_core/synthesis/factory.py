"""The table from config class to image source."""

from typing import Any

from dafl_core.config import recipes
from dafl_core.models.profiling import has_small_input
from dafl_core.synthesis.base import ImageSource, SynthesisContext
from dafl_core.synthesis.sources.convolutional import ConvolutionalSource
from dafl_core.synthesis.sources.dataset import DatasetSource
from dafl_core.synthesis.sources.dcgan import DcganSource
from dafl_core.synthesis.sources.decoded_pyramid import DecodedPyramidSource
from dafl_core.synthesis.sources.guided_procedural import GuidedProceduralSource
from dafl_core.synthesis.sources.inversion import InversionSource
from dafl_core.synthesis.sources.noise import NoiseSource
from dafl_core.synthesis.sources.pyramid import PyramidSource
from dafl_core.synthesis.sources.random_procedural import RandomProceduralSource

SOURCE_CLASSES: dict[type[recipes.SourceConfig], type[ImageSource[Any]]] = {
    recipes.GuidedSourceConfig: GuidedProceduralSource,
    recipes.RandomProceduralSourceConfig: RandomProceduralSource,
    recipes.ConvolutionalSourceConfig: ConvolutionalSource,
    recipes.DcganSourceConfig: DcganSource,
    recipes.InversionSourceConfig: InversionSource,
    recipes.NoiseSourceConfig: NoiseSource,
    recipes.DatasetSourceConfig: DatasetSource,
    recipes.LabeledDatasetSourceConfig: DatasetSource,
}


def create_source(config: recipes.SourceConfig, context: SynthesisContext) -> ImageSource[Any]:
    if isinstance(config, recipes.GuidedSourceConfig) and context.frame_shape:
        is_decoded = context.is_from_scratch and has_small_input(context.teacher)
        return (DecodedPyramidSource if is_decoded else PyramidSource)(config, context)
    return SOURCE_CLASSES[type(config)](config, context)
