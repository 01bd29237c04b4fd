"""Stage 4, the distillation loop: Algorithm 1 of DAFL, with its two phases interleaved."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from dafl_core.config.recipes import Recipe
from dafl_core.errors import NonFiniteLossError
from dafl_core.losses import LossTerms, compute_distillation_loss
from dafl_core.models.classifier import Classifier
from dafl_core.models.cuda_graphs import GraphedPass
from dafl_core.models.hooks import capture_activations
from dafl_core.models.restructuring import is_same_model, restructure_model
from dafl_core.storage.schema import Stage
from dafl_core.synthesis.base import ImageSource
from dafl_core.training.budget import TrainingBudget
from dafl_core.training.feature_distillation import FeatureDistillationLoss
from dafl_core.training.monitor import StageMonitor
from dafl_core.training.optimizer import LearningRateSchedule, create_optimizers
from dafl_core.training.prefetch import BatchPrefetcher
from dafl_core.training.teacher_forcing import compute_forcing_masks, force_block_outputs


@dataclass(frozen=True)
class DistillationBatch:
    images: Tensor  # [N, C, H, W]
    targets: Tensor  # the teacher's logits [N, K], or the integer labels of a labeled source
    teacher_features: list[Tensor]  # at the feature loss's hook points
    # [forced blocks, N]. It is drawn with the images, so that one thread uses the random state.
    forcing_noise: Tensor
    generator_losses: LossTerms  # empty if the generator was not updated at this step


class DistillationTrainer:
    """Trains `student` in place on the pool, which `source` goes on filling."""

    def __init__(
        self, student: Classifier, source: ImageSource[Any], recipe: Recipe, budget: TrainingBudget
    ) -> None:
        self.student, self.source, self.recipe, self.budget = student, source, recipe, budget
        self.teacher, self.device_config = source.teacher, source.context.device_config
        self.step = 0  # completed student updates
        self.optimizers: list[Optimizer] = []  # they are built from the first batch
        self.device_config.prepare_model(student)
        # A resized student copies the teacher at its own resolution. Learning to undo the resize
        # fits the scale of generated images, and loses accuracy on real ones.
        self._target, config = self.teacher, recipe.trainer
        if student.resolution != self.teacher.resolution:
            self._target = restructure_model(self.teacher, student.resolution)
        self._feature_loss = FeatureDistillationLoss(self._target, student, config)
        # The last block feeds the head, which learns from the student's own features.
        is_forced = config.forcing_fraction and self._feature_loss.matches_blocks
        self._forced_block_count = len(self._feature_loss.hook_points) - 1 if is_forced else 0
        self._labeling_pass = GraphedPass()
        self._gradient_pass = GraphedPass(
            student.parameters(), enabled=self._feature_loss.is_stateless
        )
        modules = student.modules() if config.updates_batch_norm else ()
        self._trainable_batch_norms = [layer for layer in modules if isinstance(layer, _BatchNorm)]

    def prepare_batch(self, step: int) -> DistillationBatch:
        """Phase 1, which does not read the student and so can run ahead of it."""
        # Update the generator on L_total = L_oh + α·L_a + β·L_ie, against the frozen teacher.
        is_update_due = step % self.source.config.update_interval == 0
        generator_losses = self.source.update_generator() if is_update_due else {}

        with torch.no_grad():
            # x = G(z), and y_T = N_T(x).
            self.source.fill_batch(batch_size := self.device_config.batch_size)
            batch = self.source.pool.sample_batch(batch_size)
            noise = torch.rand(
                self._forced_block_count, len(batch.images), device=batch.images.device
            )
            if batch.labels is not None:
                return DistillationBatch(batch.images, batch.labels, [], noise, generator_losses)
            logits, *features = self._labeling_pass.run(self._label_images, batch.images).values()
        return DistillationBatch(batch.images, logits, features, noise, generator_losses)

    def train_step(self, prepared_batch: DistillationBatch | None = None) -> LossTerms:
        """One student update. Returns detached, unweighted losses with no host synchronization."""
        # Phase 1: update the generator, generate x, and compute y_T.
        batch = prepared_batch or self.prepare_batch(self.step)

        if not self.optimizers:
            config, inputs = self.recipe.optimizer, (self._target, batch.images)
            self.optimizers = create_optimizers(self.student, config, self.device_config, inputs)
            self._schedule = LearningRateSchedule(self.optimizers, config)

        # Phase 2: y_S = N_S(x), and the gradient of L_KD between y_S and y_T.
        fraction = self.budget.get_training_fraction(self.step)
        masks = compute_forcing_masks(
            batch.forcing_noise, fraction, self.recipe.trainer.forcing_fraction
        )
        terms = self._gradient_pass.run(
            self._compute_gradients, batch.images, batch.targets, masks, *batch.teacher_features
        )

        # Update the student.
        self._schedule.set_learning_rates(self.step, fraction)
        for optimizer in self.optimizers:
            optimizer.step()
        self.step += 1
        return batch.generator_losses | terms

    def train(self, monitor: StageMonitor) -> None:
        """Reports after the first step, at intervals and at the end."""
        monitor.start_stage(Stage.TRAINING)
        if is_same_model(self._target, self.student):
            # There is no error to correct, as when int8 and resizing give the speed-up.
            if not self.source.pool.training:  # every run stores some images
                self.prepare_batch(0)
            if not monitor.should_stop():
                monitor.report({}, stage_fraction=1)
            return
        if self.recipe.search.is_enabled:  # the selected student's state before training
            monitor.report({}, stage_fraction=0)
        self.budget.start_training_phase()
        is_enabled, is_done = self.device_config.prefetch_enabled, False
        with BatchPrefetcher(
            self.prepare_batch, self.budget.max_steps, enabled=is_enabled
        ) as batches:
            while not is_done:
                last_finite_state = copy.deepcopy(self.student.state_dict())
                losses, is_done = self._train_until_report(batches, monitor)
                try:
                    is_finite = torch.stack([w.isfinite().all() for w in self.student.parameters()])
                    weight_loss = {} if is_finite.all() else {"distillation": math.nan}
                    check_finite_losses(losses | weight_loss, self.step)
                except NonFiniteLossError:
                    self.student.load_state_dict(last_finite_state)
                    raise
                monitor.report(losses, self.budget.get_training_fraction(self.step), self.step)

    def _label_images(self, images: Tensor) -> dict[str, Tensor]:
        """The teacher's logits, and then its features."""
        hook_points = self._feature_loss.teacher_hook_points
        with capture_activations(self._target, hook_points) as features:
            logits = self.device_config.compute_logits(self._target, images)
        return {"logits": logits} | {
            str(index): features[point] for index, point in enumerate(hook_points)
        }

    def _compute_gradients(
        self, images: Tensor, targets: Tensor, forcing_masks: Tensor, *teacher_features: Tensor
    ) -> LossTerms:
        """Backpropagates L_KD, plus the feature loss of --match."""
        hook_points = self._feature_loss.hook_points
        target_features = dict(zip(hook_points, teacher_features, strict=True))
        with (
            self._enable_batch_norm_updates(),
            capture_activations(self.student, hook_points) as features,
            force_block_outputs(self.student, target_features, forcing_masks),
        ):
            logits = self.device_config.compute_logits(self.student, images)
        loss = self._compute_output_loss(logits, targets)
        terms = {"distillation": loss}
        if features:
            terms[self._feature_loss.name] = self._feature_loss(features, target_features)
            loss = loss + self._feature_loss.weight * terms[self._feature_loss.name]
        loss.backward()
        return terms

    def _compute_output_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        temperature, multi_label = self.recipe.trainer.temperature, self.teacher.is_multi_label
        if targets.is_floating_point():
            return compute_distillation_loss(logits, targets, temperature, multi_label=multi_label)
        # The distillation loss for ground-truth labels.
        logits = logits / temperature
        if multi_label:
            loss = functional.binary_cross_entropy_with_logits(logits, targets.float())
        else:
            loss = functional.cross_entropy(logits, targets)
        return loss * temperature**2

    def _train_until_report(
        self, prefetcher: BatchPrefetcher[DistillationBatch], monitor: StageMonitor
    ) -> tuple[dict[str, float], bool]:
        """Returns the mean of each loss, and whether training has ended."""
        history: defaultdict[str, list[Tensor]] = defaultdict(list)
        first_step = self.step
        while True:
            for name, term in self.train_step(prefetcher.get_batch()).items():
                history[name].append(term)
            is_done = self.budget.is_exhausted(self.step) or monitor.should_stop()
            if is_done or not first_step or monitor.is_report_due(self.step - first_step):
                break
        prefetcher.wait_until_idle(cancel_pending=is_done)
        # Reading a value synchronizes with the GPU, so it happens once per report.
        return {name: float(torch.stack(terms).mean()) for name, terms in history.items()}, is_done

    @contextmanager
    def _enable_batch_norm_updates(self) -> Iterator[None]:
        """Other layers stay in eval mode: dropout is of no use when every image is new."""
        for layer in self._trainable_batch_norms:
            layer.training = True
        try:
            yield
        finally:
            for layer in self._trainable_batch_norms:
                layer.training = False


def check_finite_losses(losses: dict[str, float], step: int) -> None:
    if names := [name for name, value in losses.items() if not math.isfinite(value)]:
        raise NonFiniteLossError(
            t"The {names[0]} loss or its gradient became NaN or infinite by step {step}. "
            t"The last finite student is kept. Lower --alpha, --beta or --onehot, or check "
            t"--mean and --std."
        )
