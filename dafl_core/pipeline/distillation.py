"""Builds a run's trainer, and estimates the run's cost."""

import copy
from dataclasses import dataclass
from functools import cache

import torch

from dafl_core.compression.student_factory import is_half
from dafl_core.config import budgets
from dafl_core.config.limits import HALF_FLOP_RATIO
from dafl_core.config.run_config import RunConfig
from dafl_core.deployment.interface import FileInterface
from dafl_core.deployment.latency import measure_latencies
from dafl_core.deployment.original_file import list_size_warnings
from dafl_core.errors import DaflError, Message, attribute_errors_to
from dafl_core.evaluation.evaluator import TeacherEvaluation
from dafl_core.exporters.graph_export import GraphExporter, check_exportable
from dafl_core.models.classifier import Classifier
from dafl_core.models.device import describe_hardware
from dafl_core.models.profiling import profile_model
from dafl_core.models.restructuring import has_teacher_weights
from dafl_core.pipeline.inputs import RunInputs, load_run_inputs
from dafl_core.pipeline.student_search import StudentSearch
from dafl_core.pipeline.teacher_interface import describe_interface
from dafl_core.storage.file_warnings import describe_missing_outputs
from dafl_core.storage.run import Run
from dafl_core.storage.schema import LatencySetting, RunEstimate
from dafl_core.storage.store import RunStore
from dafl_core.training.trainer import DistillationTrainer
from dafl_core.training.trainer_factory import create_trainer, list_unused_components


@dataclass(frozen=True)
class PreparedRun:
    inputs: RunInputs
    trainer: DistillationTrainer
    estimate: RunEstimate
    search: StudentSearch | None  # if --speedup or --max-drop chooses the student
    interface: FileInterface
    teacher_graph: bytes | None  # if it has been exported already


def prepare_run(
    store: RunStore,
    config: RunConfig,
    parent: Run | None = None,
    teacher_evaluation: TeacherEvaluation | None = None,
) -> PreparedRun:
    """Validates all input and creates the student. Writes nothing to a run."""
    inputs = load_run_inputs(store, config, parent, teacher_evaluation)
    teacher, metadata = inputs.teacher, inputs.metadata
    if inputs.resumed_student and has_teacher_weights(inputs.resumed_student, teacher):
        raise DaflError(
            "This run's student has the teacher's own weights, so there is nothing to train. "
            "For a faster student, start a new run."
        )
    interface, teacher_graph, student_warnings = _prepare_interface(inputs, config, parent)
    searches = config.searches_student and parent is None
    get_search = cache(lambda: StudentSearch(teacher, config, interface, teacher_graph))
    with attribute_errors_to("student"):
        trainer = create_trainer(
            teacher,
            metadata,
            config,
            images=inputs.training_images,
            labels=inputs.training_labels,
            resumed_student=inputs.resumed_student,
            is_resumed_from_scratch=bool(parent and parent.is_from_scratch),
            create_search=get_search if searches else None,
        )
    unused = set(config.without or ()) & list_unused_components(trainer, metadata, config)
    if unused and parent is None:
        raise DaflError(
            t"--without: this run does not use {', '.join(sorted(unused))}, so leaving it out "
            t"would change nothing."
        )
    if config.uses_custom_factory:
        student_warnings += check_exportable(trainer.student, metadata)
    estimate = copy.replace(
        _estimate_run(config, inputs, trainer),
        precision=config.precision or (parent.estimate.precision if parent else "float32"),
        student_warnings=student_warnings,
    )
    search = get_search() if searches else None
    teacher_graph = search.teacher_graph if search else teacher_graph
    return PreparedRun(inputs, trainer, estimate, search, interface, teacher_graph)


def measure_planned_latencies(prepared: PreparedRun, config: RunConfig) -> RunEstimate:
    """The estimate with float32 latencies, or with a warning if a graph cannot be exported."""
    interface, estimate = prepared.interface, prepared.estimate

    def export_model(model: Classifier) -> bytes:
        return interface.create_file(GraphExporter(model, interface.metadata).export_onnx())

    try:
        files = [
            interface.original_file or export_model(prepared.inputs.teacher),
            export_model(prepared.trainer.student),
        ]
    except DaflError as error:
        warnings = list(dict.fromkeys([*estimate.student_warnings, error.message]))
        return copy.replace(estimate, student_warnings=warnings)
    setting = LatencySetting.from_config(config)
    latencies = measure_latencies(files, setting, input_shape=interface.metadata.input_shape)
    return estimate.with_measurements(setting, files, latencies)


def set_thread_count(thread_count: int) -> None:
    torch.set_num_threads(thread_count)


def _prepare_interface(
    inputs: RunInputs, config: RunConfig, parent: Run | None
) -> tuple[FileInterface, bytes | None, list[Message]]:
    """The warnings say in what the student's file will differ from an ONNX teacher's."""
    try:
        interface, teacher_graph = describe_interface(
            inputs.teacher, inputs.metadata, config, parent
        )
    except DaflError as error:
        warning = Message(
            t"{error.message} The student's file will therefore take pixels from 0 to 1 and "
            t"return logits, and cannot replace yours."
        )
        return FileInterface(inputs.metadata, None), None, [warning]
    warnings = list_size_warnings(interface, teacher_graph) if teacher_graph else []
    is_replacement = interface.original_file and not config.keeps_teacher
    if is_replacement and (names := interface.list_teacher_only_outputs()):
        warnings.append(describe_missing_outputs(names))
    return interface, teacher_graph, warnings


def _estimate_run(
    config: RunConfig, inputs: RunInputs, trainer: DistillationTrainer
) -> RunEstimate:
    """Also sizes the trainer's budget, if the config leaves that to the measured step."""
    step_seconds = trainer.measure_step_seconds()
    budget, setup_seconds = trainer.budget, trainer.budget.seconds
    # The mean cost of a step, including its share of the warmup.
    step_cost = step_seconds / (1 - trainer.source.warmup_fraction)
    if budgets.needs_sized_budget(config):
        budget.max_seconds = budgets.compute_default_seconds(setup_seconds, step_cost)
    remaining_seconds = max(0, (budget.max_seconds or 0) - setup_seconds)
    expected_steps = config.steps or max(1, int(remaining_seconds / step_cost))
    is_calibrated = trainer.is_student_provisional and trainer.source.warmup_fraction
    min_steps = budgets.MIN_CALIBRATED_STEPS if is_calibrated else budgets.MIN_USEFUL_STEPS
    min_steps = 0 if config.keeps_teacher else min_steps
    suggested_seconds = budgets.compute_suggested_seconds(setup_seconds, step_cost, min_steps)
    evaluation = inputs.teacher_evaluation
    teacher_profile, student_profile = map(profile_model, (inputs.teacher, trainer.student))
    flop_ratio, notes = student_profile.flops / max(teacher_profile.flops, 1), inputs.teacher.notes
    is_half_student = is_half(config.student, inputs.metadata) and not config.searches_student
    if is_half_student and flop_ratio > HALF_FLOP_RATIO:
        notes = [
            *notes,
            Message(
                t"The student has {flop_ratio:.0%} of the teacher's FLOPs, more than the usual "
                t"{HALF_FLOP_RATIO:.0%}: the widths of the costliest layers are fixed by the "
                t"input, the output, attention or constants in `forward`."
            ),
        ]
    return RunEstimate(
        arch=inputs.metadata.arch,
        teacher=teacher_profile,
        student=student_profile,
        is_student_pending=config.searches_student and trainer.is_student_provisional,
        is_student_teacher=config.keeps_teacher
        or (config.searches_student and trainer.is_student_provisional),
        recipe=trainer.describe_recipe(),
        init=trainer.init,
        device=inputs.teacher.device.type,
        hardware=describe_hardware(inputs.teacher.device),
        step_seconds=step_seconds,
        expected_steps=expected_steps,
        suggested_seconds=suggested_seconds if expected_steps < min_steps else None,
        min_useful_steps=min_steps,
        budget_seconds=budget.max_seconds,
        warnings=inputs.warnings,
        notes=notes,
        eval_name=evaluation.dataset.name if evaluation else None,
        eval_size=evaluation.dataset.size if evaluation else None,
        live_eval_size=len(evaluation.online_images) if evaluation else None,
        teacher_accuracy=evaluation.teacher_accuracy if evaluation else None,
        live_teacher_accuracy=evaluation.online_teacher_accuracy if evaluation else None,
    )
