from types import SimpleNamespace

from dafl_core.training import budget
from dafl_core.training.budget import TrainingBudget


def test_slow_setup_is_not_counted_as_a_slow_step(monkeypatch):
    timestamps = iter([1.0, 8.0, 8.1, 10.95])
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=timestamps.__next__))
    time_budget = TrainingBudget(max_seconds=10)
    with time_budget.run_timer():
        assert [time_budget.is_exhausted(step) for step in (1, 2)] == [False, False]
    assert time_budget.is_exhausted(3)


def test_step_budget_ends_at_exactly_max_steps():
    for max_steps in range(1, 60):
        step_budget = TrainingBudget(max_steps=max_steps)
        results = [step_budget.is_exhausted(step + 1) for step in range(max_steps)]
        assert results == [False] * (max_steps - 1) + [True]
