"""Feeds a student's block the teacher's input to it, so that all blocks learn from step one.

Otherwise a late block of a randomly initialized student has only noise to learn from.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint


def compute_forcing_masks(noise: Tensor, fraction: float, end_fraction: float) -> Tensor:
    """bool [blocks, N] from uniform `noise`, or [0, N] once `fraction` reaches `end_fraction`.

    In the rest of training, each block learns to correct the errors of those before it.
    """
    if fraction >= end_fraction:
        return noise[:0] < 0
    return noise < 1 - fraction / end_fraction


@contextmanager
def force_block_outputs(
    student: Classifier, teacher_features: Mapping[HookPoint, Tensor], masks: Tensor
) -> Iterator[None]:
    """Replaces the outputs that `masks` select. Hooks registered earlier see the student's own."""

    def replace_output(
        features: Tensor, mask: Tensor, _module: nn.Module, _inputs: object, output: Tensor
    ) -> Tensor:
        return features.where(mask.view(-1, *[1] * (output.ndim - 1)), output)

    with ExitStack() as stack:
        for (point, features), mask in zip(teacher_features.items(), masks, strict=False):
            # A block may fold other axes into the batch, as windowed attention does.
            if len(features) == len(mask):
                block = student.network.get_submodule(point.layer)
                hook = partial(replace_output, features, mask)
                stack.enter_context(block.register_forward_hook(hook))
        yield
