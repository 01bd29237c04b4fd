"""Fits the agreement estimate on some runs' candidates, and tests the shipped one on others'.

python -m benchmarks.agreement --fit RUN... --test RUN...

Each run needs labelled images. One that `dafl deploy` has not measured is measured first.
"""

import argparse
import itertools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dafl_core.config.metadata import ImageDomain, ModelMetadata
from dafl_core.estimation.agreement import estimate_agreement, list_features
from dafl_core.jobs.deployment_job import measure_deployment
from dafl_core.pipeline.model_files import get_image_splits
from dafl_core.storage.store import get_default_store


class Observation(NamedTuple):
    teacher: str
    is_trained: bool
    arguments: tuple[float, ModelMetadata, ImageDomain]  # of `estimate_agreement`
    agreement: float
    image_count: int


def iterate_observations(references: list[str]) -> Iterator[Observation]:
    """Without the float32 teacher, and with each baseline of a teacher only once."""
    store, seen_keys = get_default_store(), set()
    for run in map(store.open_run, references):
        deployment = run.read_deployment() or measure_deployment(store, run)
        domain = get_image_splits(run).image_domain
        for candidate in deployment.candidates[1:]:
            is_trained = candidate.spec.model == "student" and run.status.progress.step > 0
            spec = candidate.spec
            key = (
                run.id if is_trained else run.config.teacher,
                spec.precision,
                spec.resolution,
            )
            if key not in seen_keys and candidate.agreement_estimate.logit_error > 1e-9:
                seen_keys.add(key)
                assert candidate.agreement is not None and deployment.eval_size
                error = candidate.agreement_estimate.logit_error
                arguments = error, run.metadata, domain
                yield Observation(
                    run.config.teacher,
                    is_trained,
                    arguments,
                    candidate.agreement,
                    deployment.eval_size,
                )


def print_fit(observations: list[Observation]) -> None:
    features = np.array([list_features(*item.arguments) for item in observations])
    # Half an image is added to each side, so that full agreement has finite odds.
    log_odds = np.log(
        [
            (1 - item.agreement + 0.5 / item.image_count)
            / (item.agreement + 0.5 / item.image_count)
            for item in observations
        ]
    )
    coefficients = np.linalg.lstsq(features, log_odds)[0]
    residuals = log_odds - features @ coefficients
    print(f"{len(observations)} files; coefficients {coefficients.round(2)}")
    for domain in ImageDomain:
        mask = np.array([item.arguments[2] == domain for item in observations])
        teacher_count = len({item.teacher for item in itertools.compress(observations, mask)})
        # An 80% prediction interval for a new teacher, as files of one teacher err alike.
        half_width = 1.28 * residuals[mask].std() * (1 + 1 / teacher_count) ** 0.5
        print(f"{domain.name}: half-width {half_width:.2f}")


def print_coverage(observations: list[Observation]) -> None:
    groups = {"all": observations, "trained": [item for item in observations if item.is_trained]}
    for item in observations:
        groups.setdefault(item.teacher, []).append(item)
    print("| files | count | covered | median half-width | within 4 points | too optimistic |")
    print("|---|---|---|---|---|---|")
    for name, items in groups.items():
        pairs = [(estimate_agreement(*item.arguments), item.agreement) for item in items]
        covered = statistics.mean(e.low <= actual <= e.high for e, actual in pairs)
        half_width = statistics.median(50 * (e.high - e.low) for e, _ in pairs)
        near = statistics.mean(abs(e.expected - actual) <= 0.04 for e, actual in pairs)
        optimistic = statistics.mean(actual < e.low for e, actual in pairs)
        print(
            f"| {name} | {len(items)} | {covered:.0%} "
            f"| ±{half_width:.1f} | {near:.0%} | {optimistic:.0%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--fit", "--test"):
        parser.add_argument(flag, nargs="+", default=[], metavar="RUN")
    arguments = parser.parse_args()
    if arguments.fit:
        print_fit(list(iterate_observations(arguments.fit)))
    if arguments.test:
        print_coverage(list(iterate_observations(arguments.test)))


if __name__ == "__main__":
    main()
