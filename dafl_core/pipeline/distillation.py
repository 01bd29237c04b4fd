"""Builds a run's trainer, and estimates the run's cost."""

import copy
from dataclasses import dataclass
from functools import cache

import torch

from dafl_core.compression.student_factory import is_half
from dafl_core.config import budgets
from dafl_core.config.limits import HALF_FLOP_RATIO
from dafl_core.config.run_config import RunConfig
from dafl_core.deployment.latency import measure_latencies
from dafl_core.errors import DaflError, Message, attribute_errors_to
from dafl_core.evaluation.evaluator import TeacherEvaluation
from dafl_core.exporters.graph_export import GraphExporter, check_exportable
from dafl_core.models.device import describe_hardware
from dafl_core.models.profiling import profile_model
from dafl_core.pipeline.inputs import RunInputs, load_run_inputs
from dafl_core.pipeline.student_search import StudentSearch
from dafl_core.storage.run import Run
from dafl_core.storage.schema import LatencySetting, RunEstimate
from dafl_core.storage.store import RunStore
from dafl_core.training.trainer import DistillationTrainer
from dafl_core.training.trainer_factory import create_trainer


@dataclass(frozen=True)
class PreparedRun:
    inputs: RunInputs
    trainer: DistillationTrainer
    estimate: RunEstimate
    search: StudentSearch | None  # if --speedup or --max-drop chooses the student


def prepare_run(
    store: RunStore,
    config: RunConfig,
    parent: Run | None = None,
    teacher_evaluation: TeacherEvaluation | None = None,
) -> PreparedRun:
    """Validates all input and creates the student. Writes nothing to a run."""
    inputs = load_run_inputs(store, config, parent, teacher_evaluation)
    searches = config.searches_student and parent is None
    get_search = cache(lambda: StudentSearch(inputs.teacher, inputs.metadata, config))
    with attribute_errors_to("student"):
        trainer = create_trainer(
            inputs.teacher,
            inputs.metadata,
            config,
            images=inputs.training_images,
            labels=inputs.training_labels,
            resumed_student=inputs.resumed_student,
            create_search=get_search if searches else None,
        )
    precision = config.precision or (parent.estimate.precision if parent else "float32")
    estimate = copy.replace(_estimate_run(config, inputs, trainer), precision=precision)
    return PreparedRun(inputs, trainer, estimate, get_search() if searches else None)


def measure_planned_latencies(prepared: PreparedRun, config: RunConfig) -> RunEstimate:
    """The estimate with float32 latencies. It is unchanged if a graph cannot be exported."""
    models = prepared.inputs.teacher, prepared.trainer.student
    try:
        graphs = [GraphExporter(model, prepared.inputs.metadata).export_onnx() for model in models]
    except DaflError:
        return prepared.estimate
    setting = LatencySetting.from_config(config)
    return prepared.estimate.with_latencies(setting, *measure_latencies(graphs, setting))


def set_thread_count(thread_count: int) -> None:
    torch.set_num_threads(thread_count)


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
    suggested_seconds = budgets.compute_suggested_seconds(setup_seconds, step_cost, min_steps)
    export_warnings = []
    if config.uses_custom_factory:
        export_warnings = check_exportable(trainer.student, inputs.metadata)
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
        init=trainer.init,
        device=inputs.teacher.device.type,
        hardware=describe_hardware(inputs.teacher.device),
        step_seconds=step_seconds,
        expected_steps=expected_steps,
        suggested_seconds=suggested_seconds if expected_steps < min_steps else None,
        min_useful_steps=min_steps,
        budget_seconds=budget.max_seconds,
        warnings=inputs.warnings + export_warnings,
        notes=notes,
        eval_name=evaluation.dataset.name if evaluation else None,
        eval_size=evaluation.dataset.size if evaluation else None,
        online_eval_size=len(evaluation.online_images) if evaluation else None,
        teacher_accuracy=evaluation.teacher_accuracy if evaluation else None,
        online_teacher_accuracy=evaluation.online_teacher_accuracy if evaluation else None,
    )
