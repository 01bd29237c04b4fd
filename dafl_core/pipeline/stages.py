"""The five stages of a run: synthesis, sensitivity, search, training and export."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from dafl_core.errors import NonFiniteLossError
from dafl_core.models.classifier import Classifier
from dafl_core.pipeline.export_stage import export_candidate
from dafl_core.pipeline.recorder import RunRecorder
from dafl_core.pipeline.run_setup import RunSetup
from dafl_core.search.constraints import Constraint, select_candidate
from dafl_core.search.frontier import search_frontier
from dafl_core.search.search_space import create_latency_space, create_size_space
from dafl_core.search.sensitivity import LOOP_COUNT, Sensitivity, measure_sensitivity
from dafl_core.search.timing import MAX_STEP_COUNT, PrecisionProfile
from dafl_core.storage.schema import CandidateSpec, Frontier, Stage
from dafl_core.synthesis.image_pool import ImagePool, get_stored_count
from dafl_core.training.monitor import StageAborted, StageMonitor
from dafl_core.training.synthesis_stage import synthesize_images
from dafl_core.training.trainer import DistillationTrainer


def run_stages(recorder: RunRecorder, monitor: StageMonitor, *, is_trial: bool) -> None:
    failure = None
    try:
        distill_student(recorder.prepared.setup, monitor, recorder.record_selection)
    except NonFiniteLossError as error:  # the last finite student is exported
        failure = error.message
    export_candidate(recorder, monitor, failure, is_trial=is_trial)


def distill_student(
    setup: RunSetup,
    monitor: StageMonitor,
    on_selected: Callable[[Classifier, Frontier], None] = lambda *_: None,
) -> Classifier:
    """The stages that the budget covers. They need no run directory."""
    student, frontier = setup.student, Frontier()
    with setup.budget.run_timer():
        pool = synthesize_images(setup.source, setup.recipe.search, monitor)
        if setup.constraint:
            with suppress(StageAborted):  # a stopped search for latency keeps the teacher
                sensitivity = _measure_sensitivity(setup, pool, monitor)
                frontier = _search_frontier(setup, setup.constraint, sensitivity, monitor)
            if frontier.selected:
                student = sensitivity.create_student(frontier.selected)
            with setup.budget.run_timer(is_running=False):
                on_selected(student, frontier)
        DistillationTrainer(student, setup.source, setup.recipe, setup.budget).train(monitor)
    return student


def _measure_sensitivity(setup: RunSetup, pool: ImagePool, monitor: StageMonitor) -> Sensitivity:
    monitor.start_stage(Stage.SENSITIVITY, 1 + LOOP_COUNT, aborts=setup.timer is not None)
    monitor.advance()
    space = create_size_space(setup.plan) if setup.plan else create_latency_space(setup.teacher)
    return measure_sensitivity(setup.teacher, pool, space, setup.recipe.search, monitor.track)


def _search_frontier(
    setup: RunSetup, constraint: Constraint, sensitivity: Sensitivity, monitor: StageMonitor
) -> Frontier:
    monitor.start_stage(Stage.SEARCH, 1 + MAX_STEP_COUNT, aborts=setup.timer is not None)
    monitor.advance()
    pool, precisions = setup.source.pool, {setup.precision: PrecisionProfile()}
    if timer := setup.timer and replace(setup.timer, on_step=monitor.advance):
        setup.source.fill_held_out_split(get_stored_count(setup.teacher.input_shape))
        precisions = timer.profile_precisions(pool)

    def measure_ratio(spec: CandidateSpec) -> float:
        assert timer is not None
        return timer.measure_latency_ratio(sensitivity.create_student(spec), spec.precision, pool)

    points = search_frontier(sensitivity, precisions, setup.recipe.search)
    return select_candidate(points, constraint, measure_ratio)
