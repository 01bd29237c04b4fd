"""One sentence on what the loss weights did, measured against the previous run."""

import math
from dataclasses import fields

from dafl_core.config.options import format_flag
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.weight_views import WEIGHT_NAMES
from dafl_core.storage.run import Run

# Step counts within this fraction of each other count as the same training length.
_STEP_TOLERANCE = 0.2
_IGNORED_FIELDS = {*WEIGHT_NAMES, "name", "seconds", "steps", "eval", "device"}


def format_weight_effects(run: Run, previous_run: Run | None, translate: Translator) -> str:
    """Empty unless both runs have a result. It names whatever else may explain the difference."""
    if not (previous_run and run.status.final_metrics and previous_run.status.final_metrics):
        return ""
    runs = previous_run, run
    clauses = []
    if all(item.config.requested_recipe.source.uses_generator for item in runs):
        clauses = _list_weight_clauses(runs, translate) or [translate("effect.same_weights")]
    before, after = (item.get_primary_evaluation() for item in runs)
    if (
        before
        and after
        and (before.eval_name, before.eval_size) == (after.eval_name, after.eval_size)
    ):
        clauses.append(translate("effect.accuracy", before=before.accuracy, after=after.accuracy))
    if not clauses:
        return ""
    if differences := _list_other_differences(runs, translate):
        return translate(
            "effect.confounded", clauses="; ".join(clauses), differences=", ".join(differences)
        )
    return translate("effect.sentence", clauses="; ".join(clauses))


def _list_weight_clauses(runs: tuple[Run, Run], translate: Translator) -> list[str]:
    weights = [run.get_current_weights() for run in runs]
    before, after = map(_measure_rewarded_quantities, runs)
    clauses = []
    for name in WEIGHT_NAMES:
        old, new = (getattr(item, name) for item in weights)
        if old != new:
            clauses.append(
                translate(
                    f"effect.{name}", old=old, new=new, before=before[name], after=after[name]
                )
            )
    return clauses


def _measure_rewarded_quantities(run: Run) -> dict[str, float]:
    """By weight name, the quantity that its loss rewards, at the end of the run."""
    status = run.status
    assert status.final_metrics is not None
    losses = status.progress.losses
    return {
        "alpha": -losses.get("activation", 0),
        "beta": status.final_metrics.effective_classes,
        # The one-hot loss is the mean of −log(the teacher's highest probability).
        "onehot": math.exp(-losses.get("onehot", 0)),
    }


def _list_other_differences(runs: tuple[Run, Run], translate: Translator) -> list[str]:
    before, after = (run.config for run in runs)
    names = [
        item.name
        for item in fields(before)
        if item.name not in _IGNORED_FIELDS
        and getattr(before, item.name) != getattr(after, item.name)
    ]
    differences = [translate.format_message(format_flag(name)) for name in names]
    step_counts = [sum(segment.steps for segment in run.list_history()) for run in runs]
    if not math.isclose(*step_counts, rel_tol=_STEP_TOLERANCE):
        differences.append(translate("effect.length"))
    if any(run.read_weight_changes() for run in runs):
        differences.append(translate("effect.steering"))
    return differences
