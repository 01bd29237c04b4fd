"""The distillation loop: Algorithm 1 of DAFL, with its two stages interleaved."""

import copy
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from dafl_core.config.recipes import TrainerConfig
from dafl_core.errors import NonFiniteLossError
from dafl_core.losses import LossTerms, compute_distillation_loss
from dafl_core.models.classifier import Classifier
from dafl_core.models.cuda_graphs import GraphedPass
from dafl_core.models.device import DeviceConfig
from dafl_core.models.hooks import HookPoint, capture_activations
from dafl_core.models.profiling import is_large_model, measure_median_latency
from dafl_core.models.restructuring import is_same_model, restructure_model
from dafl_core.storage.schema import Progress
from dafl_core.synthesis.base import GeneratorLossWeights, ImageSource
from dafl_core.synthesis.factory import create_source
from dafl_core.training.budget import TrainingBudget
from dafl_core.training.calibration import StudentSelector
from dafl_core.training.feature_distillation import FeatureDistillationLoss
from dafl_core.training.optimizer import (
    LearningRateSchedule,
    create_large_model_optimizers,
    create_optimizers,
)
from dafl_core.training.prefetch import BatchPrefetcher
from dafl_core.training.teacher_forcing import compute_forcing_masks, force_block_outputs

type StudentInit = Literal["scratch", "inherit", "continued"]

# A report copies and checks all weights, which takes longer for a large model.
_REPORT_SECONDS, _LARGE_MODEL_REPORT_SECONDS = 0.5, 2.0
_MIN_TIMED_BATCH_SIZE, _MAX_TIMED_PIXELS = 8, 2**17
_MIN_TIMED_SECONDS = 0.02
# An adversarial source gets a copy of the student at this interval in steps, once the student has
# seen this many images. An earlier student errs on any image, and the term only distorts them.
_STUDENT_COPY_INTERVAL, _MIN_ADVERSARIAL_IMAGE_COUNT = 100, 400_000


@dataclass(frozen=True)
class DistillationBatch:
    images: Tensor  # [N, C, H, W]
    targets: Tensor  # the teacher's logits [N, K], or the integer labels of a labeled source
    teacher_features: list[Tensor]  # at the feature loss's hook points
    # [forced blocks, N]. It is drawn with the images, so that one thread uses the random state.
    forcing_noise: Tensor
    generator_losses: LossTerms  # empty if the generator was not updated at this step


class DistillationTrainer:
    """Trains its `student` in place. It never receives evaluation data."""

    def __init__(
        self,
        *,
        teacher: Classifier,
        student: Classifier,
        source: ImageSource[Any],
        config: TrainerConfig,
        device_config: DeviceConfig,
        budget: TrainingBudget,
        init: StudentInit,
        calibration: StudentSelector | None = None,
        trains_student: bool = True,
    ) -> None:
        """With `calibration`, `train` replaces `student` before the first step.

        Without `trains_student`, the whole budget generates images.
        """
        self.teacher, self.source = teacher, source
        self.config, self.device_config, self.budget = config, device_config, budget
        self.init = init
        self.update_interval = source.update_interval or config.generator_update_interval
        self.step = 0  # completed student updates
        self.optimizers: list[Optimizer] = []
        self._calibration = calibration
        self._warmup_fraction = source.warmup_fraction if trains_student else 1.0
        self._step_seconds = 0.0  # as measured before training
        self._first_step_end_seconds = 0.0
        self._is_finetuning = init != "scratch" and config.learning_rate_decay
        is_large = is_large_model(teacher)
        self._is_large_finetuning = (
            self._is_finetuning and is_large and not source.context.is_from_scratch
        )
        self._report_interval = _LARGE_MODEL_REPORT_SECONDS if is_large else _REPORT_SECONDS
        self._set_student(student)

    @property
    def is_student_provisional(self) -> bool:
        """True until the student has been pruned on the source's images."""
        return self._calibration is not None

    @property
    def feature_hook_point(self) -> HookPoint:
        return self.source.context.feature_hook_point

    def describe_recipe(self) -> dict[str, Any]:
        """The image source, the optimizer, and the values of their configs."""
        names = {
            "image_source": type(self.source).__name__,
            "optimizer": "eigenbasis" if self._is_large_finetuning else "standard",
        }
        return {**names, **vars(self.source.config), **vars(self.config)}

    def set_generator_loss_weights(self, weights: GeneratorLossWeights) -> None:
        """Applies from the next generator update; batches already prefetched are unaffected."""
        self.source.loss_weights = dict(weights)

    def prepare_batch(self, step: int, student_copy: Classifier | None = None) -> DistillationBatch:
        """Stage 1, which reads only a copy of the student and so can run ahead of it."""
        if student_copy:
            self.source.set_student_copy(student_copy)

        # Update the generator on L_total = L_oh + α·L_a + β·L_ie, against the frozen teacher.
        is_update_due = step % self.update_interval == 0
        generator_losses = self.source.update_generator() if is_update_due else {}

        with torch.no_grad():
            # x = G(z), and y_T = N_T(x).
            batch = self.source.sample_batch(self.device_config.batch_size)
            noise = torch.rand(
                self._forced_block_count, len(batch.images), device=batch.images.device
            )
            if batch.labels is not None:
                return DistillationBatch(batch.images, batch.labels, [], noise, generator_losses)
            logits, *features = self._labeling_pass.run(self._label_images, batch.images).values()
        return DistillationBatch(batch.images, logits, features, noise, generator_losses)

    def train_step(self, prepared_batch: DistillationBatch | None = None) -> LossTerms:
        """One student update. Returns detached, unweighted losses with no host synchronization."""
        # Stage 1: update the generator, generate x, and compute y_T.
        batch = prepared_batch or self._create_batch_task(self.step)()

        if not self.optimizers:  # a large student's optimizer is built from its first batch
            self._create_optimizers(batch.images)

        # Stage 2: y_S = N_S(x), and the gradient of L_KD between y_S and y_T.
        fraction = self.budget.get_training_fraction(self.step)
        masks = compute_forcing_masks(batch.forcing_noise, fraction)
        terms = self._gradient_pass.run(
            self._compute_gradients, batch.images, batch.targets, masks, *batch.teacher_features
        )

        # Update the student.
        self._schedule.set_learning_rates(self.step, fraction)
        for optimizer in self.optimizers:
            optimizer.step()
        self.step += 1
        return batch.generator_losses | terms

    def train(
        self,
        should_stop: Callable[[], bool] = lambda: False,
        should_report: Callable[[int], bool] = lambda _: False,
    ) -> Iterator[Progress]:
        """Yields after the first step, at intervals and at the end, with the timer stopped.

        It also yields as soon as `should_report(steps since the last report)` is true. A warmup
        of the generator and the student's calibration come first, and are reported as step 0.
        """
        if self._warmup_fraction:
            yield from self._warm_up_generator(should_stop, should_report)
        if self._calibration:
            yield copy.replace(self._create_progress({}), is_selecting=True)
            with self.budget.run_timer():
                student = self._calibration.create_student(self.source, self.budget, should_stop)
                self._set_student(student or copy.deepcopy(self.student))
            self._calibration = None
            yield self._create_progress({})
        if self.step == 0 and is_same_model(self._target, self.student):
            # There is no error to correct, as when int8 and resizing give the speed-up.
            if not should_stop():
                yield copy.replace(self._create_progress({}), fraction=1.0, remaining_seconds=0)
            return
        self.budget.start_training_phase()
        with BatchPrefetcher(
            self._create_batch_task,
            self.step,
            self.budget.max_steps,
            enabled=self.device_config.prefetch_enabled,
        ) as prefetcher:
            is_done = False
            while not is_done:
                with self.budget.run_timer():
                    last_finite_state = copy.deepcopy(self.student.state_dict())
                    losses, is_done = self._train_until_report(
                        prefetcher, should_stop, should_report
                    )
                    self._check_finite(losses, last_finite_state)
                yield self._create_progress(losses)

    def measure_step_seconds(self) -> float:
        """The mean duration of a step. Changes neither this trainer nor the RNG state."""
        device, batch_size = self.device_config.device, self.device_config.batch_size
        affordable_count = _MAX_TIMED_PIXELS // math.prod(self.teacher.input_shape[1:])
        timed_batch_size = min(batch_size, max(_MIN_TIMED_BATCH_SIZE, affordable_count))
        interval = self.update_interval
        with torch.random.fork_rng(
            [] if device.type == "cpu" else [device], device_type=device.type
        ):
            trainer = self._copy_for_timing(timed_batch_size)

            def measure_step(step: int) -> float:
                return measure_median_latency(
                    lambda: trainer.train_step(trainer.prepare_batch(step)),
                    device,
                    _MIN_TIMED_SECONDS,
                )

            # Step 0 updates the generator; the other steps of an interval do not.
            interval_seconds = measure_step(0)
            if interval > 1:
                interval_seconds += (interval - 1) * measure_step(1)
        self._step_seconds = interval_seconds / interval * batch_size / timed_batch_size
        return self._step_seconds

    def _set_student(self, student: Classifier) -> None:
        self.student, self.optimizers = student, []
        self.device_config.prepare_model(student)
        # A resized student copies the teacher at its own resolution. Learning to undo the resize
        # fits the scale of generated images, and loses accuracy on real ones.
        self._target = self.teacher
        if student.resolution != self.teacher.resolution:
            self._target = restructure_model(self.teacher, student.resolution)
        self._feature_loss = FeatureDistillationLoss(self._target, student, self.config.match)
        # The last block feeds the head, which learns from the student's own features.
        is_forced = self.init == "scratch" and self._feature_loss.matches_blocks
        self._forced_block_count = len(self._feature_loss.hook_points) - 1 if is_forced else 0
        self._labeling_pass = GraphedPass()
        self._gradient_pass = GraphedPass(
            student.parameters(), enabled=self._feature_loss.is_stateless
        )
        # Inherited BatchNorm layers keep the statistics of the real data.
        modules = student.modules() if self.source.context.is_from_scratch else ()
        self._trainable_batch_norms = [layer for layer in modules if isinstance(layer, _BatchNorm)]
        if not self._is_large_finetuning:
            self._create_optimizers()

    def _create_batch_task(self, step: int) -> Callable[[], DistillationBatch]:
        is_copy_due = (
            self.source.adversarial_weight > 0
            and step * self.device_config.batch_size >= _MIN_ADVERSARIAL_IMAGE_COUNT
            and step % _STUDENT_COPY_INTERVAL == 0
        )
        return partial(
            self.prepare_batch, step, copy.deepcopy(self.student) if is_copy_due else None
        )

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

    def _create_optimizers(self, images: Tensor | None = None) -> None:
        student, config, is_finetuning = self.student, self.config, self._is_finetuning
        if self._is_large_finetuning:
            basis_images = images if config.muon_learning_rate else None
            self.optimizers = create_large_model_optimizers(self._target, student, basis_images)
        else:
            self.optimizers = create_optimizers(
                student, config, self.device_config, is_finetuning=is_finetuning
            )
        self._schedule = LearningRateSchedule(
            self.optimizers, decay=config.learning_rate_decay, is_finetuning=is_finetuning
        )

    def _create_progress(
        self, losses: dict[str, float], warmup_progress: float = 1, warmup_seconds_left: float = 0
    ) -> Progress:
        """`warmup_progress` is the completed fraction of the warmup."""
        budget, step, warmup_fraction = self.budget, self.step, self._warmup_fraction
        fraction, seconds = budget.get_fraction(step), budget.seconds
        remaining_seconds: float | None = None
        if budget.max_seconds:
            remaining_seconds = max(0.0, budget.max_seconds - seconds)
        else:
            fraction = (
                1 - (1 - warmup_fraction) * (1 - fraction) - warmup_fraction * (1 - warmup_progress)
            )
            # The first step also builds the optimizers, so the measured step stands in for it.
            if step <= 1:
                self._first_step_end_seconds = seconds
            step_seconds = (seconds - self._first_step_end_seconds + self._step_seconds) / max(
                step, 1
            )
            step_count = (budget.max_steps or 0) - step if warmup_fraction < 1 else 0
            # Nothing predicts how long choosing the student takes.
            if not self.is_student_provisional:
                remaining_seconds = warmup_seconds_left + step_count * step_seconds
        return Progress(
            step=step,
            seconds=seconds,
            fraction=max(0.0, fraction),
            losses=losses,
            remaining_seconds=remaining_seconds,
        )

    def _warm_up_generator(
        self, should_stop: Callable[[], bool], should_report: Callable[[int], bool]
    ) -> Iterator[Progress]:
        report_seconds, interval, start_seconds = 0.0, self.update_interval, self.budget.seconds
        for update_count in itertools.count(1):
            with self.budget.run_timer():
                terms = self.source.update_generator()
            fraction = self.budget.get_warmup_fraction(update_count, self._warmup_fraction)
            is_done = fraction == 1 or should_stop()
            # One update is one step of a paused run.
            if is_done or self.budget.seconds >= report_seconds or should_report(interval):
                with self.budget.run_timer():
                    losses = {name: float(term) for name, term in terms.items()}
                self._check_finite(losses, None)
                report_seconds = self.budget.seconds + self._report_interval
                seconds = (self.budget.seconds - start_seconds) * (1 / fraction - 1)
                yield self._create_progress(losses, fraction, seconds)
            if is_done:
                return

    def _compute_output_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        temperature, multi_label = self.config.temperature, self.teacher.is_multi_label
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
        self,
        prefetcher: BatchPrefetcher[DistillationBatch],
        should_stop: Callable[[], bool],
        should_report: Callable[[int], bool],
    ) -> tuple[dict[str, float], bool]:
        """Returns the mean of each loss, and whether training has ended."""
        report_seconds = self.budget.seconds + (self._report_interval if self.step else 0)
        history: defaultdict[str, list[Tensor]] = defaultdict(list)
        first_step = self.step
        while True:
            for name, term in self.train_step(prefetcher.get_batch()).items():
                history[name].append(term)
            is_done = self.budget.is_exhausted(self.step) or should_stop()
            is_report_due = self.budget.seconds >= report_seconds
            if is_done or is_report_due or should_report(self.step - first_step):
                break
        prefetcher.wait_until_idle(cancel_pending=is_done)
        # Reading a value synchronizes with the GPU, so it happens once per report.
        return {name: float(torch.stack(terms).mean()) for name, terms in history.items()}, is_done

    def _check_finite(
        self, losses: dict[str, float], last_finite_state: dict[str, Any] | None
    ) -> None:
        """If a loss or a weight is not finite, restores `last_finite_state` and raises."""
        names = [name for name, value in losses.items() if not math.isfinite(value)]
        if not all(weight.isfinite().all() for weight in self.student.parameters()):
            names.append("distillation")
        if names:
            if last_finite_state:
                self.student.load_state_dict(last_finite_state)
            raise NonFiniteLossError(
                t"The {names[0]} loss or its gradient became NaN or infinite by step {self.step}. "
                t"The last finite student is kept. Lower --alpha, --beta or --onehot, or check "
                t"--mean and --std."
            )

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

    def _copy_for_timing(self, batch_size: int) -> DistillationTrainer:
        device_config = replace(self.device_config, batch_size=batch_size)
        context = self.source.context
        images = None if context.images is None else context.images[:batch_size]
        context = replace(context, device_config=device_config, images=images)
        return DistillationTrainer(
            teacher=self.teacher,
            student=copy.deepcopy(self.student),
            source=create_source(self.source.config, context),
            config=self.config,
            device_config=device_config,
            budget=TrainingBudget(max_steps=sys.maxsize),
            init=self.init,
        )
