"""The changes of a run's loss weights during training."""

from collections.abc import Iterable

from markupsafe import Markup

from dafl_core.reporting import html
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.run import Run
from dafl_core.storage.schema import LossWeights, WeightChange

WEIGHT_NAMES = ("alpha", "beta", "onehot")


def format_weights(weights: LossWeights, translate: Translator) -> str:
    return ", ".join(
        f"{translate(f'weights.{name}')}={getattr(weights, name):g}" for name in WEIGHT_NAMES
    )


def format_weight_difference(before: LossWeights, after: LossWeights, translate: Translator) -> str:
    """Such as `β 5 → 0`; empty if the weights are equal."""
    return ", ".join(
        f"{translate(f'weights.{name}')} {getattr(before, name):g} → {getattr(after, name):g}"
        for name in WEIGHT_NAMES
        if getattr(before, name) != getattr(after, name)
    )


def list_labeled_changes(run: Run, translate: Translator) -> list[tuple[WeightChange, str]]:
    """Each change with its difference. Those of one step, made during a pause, count as one."""
    config, labeled_changes = run.config, []
    weights = LossWeights(onehot=config.onehot, alpha=config.alpha, beta=config.beta)
    for change in {change.step: change for change in run.read_weight_changes()}.values():
        if label := format_weight_difference(weights, change.weights, translate):
            labeled_changes.append((change, label))
        weights = change.weights
    return labeled_changes


def format_step_labels(run: Run, steps: Iterable[int], translate: Translator) -> dict[int, str]:
    """A scrubber's label for each step, with the weight change that was made at that step."""
    changes = {change.step: label for change, label in list_labeled_changes(run, translate)}
    return {
        step: f"{step:,} ◆ {changes[step]}" if step in changes else f"{step:,}" for step in steps
    }


def build_weight_changes_panel(run: Run, translate: Translator) -> Markup:
    """Empty for a run without changes."""
    rows = [
        (f"{change.step:,}", f"{change.seconds:.1f}", label)
        for change, label in list_labeled_changes(run, translate)
    ]
    if not rows:
        return Markup()
    header = [translate(f"weights.{key}") for key in ("step", "seconds", "change")]
    return html.build_panel(translate("weights.title"), html.build_table(header, rows))
