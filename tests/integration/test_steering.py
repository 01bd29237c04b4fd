"""Loss weights, pause and single steps reach a run in training."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dafl_core.config.run_config import RunConfig
from dafl_core.evaluation.metrics import compute_effective_classes
from dafl_core.jobs.run_job import RunRequest, execute_run
from dafl_core.storage.arrays import NewestSnapshot, read_arrays
from dafl_core.storage.control import request_step, update_control
from dafl_core.storage.schema import LossWeights, State
from tests.helpers.processes import wait_until, wait_until_inactive


@pytest.fixture
def active_run(store):
    config = RunConfig(recipe="dafl", seconds=600)
    run = store.create_run(config)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(execute_run, store, RunRequest(config=config, queued_run=run))
        try:
            wait_until(run.read_events)
            yield run
        finally:
            run.request_stop()


def test_beta_collapses_and_restores_the_newest_images(active_run):
    def measure_classes(beta, first_step):
        """The mean of three snapshots, from `first_step` steps after the change to `beta`."""
        if beta is not None:
            update_control(active_run, weights=LossWeights(1, 0.1, beta))
            wait_until(lambda: active_run.get_current_weights().beta == beta)
            first_step += active_run.read_weight_changes()[-1].step
        counts = []
        for step in range(first_step, first_step + 90, 30):
            wait_until(lambda step=step: active_run.status.progress.step >= step)
            counts.append(compute_effective_classes(read_arrays(active_run, NewestSnapshot).counts))
        return sum(counts) / len(counts)

    assert measure_classes(None, 90) > 7
    assert measure_classes(0, 120) < 5.5
    assert measure_classes(5, 100) > 7

    changes = active_run.read_weight_changes()
    assert [change.weights.beta for change in changes] == [0, 5]
    assert {change.step for change in changes} <= {event.step for event in active_run.read_events()}


def test_paused_run_advances_only_by_single_steps_and_can_be_stopped(active_run):
    update_control(active_run, is_paused=True)
    wait_until(lambda: active_run.status.progress.is_paused)
    paused = active_run.status.progress
    interval = active_run.config.requested_recipe.source.update_interval
    request_step(active_run)
    request_step(active_run)
    wait_until(
        lambda: (progress := active_run.status.progress).is_paused and progress.step > paused.step
    )
    wait_until(lambda: active_run.read_events()[-1].step >= paused.step + 2 * interval)
    assert active_run.status.progress.step == paused.step + 2 * interval

    update_control(active_run, is_paused=False)
    wait_until(lambda: active_run.status.progress.step > paused.step + 2 * interval)
    update_control(active_run, is_paused=True)
    wait_until(lambda: active_run.status.progress.is_paused)
    active_run.request_stop()
    status = wait_until_inactive(active_run)
    assert (status.state, status.progress.is_paused) == (State.STOPPED, False)
