"""Pairs the teacher's layers with the student's, and compares their activations (--match)."""

import itertools

import torch
from torch import Tensor

from dafl_core.config.recipes import TrainerConfig
from dafl_core.errors import DaflError
from dafl_core.losses import EPSILON, compute_feature_loss, compute_fsp_matrix
from dafl_core.models.blocks import find_shared_blocks
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, list_layer_names, trace_shapes

type Activations = dict[HookPoint, Tensor]

_EMA_DECAY = 0.9
_RIDGE_FACTOR = 1e-3


class FeatureDistillationLoss:
    """`match` is `logits`, `blocks`, `features` or `fsp`. It is unused if it has no hook points."""

    def __init__(self, teacher: Classifier, student: Classifier, config: TrainerConfig) -> None:
        match = config.match
        self.name = "fsp" if match == "fsp" else "features"
        blocks = {} if match == "logits" else find_shared_blocks(teacher, student)
        self.hook_points = list(blocks)  # the student's
        if match == "fsp":  # it pools feature maps, and a transformer's blocks output tokens
            shapes = trace_shapes(student, self.hook_points)
            self.hook_points = [point for point in self.hook_points if len(shapes[point]) == 4]
        self.weight = config.block_loss_weight if self.hook_points else config.projected_loss_weight
        self.is_stateless = bool(self.hook_points) or match not in ("features", "fsp")
        if match in ("features", "fsp"):
            self.hook_points = self.hook_points or find_shared_hidden_inputs(teacher, student)
            min_count = 2 if match == "fsp" else 1
            if len(self.hook_points) < min_count:
                raise DaflError(
                    t"--match {match}: the teacher and the student share too few hidden layers; "
                    t"expected at least {min_count}, got {len(self.hook_points)}. "
                    t"Use --match logits, or --student half."
                )
        self.teacher_hook_points = [blocks.get(point, point) for point in self.hook_points]
        self.matches_blocks = bool(blocks) and match != "fsp"
        self._second_moments: Activations = {}

    def __call__(self, student_features: Activations, teacher_features: Activations) -> Tensor:
        """The unweighted mean over the hook points."""
        predictions = [
            self._project_features(point, student_features[point], teacher_features[point])
            for point in self.hook_points
        ]
        targets = [teacher_features[point] for point in self.hook_points]
        if self.name == "fsp":
            predictions, targets = (
                [compute_fsp_matrix(*pair) for pair in itertools.pairwise(features)]
                for features in (predictions, targets)
            )
        layer_losses = map(compute_feature_loss, predictions, targets, strict=True)
        return torch.stack(list(layer_losses)).mean()

    def _project_features(
        self, hook_point: HookPoint, student_features: Tensor, teacher_features: Tensor
    ) -> Tensor:
        """The ridge-regression estimate of the teacher's channels from the student's."""
        if student_features.shape == teacher_features.shape:
            return student_features
        inputs = student_features.movedim(1, -1).float()  # [N, ..., student channels]
        width = inputs.shape[-1]
        with torch.no_grad():
            targets = teacher_features.movedim(1, -1).float()
            samples = torch.cat([inputs, targets], dim=-1).flatten(0, -2)
            batch_moments = samples[:, :width].T @ samples
            # A moving average, because one batch may have fewer rows than a layer has channels.
            moments = self._second_moments.get(hook_point, batch_moments)
            moments = self._second_moments[hook_point] = moments.lerp(batch_moments, 1 - _EMA_DECAY)
            gram = moments[:, :width]
            ridge = _RIDGE_FACTOR * gram.diag().mean() + EPSILON
            regularized_gram = gram + ridge * torch.eye(width, device=gram.device)
            projection: Tensor = torch.linalg.solve_ex(regularized_gram, moments[:, width:]).result
        return (inputs @ projection).movedim(-1, 1)


def find_shared_hidden_inputs(teacher: Classifier, student: Classifier) -> list[HookPoint]:
    """Inputs of hidden layers with the same name in both models, which differ at most in width."""
    student_shapes, teacher_shapes = (
        trace_shapes(model, (HookPoint(name, is_input=True) for name in list_layer_names(model)))
        for model in (student, teacher)
    )
    return [
        point
        for point, shape in list(teacher_shapes.items())[1:]
        if point in student_shapes
        and len(shape) in (2, 4)
        and student_shapes[point][2:] == shape[2:]
    ]
