"""`proxy`, `real` and `labels`: the images of --data, with their labels for `labels` only."""

import torch

from dafl_core.config.sources import DatasetSourceConfig
from dafl_core.synthesis.base import ImageSource, SynthesisContext
from dafl_core.synthesis.image_pool import ImageOrigin, create_batch


class DatasetSource(ImageSource[DatasetSourceConfig]):
    def __init__(self, config: DatasetSourceConfig, context: SynthesisContext) -> None:
        super().__init__(config, context)
        images, labels = torch.as_tensor(context.images, device=self.device), None
        if config.requires_labels:
            labels = torch.as_tensor(context.labels, device=self.device).long()
        self.pool.training.add_batch(create_batch(images, ImageOrigin.REAL, labels=labels))
