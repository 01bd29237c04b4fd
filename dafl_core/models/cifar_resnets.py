"""ResNets for 32×32 images, with the parameter names of their common PyTorch checkpoints."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

type ShortcutFactory = Callable[[int, int], nn.Module]


class PaddingShortcut(nn.Module):
    """Subsamples with stride 2, and pads the channels with zeros on both sides."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.padding = (out_channels - in_channels) // 2

    def forward(self, features: Tensor) -> Tensor:
        return functional.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))


def create_projection_shortcut(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, 2, bias=False), nn.BatchNorm2d(out_channels)
    )


class BasicBlock(nn.Module):
    """A block that changes the width also halves each side."""

    def __init__(
        self, in_channels: int, out_channels: int, create_shortcut: ShortcutFactory
    ) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.shortcut = nn.Identity() if stride == 1 else create_shortcut(in_channels, out_channels)

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_()))
        output: Tensor = (residual + self.shortcut(features)).relu_()
        return output


class CifarResNet(nn.Module):
    """Each stage has twice the width of the one before, starting at `width`."""

    def __init__(
        self,
        channel_count: int,
        class_count: int,
        *,
        block_counts: tuple[int, ...],
        width: int = 16,
        create_shortcut: ShortcutFactory = PaddingShortcut,
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channel_count, width, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self._stage_names = [f"layer{index + 1}" for index in range(len(block_counts))]
        for index, (name, count) in enumerate(zip(self._stage_names, block_counts, strict=True)):
            in_channels, width = width, 2 * width if index else width
            input_widths = [in_channels] + [width] * (count - 1)
            blocks = (BasicBlock(inputs, width, create_shortcut) for inputs in input_widths)
            self.add_module(name, nn.Sequential(*blocks))
        self.linear = nn.Linear(width, class_count)

    def forward(self, images: Tensor) -> Tensor:
        features = self.bn1(self.conv1(images)).relu_()
        for name in self._stage_names:
            features = getattr(self, name)(features)
        logits: Tensor = self.linear(features.mean(dim=(2, 3)))
        return logits
