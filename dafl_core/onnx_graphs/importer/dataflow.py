"""Splits a flat graph into its residual blocks and the segments between them."""

import itertools
from collections.abc import Set
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """One layer call. Each value's name maps to its count of unit axes after the batch axis."""

    operator: str
    layer_name: str
    inputs: list[tuple[str, int]]  # inserted before the call
    outputs: list[tuple[str, int]]  # removed after the call


@dataclass(frozen=True)
class Segment:
    """Consecutive steps that read one earlier activation. Later steps read only `output_name`."""

    steps: list[Step]
    input_name: str
    output_name: str


def split_steps(steps: list[Step], input_name: str, constant_names: Set[str]) -> list[Segment]:
    """A residual block lies between two adjacent cuts of one activation, and adds two of them."""
    last_reads = {name: index for index, step in enumerate(steps) for name, _ in step.inputs}
    cuts = [(0, input_name)]  # the index of the next step, and the only live activation
    boundaries, live_names, has_addition = set(cuts), {input_name}, False
    for index, step in enumerate(steps):
        operands = {name for name, _ in step.inputs} - constant_names
        has_addition |= step.operator in ("Add", "Sum") and len(operands) > 1
        live_names.update(name for name, _ in step.outputs)
        live_names = {name for name in live_names if last_reads.get(name, -1) > index}
        # A block includes the ReLU that follows its addition.
        if len(live_names) == 1 and steps[index + 1].operator != "Relu":
            cuts.append((index + 1, min(live_names)))
            boundaries.update(cuts[-2:] if has_addition else ())
            has_addition = False
    boundaries.update((len(steps), step.outputs[0][0]) for step in steps[-1:])
    return [
        Segment(steps[start:end], source, target)
        for (start, source), (end, target) in itertools.pairwise(sorted(boundaries))
    ]
