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
from dafl_core.config.recipes import GuidedSourceConfig
from dafl_core.data.preprocessing import resize_images
from dafl_core.deployment.agreement import estimate_from_logits
from dafl_core.errors import DaflError
from dafl_core.evaluation import metrics
from dafl_core.evaluation.class_statistics import create_snapshot
from dafl_core.evaluation.evaluator import PredictFunction, create_evaluation, evaluate_student
from dafl_core.models.checkpoints import serialize_weights
from dafl_core.models.classifier import Classifier
from dafl_core.models.cuda_graphs import pop_fallback_notes
from dafl_core.models.inference import create_torch_predictor
from dafl_core.models.profiling import is_large_model, profile_model
from dafl_core.models.restructuring import has_teacher_weights, restructure_model
from dafl_core.pipeline.distillation import PreparedRun
from dafl_core.pipeline.probe_images import learn_probe_images, sample_probe_images
from dafl_core.pipeline.synthetic_agreement import measure_synthetic_agreement
from dafl_core.storage.arrays import (
    NewestSnapshot,
    ProbeImages,
    Samples,
    SelectionImages,
    Snapshot,
    read_optional_arrays,
    write_arrays,
)
from dafl_core.storage.run import PHOTOGRAPH_RUNS, ModelFile, Run
from dafl_core.storage.schema import (
    AgreementEstimate,
    Event,
    FinalMetrics,
    GraphVariant,
    Progress,
    RunEstimate,
    State,
    Status,
)
from dafl_core.synthesis.replay_buffer import DisplayedImages

_LIBRARIES = ("torch", "torchvision", "torch-pruning", "numpy", "onnx")
_MAX_SNAPSHOT_CLASSES, _MAX_FINAL_CLASSES = 20, 100
_MIN_ANALYZED_IMAGES, _MAX_ANALYZED_IMAGES, _MAX_ANALYZED_PIXELS = 16, 256, 2**18
_NEWEST_IMAGE_COUNT = 384
# The interval between snapshots, as a fraction of the elapsed time; their count is logarithmic.
_SNAPSHOT_INTERVAL_FRACTION = 0.07
# The time spent on each kind of snapshot, as a fraction of the training time. A large teacher's
# run is long, and its images change slowly.
_MAX_OVERHEAD, _MAX_LARGE_TEACHER_OVERHEAD = 0.1, 0.005


class RunRecorder:
    _initial_student: Classifier
    _predict_student: PredictFunction

    def __init__(self, run: Run, prepared: PreparedRun) -> None:
        """Stores the initial models and marks `run` as started."""
        self._run, self._inputs, self._trainer = run, prepared.inputs, prepared.trainer
        self._search = prepared.search
        pop_fallback_notes()  # those of an earlier run in this process
        self._predict_teacher = create_torch_predictor(self._inputs.teacher)
        self._event_count, self._last_event_progress = 0, Progress()
        self._next_snapshot_seconds = self._next_newest_seconds = 0.0
        self.progress = Progress()
        # Those of the teacher's recorded run give an estimate from the first step of any recipe.
        recorded_run = PHOTOGRAPH_RUNS.get(run.config.teacher)
        self._probe_images = (
            read_optional_arrays(recorded_run, ProbeImages) if recorded_run else None
        )
        self._probe_logits: np.ndarray | None = None
        is_large = is_large_model(self._inputs.teacher)
        self._max_overhead = _MAX_LARGE_TEACHER_OVERHEAD if is_large else _MAX_OVERHEAD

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
            self._record_initial_student(prepared.estimate),
            {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        )

    def record_progress(self, progress: Progress) -> None:
        # A report may cover no generator update, so each loss keeps its latest value.
        self.progress = copy.replace(progress, losses=self.progress.losses | progress.losses)
        if self._student is not self._trainer.student:
            estimate = self._describe_student(self._search.precision if self._search else None)
            self._run.set_estimate(self._record_initial_student(estimate))
            self._next_snapshot_seconds = 0
        if progress.seconds >= self._next_snapshot_seconds or progress.is_selecting:
            self.write_snapshot()
        elif progress.seconds >= self._next_newest_seconds:
            self._write_newest_snapshot()
        self.write_status()

    def write_status(self, *, is_paused: bool = False) -> None:
        progress = copy.replace(self.progress, is_paused=is_paused)
        self._run.set_status(Status(state=State.RUNNING, progress=progress))

    def write_snapshot(self) -> None:
        """Adds an event for the current progress, unless there is one or it may have no image."""
        progress = self.progress
        if self._last_event_progress is progress or not progress.seconds or progress.is_selecting:
            return
        self._write_newest_snapshot()
        start_time = time.perf_counter()
        images = self._sample_images(self._inputs.online_sample_count)
        self._write_snapshot_files(self._create_snapshot(images))
        next_seconds = self._schedule_after(start_time)
        self._append_event()
        self._next_snapshot_seconds = max(
            next_seconds,
            (1 + _SNAPSHOT_INTERVAL_FRACTION) * self.progress.seconds,
            self.progress.seconds + (time.perf_counter() - start_time) / _MAX_OVERHEAD,
        )

    def write_probe_images(self, *, is_required: bool) -> None:
        """`fast` has them at no cost. For another recipe, they are learned if `is_required`."""
        source, inputs = self._trainer.source, self._inputs
        if self._probe_images is None:
            if isinstance(source.config, GuidedSourceConfig):
                self._probe_images = sample_probe_images(source)
            elif is_required:
                self._probe_images = learn_probe_images(inputs.teacher, inputs.metadata)
        if self._probe_images and self._search and self._search.calibration_images is not None:
            # The exported file is then quantized exactly as the one that the search timed.
            calibration = self._search.calibration_images
            self._probe_images = copy.replace(self._probe_images, calibration=calibration)
        if self._probe_images:
            write_arrays(self._run, self._probe_images)

    def write_device_notes(self) -> None:
        if notes := pop_fallback_notes():
            estimate = self._run.estimate
            self._run.set_estimate(copy.replace(estimate, notes=estimate.notes + notes))

    def replace_student(self, variant: GraphVariant) -> None:
        """The network that `variant` was derived from becomes the student, at its resolution."""
        model = self._inputs.teacher if variant.model == "teacher" else self._trainer.student
        self._trainer.student = restructure_model(model, variant.resolution).requires_grad_()
        initial_student = self._initial_student
        estimate = self._describe_student(variant.precision)
        self._record_initial_student(estimate)
        if variant.model == "student":
            self._initial_student = restructure_model(initial_student, variant.resolution)
        self._run.set_estimate(estimate)

    def finalize_run(self, predict_student: PredictFunction | None = None) -> FinalMetrics:
        """Stores the last snapshot with its images, and evaluates the last student.

        `predict_student` runs the student's file, if that differs from the network in torch.
        """
        inputs = self._inputs
        self._predict_student = predict_student or self._predict_student
        sample = self._sample_images(inputs.final_sample_count)
        images, logits = sample.images, self._get_logits(sample)
        snapshot = create_snapshot(images, logits, _MAX_FINAL_CLASSES)
        self._write_snapshot_files(snapshot)
        event = self._append_event()
        if inputs.training_images is None:
            write_arrays(self._run, Samples(images=images, labels=logits.argmax(axis=1)))

        evaluation = synthetic_agreement = agreement_estimate = None
        if inputs.teacher_evaluation:
            try:
                predictions = evaluate_student(self._predict_student, inputs.teacher_evaluation)
            except DaflError, OSError:
                pass  # the dataset was moved during training; the student is kept, unscored
            else:
                write_arrays(self._run, predictions)
                evaluation = create_evaluation(predictions.student, inputs.teacher_evaluation)
                # Its warnings are in the estimate already.
                self._run.append_evaluation(copy.replace(evaluation, is_own=True, warnings=[]))
        if evaluation is None or not self._run.is_conclusive(evaluation):
            if not self._run.estimate.is_student_teacher:
                image_count = 2 * inputs.online_sample_count
                synthetic_agreement = measure_synthetic_agreement(self._trainer, image_count)
            agreement_estimate = event.agreement_estimate or self._estimate_agreement()
        return FinalMetrics(
            accuracy=evaluation.accuracy if evaluation else None,
            agreement=evaluation.agreement if evaluation else None,
            effective_classes=metrics.compute_effective_classes(snapshot.counts),
            # A multi-label teacher's highest output need not be evenly distributed.
            collapsed=metrics.is_collapsed(snapshot.counts) and not inputs.metadata.multi_label,
            real_image_count=0 if inputs.training_images is None else len(inputs.training_images),
            synthetic_agreement=synthetic_agreement,
            agreement_estimate=agreement_estimate,
        )

    def write_representation_analysis(self) -> None:
        """Stores the filter matches and activations that the pages display."""
        # At the size of training, which may cost a third as much as the input's.
        _, *size = self._trainer.source.context.frame_shape or self._inputs.metadata.input_shape
        affordable_count = max(_MIN_ANALYZED_IMAGES, _MAX_ANALYZED_PIXELS // math.prod(size))
        image_count = min(_MAX_ANALYZED_IMAGES, self._inputs.online_sample_count, affordable_count)
        real_images = None
        if evaluation := self._inputs.teacher_evaluation:
            real_images = np.random.default_rng(0).permutation(evaluation.online_images)
            real_images = resize_images(real_images[:image_count], *size)
        analysis, layer_comparisons = analyze_representations(
            # Channels are paired by their activations, which must lie on the same grid.
            restructure_model(self._inputs.teacher, self._trainer.student.resolution),
            self._trainer.student,
            self._initial_student,
            self._trainer.feature_hook_point,
            resize_images(self._sample_images(image_count).images, *size),
            real_images,
        )
        for index, layer_comparison in enumerate(layer_comparisons):
            write_arrays(self._run, layer_comparison, index)
        write_arrays(self._run, analysis)

    def _describe_student(self, precision: str | None) -> RunEstimate:
        estimate = self._run.estimate
        return copy.replace(
            estimate,
            student=profile_model(self._trainer.student),
            precision=precision or estimate.precision,
            is_student_pending=False,
            is_student_teacher=has_teacher_weights(self._trainer.student, self._inputs.teacher),
        )

    def _estimate_agreement(self) -> AgreementEstimate | None:
        if (images := self._probe_images) is None or self._trainer.is_student_provisional:
            return None
        if self._probe_logits is None:
            self._probe_logits = self._predict_teacher(images.held_out)
        return estimate_from_logits(
            self._predict_student(images.held_out),
            self._probe_logits,
            images,
            self._inputs.metadata,
            is_from_scratch=self._run.is_from_scratch,
        )

    def _record_initial_student(self, estimate: RunEstimate) -> RunEstimate:
        self._student = self._trainer.student
        self._predict_student = create_torch_predictor(self._student)
        self._initial_student = copy.deepcopy(self._student)
        if not estimate.is_student_pending:
            self._save_student()
        return copy.replace(estimate, initial_accuracy=self._evaluate_online_subset()[0])

    def _sample_images(self, max_count: int) -> DisplayedImages:
        source = self._trainer.source
        if not source.replay_buffer:  # the first batch is still being optimized
            return source.get_newest_images(max_count)
        return source.replay_buffer.sample_for_display(max_count)

    def _get_logits(self, sample: DisplayedImages) -> np.ndarray:
        return self._predict_teacher(sample.images) if sample.logits is None else sample.logits

    def _create_snapshot(self, sample: DisplayedImages) -> Snapshot:
        return create_snapshot(sample.images, self._get_logits(sample), _MAX_SNAPSHOT_CLASSES)

    def _schedule_after(self, start_time: float) -> float:
        """The training time at which the work since `start_time` may be repeated."""
        return self.progress.seconds + (time.perf_counter() - start_time) / self._max_overhead

    def _write_newest_snapshot(self) -> None:
        if not self._trainer.source.config.uses_generator:
            return
        start_time = time.perf_counter()
        image_count = min(_NEWEST_IMAGE_COUNT, self._inputs.online_sample_count)
        snapshot = self._create_snapshot(self._trainer.source.get_newest_images(image_count))
        write_arrays(self._run, NewestSnapshot(**asdict(snapshot)))
        self._next_newest_seconds = self._schedule_after(start_time)

    def _write_snapshot_files(self, snapshot: Snapshot) -> None:
        if self.progress.step:
            self._save_student()
        write_arrays(self._run, snapshot, self._event_count)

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
        self._run.append_event(event)
        self._event_count, self._last_event_progress = self._event_count + 1, self.progress
        return event

    def _save_student(self) -> None:
        arch, construction = describe_student(
            self._inputs.teacher,
            self._inputs.metadata,
            self._run.config.student,
            self._trainer.student,
        )
        metadata = copy.replace(self._inputs.metadata, arch=arch)
        content = serialize_weights(self._trainer.student.network, metadata, construction)
        self._run.write_model_file(ModelFile.STUDENT_WEIGHTS, content)

    def _evaluate_online_subset(self) -> tuple[float | None, list[float | None] | None]:
        """The student's accuracy, and its accuracy for each class if there are few."""
        evaluation = self._inputs.teacher_evaluation
        if evaluation is None or self._trainer.is_student_provisional:
            return None, None
        logits = self._predict_student(evaluation.online_images)
        class_accuracy = None
        if self._inputs.metadata.class_count <= _MAX_FINAL_CLASSES:
            values = evaluation.compute_online_class_accuracy(logits).tolist()
            class_accuracy = [None if math.isnan(value) else round(value, 4) for value in values]
        return evaluation.compute_online_accuracy(logits), class_accuracy
