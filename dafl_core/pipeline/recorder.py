"""Writes a run's snapshots, checkpoints and final evaluation. It never trains the student."""

import copy
import math
import platform
import time
from importlib.metadata import version

import numpy as np
from msgspec.structs import asdict

from dafl_core.analysis.representations import analyze_representations
from dafl_core.compression.student_factory import describe_student
from dafl_core.config.sources import GuidedSourceConfig
from dafl_core.data.batching import PredictFunction
from dafl_core.data.preprocessing import resize_images
from dafl_core.errors import DaflError
from dafl_core.estimation.agreement import estimate_from_logits
from dafl_core.estimation.synthetic_agreement import compute_synthetic_agreement
from dafl_core.evaluation import metrics
from dafl_core.evaluation.class_statistics import create_snapshot
from dafl_core.evaluation.evaluator import create_evaluation, evaluate_student
from dafl_core.models.checkpoints import serialize_weights
from dafl_core.models.classifier import Classifier
from dafl_core.models.cuda_graphs import pop_fallback_notes
from dafl_core.models.inference import create_torch_predictor
from dafl_core.models.profiling import profile_model
from dafl_core.models.restructuring import has_teacher_weights, restructure_model
from dafl_core.pipeline.calibration_images import create_image_splits, synthesize_calibration_images
from dafl_core.pipeline.preparation import PreparedRun
from dafl_core.storage.arrays import (
    NewestSnapshot,
    Samples,
    SelectionImages,
    Snapshot,
    read_bundled_splits,
    write_arrays,
)
from dafl_core.storage.run import ModelFile, Run
from dafl_core.storage.schema import (
    AgreementEstimate,
    Event,
    FinalMetrics,
    Frontier,
    Progress,
    RunProfile,
    Stage,
    State,
    Status,
)
from dafl_core.synthesis.image_pool import (
    MAX_SPLIT_SIZE,
    DisplayedImages,
    ImageOrigin,
    convert_to_uint8,
)

_LIBRARIES = ("torch", "torchvision", "torch-pruning", "numpy", "onnx")
_MAX_SNAPSHOT_CLASSES, _MAX_FINAL_CLASSES = 20, 100
_MIN_ANALYZED_IMAGES, _MAX_ANALYZED_IMAGES, _MAX_ANALYZED_PIXELS = 16, 256, 2**18
_NEWEST_IMAGE_COUNT = 384
# The interval between snapshots, as a fraction of the elapsed time; their count is logarithmic.
_SNAPSHOT_INTERVAL_FRACTION = 0.07
_MAX_OVERHEAD = 0.1  # of an event with its evaluation, as a fraction of the training time


class RunRecorder:
    student: Classifier
    _initial_student: Classifier
    _predict_student: PredictFunction

    def __init__(self, run: Run, prepared: PreparedRun) -> None:
        """Stores the initial models and marks `run` as started."""
        self.run, self.prepared, self._inputs = run, prepared, prepared.inputs
        self._source, self._pool = prepared.setup.source, prepared.setup.source.pool
        self._is_student_provisional = prepared.setup.constraint is not None
        pop_fallback_notes()  # those of an earlier run in this process
        self._predict_teacher = create_torch_predictor(self._inputs.teacher)
        self._event_count, self._last_event_progress = 0, Progress()
        self._next_snapshot_seconds = self._next_newest_seconds = 0.0
        self.progress = Progress()
        # A bundled teacher's give an estimate from the first step of any recipe.
        self._image_splits = read_bundled_splits(run.config.teacher)
        self._held_out_logits: np.ndarray | None = None

        teacher, metadata = self._inputs.teacher, self._inputs.metadata
        run.write_model_file(
            ModelFile.TEACHER_WEIGHTS,
            serialize_weights(teacher.network, metadata, teacher.construction),
        )
        if prepared.interface.teacher:
            run.write_interface(prepared.interface.teacher, prepared.interface.original_file)
        if prepared.teacher_graph:
            run.write_model_file(ModelFile.TEACHER_ONNX, prepared.teacher_graph)
        if len(hashes := self._inputs.selection_hashes):
            write_arrays(run, SelectionImages(hashes=hashes))
        evaluation = self._inputs.teacher_evaluation
        if evaluation and len(evaluation.real_class_means.classes):
            write_arrays(run, evaluation.real_class_means)
        run.mark_started(
            metadata,
            self._record_initial_student(prepared.setup.student, prepared.profile),
            {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        )

    def record_selection(self, student: Classifier, frontier: Frontier) -> None:
        self._is_student_provisional, self._next_snapshot_seconds = False, 0
        self.run.write_frontier(frontier)
        self.set_student(student, frontier.selected.precision if frontier.selected else None)

    def set_student(
        self, student: Classifier, precision: str | None, *, is_trained: bool = False
    ) -> None:
        """`is_trained` if it is the run's trained student, at another resolution."""
        profile, initial_student = self.run.profile, self._initial_student
        profile = copy.replace(
            profile,
            student=profile_model(student),
            precision=precision or profile.precision,
            is_student_pending=False,
            is_student_teacher=has_teacher_weights(student, self._inputs.teacher),
        )
        initial_profile = self._record_initial_student(student, profile)
        if is_trained:
            self._initial_student = restructure_model(initial_student, student.resolution)
        self.run.set_profile(profile if is_trained else initial_profile)

    def record_progress(self, progress: Progress) -> None:
        # A report may cover no generator update, so each loss keeps its latest value.
        self.progress = copy.replace(progress, losses=self.progress.losses | progress.losses)
        if progress.seconds >= self._next_snapshot_seconds:
            self.write_snapshot()
        elif progress.seconds >= self._next_newest_seconds and self._has_new_images():
            self._write_newest_snapshot()
        self.write_status()

    def write_status(self, *, is_paused: bool = False) -> None:
        progress = copy.replace(self.progress, is_paused=is_paused)
        self.run.set_status(Status(state=State.RUNNING, progress=progress))

    def write_snapshot(self) -> None:
        """Adds an event for the current progress, unless there is one or it has no new image."""
        progress = self.progress
        if self._last_event_progress is progress or not self._has_new_images():
            return
        self._write_newest_snapshot()
        start_time = time.perf_counter()
        images = self._pool.sample_for_display(self._inputs.online_sample_count)
        self._write_snapshot_files(self._create_snapshot(images))
        next_seconds = self._schedule_after(start_time)
        self._append_event()
        self._next_snapshot_seconds = max(
            next_seconds,
            (1 + _SNAPSHOT_INTERVAL_FRACTION) * self.progress.seconds,
            self.progress.seconds + (time.perf_counter() - start_time) / _MAX_OVERHEAD,
        )

    def write_image_splits(self, *, is_required: bool) -> None:
        """`fast` has them at no cost. Another recipe's are synthesized if `is_required`."""
        inputs, splits = self._inputs, self._image_splits
        if self.prepared.setup.timer and not self._pool.calibration.count_images(ImageOrigin.REAL):
            # The exported file is then quantized exactly as the one that the search timed.
            own_splits = create_image_splits(self._source, keeps_calibration=True)
            splits = copy.replace(splits or own_splits, calibration=own_splits.calibration)
        elif splits is None and isinstance(self._source.config, GuidedSourceConfig):
            splits = create_image_splits(self._source)
        elif splits is None and is_required:
            splits = synthesize_calibration_images(inputs.teacher, inputs.metadata)
        if splits:
            write_arrays(self.run, splits)
        self._image_splits = splits

    def write_device_notes(self) -> None:
        if notes := pop_fallback_notes():
            profile = self.run.profile
            self.run.set_profile(copy.replace(profile, notes=profile.notes + notes))

    def finalize_run(self, predict_student: PredictFunction | None = None) -> FinalMetrics:
        """Stores the last snapshot with its images, and evaluates the last student.

        `predict_student` runs the student's file, if that differs from the network in torch.
        """
        inputs = self._inputs
        self._predict_student = predict_student or self._predict_student
        sample = self._pool.sample_for_display(inputs.final_sample_count)
        images, logits = sample.images, self._get_logits(sample)
        snapshot = create_snapshot(images, logits, _MAX_FINAL_CLASSES)
        self._write_snapshot_files(snapshot)
        event = self._append_event()
        if not (real_image_count := self._pool.training.count_images(ImageOrigin.REAL)):
            write_arrays(self.run, Samples(images=images, labels=logits.argmax(axis=1)))

        evaluation = synthetic_agreement = agreement_estimate = None
        if inputs.teacher_evaluation:
            try:
                predictions = evaluate_student(self._predict_student, inputs.teacher_evaluation)
            except DaflError, OSError:
                pass  # the dataset was moved during training; the student is kept, unscored
            else:
                write_arrays(self.run, predictions)
                evaluation = create_evaluation(predictions.student, inputs.teacher_evaluation)
                # Its warnings are in the profile already.
                self.run.append_evaluation(copy.replace(evaluation, is_own=True, warnings=[]))
        if evaluation is None or not self.run.is_conclusive(evaluation):
            synthetic_agreement = self._measure_synthetic_agreement()
            agreement_estimate = event.agreement_estimate or self._estimate_agreement()
        return FinalMetrics(
            accuracy=evaluation.accuracy if evaluation else None,
            agreement=evaluation.agreement if evaluation else None,
            effective_classes=metrics.compute_effective_classes(snapshot.counts),
            # A multi-label teacher's highest output need not be evenly distributed.
            collapsed=metrics.is_collapsed(snapshot.counts) and not inputs.metadata.multi_label,
            real_image_count=real_image_count,
            synthetic_agreement=synthetic_agreement,
            agreement_estimate=agreement_estimate,
        )

    def write_representation_analysis(self) -> None:
        """Stores the filter matches and activations that the pages display."""
        # At the size of training, which may cost a third as much as the input's.
        _, *size = self._pool.crop_shape or self._inputs.metadata.input_shape
        affordable_count = max(_MIN_ANALYZED_IMAGES, _MAX_ANALYZED_PIXELS // math.prod(size))
        image_count = min(_MAX_ANALYZED_IMAGES, self._inputs.online_sample_count, affordable_count)
        real_images = None
        if evaluation := self._inputs.teacher_evaluation:
            real_images = np.random.default_rng(0).permutation(evaluation.online_images)
            real_images = resize_images(real_images[:image_count], *size)
        analysis, layer_comparisons = analyze_representations(
            # Channels are paired by their activations, which must lie on the same grid.
            restructure_model(self._inputs.teacher, self.student.resolution),
            self.student,
            self._initial_student,
            self._source.context.feature_hook_point,
            resize_images(self._pool.sample_for_display(image_count).images, *size),
            real_images,
        )
        for index, layer_comparison in enumerate(layer_comparisons):
            write_arrays(self.run, layer_comparison, index)
        write_arrays(self.run, analysis)

    def _has_new_images(self) -> bool:
        has_images = self._pool.training or self._pool.pending_batch
        return bool(has_images) and self.progress.stage in (Stage.SYNTHESIS, Stage.TRAINING)

    def _measure_synthetic_agreement(self) -> float | None:
        """In torch, as the images may be crops, which an ONNX file rejects.

        None for a resized student: generated images are far more sensitive to scale than real ones.
        """
        teacher = self._inputs.teacher
        if self.run.profile.is_student_teacher or self.student.resolution != teacher.resolution:
            return None
        count = min(MAX_SPLIT_SIZE, 2 * self._inputs.online_sample_count)
        self._source.fill_held_out_split(count)
        images = convert_to_uint8(self._pool.sample_held_out_images(count)).cpu().numpy()
        logits = create_torch_predictor(self.student)(images), self._predict_teacher(images)
        return compute_synthetic_agreement(*logits, multi_label=teacher.is_multi_label)

    def _estimate_agreement(self) -> AgreementEstimate | None:
        if (splits := self._image_splits) is None or self._is_student_provisional:
            return None
        if self._held_out_logits is None:
            self._held_out_logits = self._predict_teacher(splits.held_out)
        return estimate_from_logits(
            self._predict_student(splits.held_out),
            self._held_out_logits,
            splits.image_domain,
            self._inputs.metadata,
            is_from_scratch=self.run.is_from_scratch,
        )

    def _record_initial_student(self, student: Classifier, profile: RunProfile) -> RunProfile:
        self.student, self._initial_student = student, copy.deepcopy(student)
        self._predict_student = create_torch_predictor(student)
        if not profile.is_student_pending:
            self._save_student()
        return copy.replace(profile, initial_accuracy=self._evaluate_online_subset()[0])

    def _get_logits(self, sample: DisplayedImages) -> np.ndarray:
        return self._predict_teacher(sample.images) if sample.logits is None else sample.logits

    def _create_snapshot(self, sample: DisplayedImages) -> Snapshot:
        return create_snapshot(sample.images, self._get_logits(sample), _MAX_SNAPSHOT_CLASSES)

    def _schedule_after(self, start_time: float) -> float:
        """The training time at which the work since `start_time` may be repeated."""
        max_overhead = self.prepared.setup.recipe.trainer.max_snapshot_overhead
        return self.progress.seconds + (time.perf_counter() - start_time) / max_overhead

    def _write_newest_snapshot(self) -> None:
        if not self._source.config.uses_generator:
            return
        start_time = time.perf_counter()
        image_count = min(_NEWEST_IMAGE_COUNT, self._inputs.online_sample_count)
        snapshot = self._create_snapshot(self._pool.get_newest_images(image_count))
        write_arrays(self.run, NewestSnapshot(**asdict(snapshot)))
        self._next_newest_seconds = self._schedule_after(start_time)

    def _write_snapshot_files(self, snapshot: Snapshot) -> None:
        if self.progress.step:
            self._save_student()
        write_arrays(self.run, snapshot, self._event_count)

    def _append_event(self) -> Event:
        """Follows the snapshot's files, so that a reader that sees the event finds them."""
        accuracy, class_accuracy = self._evaluate_online_subset()
        event = Event(
            step=self.progress.step,
            seconds=self.progress.seconds,
            losses=self.progress.losses,
            accuracy=accuracy,
            class_accuracy=class_accuracy,
            agreement_estimate=self._estimate_agreement() if accuracy is None else None,
        )
        self.run.append_event(event)
        self._event_count, self._last_event_progress = self._event_count + 1, self.progress
        return event

    def _save_student(self) -> None:
        arch, construction = describe_student(
            self._inputs.teacher, self._inputs.metadata, self.run.config.student, self.student
        )
        metadata = copy.replace(self._inputs.metadata, arch=arch)
        content = serialize_weights(self.student.network, metadata, construction)
        self.run.write_model_file(ModelFile.STUDENT_WEIGHTS, content)

    def _evaluate_online_subset(self) -> tuple[float | None, list[float | None] | None]:
        """The student's accuracy, and its accuracy for each class if there are few."""
        evaluation = self._inputs.teacher_evaluation
        if evaluation is None or self._is_student_provisional:
            return None, None
        logits = self._predict_student(evaluation.online_images)
        class_accuracy = None
        if self._inputs.metadata.class_count <= _MAX_FINAL_CLASSES:
            values = evaluation.compute_online_class_accuracy(logits).tolist()
            class_accuracy = [None if math.isnan(value) else round(value, 4) for value in values]
        return evaluation.compute_online_accuracy(logits), class_accuracy
