"""What an experiment shows, in sentences that are computed from its results."""

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.metadata import ImageDomain
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.published import PUBLISHED_ACCURACIES, PUBLISHED_STEP_COUNT
from dafl_core.reporting.sweep_charts import format_variant_label
from dafl_core.storage.sweep_results import SweepResults

_MIN_REPORTED_DIFFERENCE = 0.01  # from a published accuracy
_MAX_LISTED_VARIANT_COUNT = 3


def describe_findings(results: SweepResults, translate: Translator) -> str:
    """Empty while the variants that a sentence needs have not finished."""
    describe = {
        "comparison": _describe_comparison,
        "losses": _describe_losses,
        "ingredients": _describe_ingredients,
        "compression": _describe_compression,
    }[results.kind]
    return " ".join(describe(results, translate))


def _describe_comparison(results: SweepResults, translate: Translator) -> list[str]:
    rows, sentences = results.rows, []
    if {"dafl", "noise"} <= rows.keys():
        sentences.append(
            translate("finding.dafl_and_noise", dafl=rows["dafl"].mean, noise=rows["noise"].mean)
        )
    published = PUBLISHED_ACCURACIES.get((results.kind, results.teacher), {})
    differences = {name: rows[name].mean - published[name] for name in rows if name in published}
    if differences:
        large_differences = {
            name: difference
            for name, difference in differences.items()
            if abs(difference) > _MIN_REPORTED_DIFFERENCE
        }
        variants = _format_differences(results, large_differences, translate)
        key = "finding.differs_from_paper" if large_differences else "finding.matches_paper"
        sentences.append(translate(key, variants=variants))
    if published and BUNDLED_TEACHERS[results.teacher].image_domain is ImageDomain.PHOTOGRAPHS:
        step_count = max(trial.steps for trial in results.scores)
        sentences.append(translate("finding.paper_networks", steps=step_count))
    elif published and "dafl" in rows:
        step_count = max(trial.steps for trial in rows["dafl"].trials)
        sentences.append(
            translate("finding.paper_steps", steps=step_count, paper=PUBLISHED_STEP_COUNT)
        )
    return sentences


def _describe_losses(results: SweepResults, translate: Translator) -> list[str]:
    means = {name: statistics.mean for name, statistics in results.rows.items()}
    with_entropy = [mean for name, mean in means.items() if "entropy" in name]
    without_entropy = [mean for name, mean in means.items() if "entropy" not in name]
    if not (with_entropy and without_entropy):
        return []
    best_name = max(means, key=means.__getitem__)
    return [
        translate(
            "finding.entropy",
            low=min(with_entropy),
            high=max(with_entropy),
            other_low=min(without_entropy),
            other_high=max(without_entropy),
        ),
        translate(
            "finding.best",
            variant=format_variant_label(results.kind, best_name, translate),
            accuracy=means[best_name],
        ),
    ]


def _describe_ingredients(results: SweepResults, translate: Translator) -> list[str]:
    rows = results.rows
    if "whole" not in rows or len(rows) < 2:
        return []
    whole = rows["whole"]
    drops = sorted(
        (statistics.mean - whole.mean, name)
        for name, statistics in rows.items()
        if statistics.maximum < whole.minimum
    )
    largest_drops = {name: drop for drop, name in drops[:_MAX_LISTED_VARIANT_COUNT]}
    variants = _format_differences(results, largest_drops, translate)
    return [translate("finding.largest_drops" if drops else "finding.no_drop", variants=variants)]


def _describe_compression(results: SweepResults, translate: Translator) -> list[str]:
    student = next(iter(results.rows.values()))
    byte_count = student.trials[0].bytes
    sentences = [translate("finding.student", size=byte_count / 1000, accuracy=student.mean)]
    if baselines := [item for item in results.baselines if item.bytes <= byte_count]:
        best = max(baselines, key=lambda baseline: baseline.accuracy)
        sentences.append(
            translate(
                "finding.baseline",
                method=translate(f"row.{best.method}"),
                size=best.bytes / 1000,
                accuracy=best.accuracy,
            )
        )
    return sentences


def _format_differences(
    results: SweepResults, differences: dict[str, float], translate: Translator
) -> str:
    """Each variant with its difference in percentage points."""
    return ", ".join(
        f"{format_variant_label(results.kind, name, translate)} ({100 * difference:+.1f})"
        for name, difference in differences.items()
    )
