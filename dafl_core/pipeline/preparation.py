"""Validates a run before it exists, and measures what it will cost."""

from copy import replace
from dataclasses import dataclass

import torch

from dafl_core.compression.student_factory import is_half
from dafl_core.config import budgets
from dafl_core.config.limits import HALF_FLOP_RATIO
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError, Message, attribute_errors_to
from dafl_core.evaluation.evaluator import TeacherEvaluation
from dafl_core.models.classifier import Classifier
from dafl_core.models.device import describe_hardware
from dafl_core.models.profiling import profile_model
from dafl_core.models.restructuring import has_teacher_weights
from dafl_core.onnx_graphs.exporter import GraphExporter, check_exportable
from dafl_core.onnx_graphs.interface import FileInterface
from dafl_core.onnx_graphs.latency import measure_latencies
from dafl_core.onnx_graphs.original_file import list_size_warnings
from dafl_core.pipeline.inputs import RunInputs, load_run_inputs
from dafl_core.pipeline.recipe_resolution import encode_recipe
from dafl_core.pipeline.run_setup import RunSetup, create_setup, list_unused_components
from dafl_core.pipeline.teacher_interface import describe_interface
from dafl_core.search.timing import CandidateTimer
from dafl_core.storage.file_warnings import describe_missing_outputs
from dafl_core.storage.quality_warnings import MIN_SPEEDUP_RATIO
from dafl_core.storage.run import Run
from dafl_core.storage.schema import LatencySetting, RunProfile
from dafl_core.storage.store import RunStore
from dafl_core.training.step_timing import measure_step_seconds


@dataclass(frozen=True)
class PreparedRun:
    inputs: RunInputs
    setup: RunSetup
    profile: RunProfile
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
    with attribute_errors_to("student"):
        setup = create_setup(
            teacher,
            metadata,
            config,
            images=inputs.training_images,
            labels=inputs.training_labels,
            resumed_student=inputs.resumed_student,
            parent=parent,
        )
        if setup.constraint and config.searches_student:
            with setup.budget.run_timer():
                exporter = GraphExporter(teacher, metadata, interface.other_output_keys)
                teacher_graph = teacher_graph or exporter.export_onnx()
            timer = CandidateTimer(
                teacher=teacher,
                teacher_graph=teacher_graph,
                interface=interface,
                setting=LatencySetting.from_config(config),
                runtime=config.runtime,
                forced_precision=config.precision,
            )
            setup = replace(setup, timer=timer)
        profile = _profile_run(config, inputs, setup)
    unused = set(config.without or ()) & list_unused_components(setup)
    if unused and parent is None:
        raise DaflError(
            t"--without: this run does not use {', '.join(sorted(unused))}, so leaving it out "
            t"would change nothing."
        )
    if config.uses_custom_factory:
        student_warnings += check_exportable(setup.student, metadata)
    profile = replace(profile, student_warnings=student_warnings)
    return PreparedRun(inputs, setup, profile, interface, teacher_graph)


def check_speedup(prepared: PreparedRun, speedup: float) -> RunProfile:
    """The profile, with a warning if even the smallest candidate misses `speedup`."""
    profile, timer = prepared.profile, prepared.setup.timer
    if not timer or (max_speedup := timer.measure_max_speedup()) >= MIN_SPEEDUP_RATIO * speedup:
        return profile
    warning = Message(
        t"--speedup {speedup:g} cannot be reached on this machine. The fastest student is "
        t"about {max_speedup:.1f} times as fast as the teacher."
    )
    return replace(profile, student_warnings=[*profile.student_warnings, warning])


def measure_planned_latencies(prepared: PreparedRun, config: RunConfig) -> RunProfile:
    """The profile with float32 latencies, or with a warning if a graph cannot be exported."""
    interface, profile = prepared.interface, prepared.profile

    def export_model(model: Classifier) -> bytes:
        return interface.create_file(GraphExporter(model, interface.metadata).export_onnx())

    try:
        files = [
            interface.original_file or export_model(prepared.inputs.teacher),
            export_model(prepared.setup.student),
        ]
    except DaflError as error:
        warnings = list(dict.fromkeys([*profile.student_warnings, error.message]))
        return replace(profile, student_warnings=warnings)
    setting = LatencySetting.from_config(config)
    latencies = measure_latencies(files, setting, input_shape=interface.metadata.input_shape)
    return profile.with_measurements(setting, files, latencies)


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


def _profile_run(config: RunConfig, inputs: RunInputs, setup: RunSetup) -> RunProfile:
    """Also sizes the budget, if the config leaves that to the measured step."""
    step_seconds = measure_step_seconds(setup.student, setup.recipe, setup.source.context)
    budget, setup_seconds = setup.budget, setup.budget.seconds
    # The mean cost of a step, including its share of the warmup.
    warmup_fraction = setup.recipe.source.warmup_fraction
    step_cost = step_seconds / (1 - warmup_fraction or 1)
    if budgets.needs_sized_budget(config):
        budget.max_seconds = budgets.compute_default_seconds(setup_seconds, step_cost)
    remaining_seconds = max(0, (budget.max_seconds or 0) - setup_seconds)
    expected_steps = config.steps or max(1, int(remaining_seconds / step_cost))
    is_calibrated = setup.constraint and warmup_fraction
    min_steps = budgets.MIN_CALIBRATED_STEPS if is_calibrated else budgets.MIN_USEFUL_STEPS
    min_steps = 0 if config.keeps_teacher else min_steps
    suggested_seconds = budgets.compute_suggested_seconds(setup_seconds, step_cost, min_steps)
    evaluation = inputs.teacher_evaluation
    teacher_profile, student_profile = map(profile_model, (inputs.teacher, setup.student))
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
    return RunProfile(
        arch=inputs.metadata.arch,
        teacher=teacher_profile,
        student=student_profile,
        is_student_pending=setup.timer is not None,
        is_student_teacher=config.keeps_teacher or setup.timer is not None,
        precision=setup.precision,
        recipe=encode_recipe(setup.recipe),
        init=setup.recipe.trainer.init,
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
