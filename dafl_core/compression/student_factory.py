"""Creates the student that --student specifies, or restores one from stored weights."""

import copy

import torch
from torch import nn

from dafl_core.compression.structured_pruning import PruningPlan, plan_pruning
from dafl_core.config.choices import TEACHER_STUDENT
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.specs import is_factory
from dafl_core.errors import DaflError
from dafl_core.models.architectures import create_model
from dafl_core.models.checkpoints import StateDict, load_state_dict_strictly
from dafl_core.models.classifier import Classifier
from dafl_core.models.initialization import reset_parameters
from dafl_core.models.layer_resizing import create_resized_network
from dafl_core.models.restructuring import list_removed_blocks, restructure_model
from dafl_core.storage.schema import ModelConstruction

# The paper calls 784-800-800-10 the half of 784-1200-1200-10: it has half the parameters.
_HALF_WIDTH_RATIOS = {"hinton": 2 / 3}


def plan_student(teacher: Classifier, metadata: ModelMetadata, student: str) -> PruningPlan | None:
    """None if `student` names an architecture or the teacher."""
    ratio = _parse_width_ratio(student, metadata)
    if ratio is None or student == TEACHER_STUDENT:
        return None
    return plan_pruning(teacher, ratio, limits_flops=is_half(student, metadata))


def create_student(
    teacher: Classifier,
    metadata: ModelMetadata,
    name: str,
    plan: PruningPlan | None,
    *,
    inherits: bool,
) -> tuple[Classifier, bool]:
    """The trainable student on the teacher's device, and whether it inherited teacher weights."""
    if name == TEACHER_STUDENT:
        student = copy.deepcopy(teacher)
    elif plan is not None:
        student = plan.create_student()
        if not inherits:
            reset_parameters(student)
    else:
        network = create_model(name, metadata.input_shape[0], metadata.class_count)
        student = _wrap_student(teacher, network)
        inherits = inherits and _copy_teacher_weights(student, teacher)
    return student.requires_grad_(), inherits


def restore_student(
    teacher: Classifier,
    metadata: ModelMetadata,
    student: str,
    state_dict: StateDict,
    construction: ModelConstruction | None = None,
) -> Classifier:
    """The trainable student with the shapes and weights of `state_dict`.

    `student` is the run's --student. The result does not depend on the pruning algorithm, and the
    global random state is unchanged.
    """
    with torch.random.fork_rng(devices=[]):
        if _parse_width_ratio(student, metadata) is None:
            network = create_model(student, metadata.input_shape[0], metadata.class_count)
        else:
            if construction:
                teacher = restructure_model(
                    teacher, construction.resolution, construction.removed_blocks
                )
            network = create_resized_network(teacher, state_dict)
        load_state_dict_strictly(network, state_dict, f"--student {student}")
        return _wrap_student(teacher, network).requires_grad_()


def describe_student(
    teacher: Classifier, metadata: ModelMetadata, student: str, model: Classifier
) -> tuple[str, ModelConstruction]:
    """The architecture name and construction that load the weights of `model` on their own."""
    arch, construction = student, ModelConstruction()
    if _parse_width_ratio(student, metadata) is not None:
        arch, construction = metadata.arch, copy.replace(teacher.construction, is_pruned=True)
    is_resized = model.resolution != model.input_shape[1:]
    construction = copy.replace(
        construction,
        resolution=model.resolution if is_resized else None,
        removed_blocks=list_removed_blocks(model),
    )
    # A factory's name holds a local path.
    return "" if is_factory(arch) else arch, construction


def is_half(student: str, metadata: ModelMetadata) -> bool:
    return student in ("half", f"{metadata.arch}-half")


def is_width_ratio(student: str, metadata: ModelMetadata) -> bool:
    return _parse_width_ratio(student, metadata) is not None


def _parse_width_ratio(student: str, metadata: ModelMetadata) -> float | None:
    """None if `student` names an architecture."""
    if student == TEACHER_STUDENT:
        return 1.0
    if is_half(student, metadata):
        return _HALF_WIDTH_RATIOS.get(metadata.arch, 0.5)
    try:
        ratio = float(student)
    except ValueError:
        return None
    if not 0 < ratio < 1:
        raise DaflError(t"--student: expected a width ratio between 0 and 1; got {student}.")
    return ratio


def _wrap_student(teacher: Classifier, network: nn.Module) -> Classifier:
    student = teacher.wrap_network(network)
    if student.class_count != teacher.class_count:
        raise DaflError(
            t"--student: expected the teacher's {teacher.class_count} classes; "
            t"got {student.class_count}. Change the size of the student's last layer."
        )
    return student


def _copy_teacher_weights(student: Classifier, teacher: Classifier) -> bool:
    """Copies only if the teacher has every student tensor, as ResNet-34 has ResNet-18's."""
    source, target = teacher.network.state_dict(), student.network.state_dict()
    is_subset = all(key in source and source[key].shape == target[key].shape for key in target)
    if is_subset:
        student.network.load_state_dict({key: source[key] for key in target})
    return is_subset
