"""Validates a sweep's inputs once, and evaluates the compression baselines."""

from dataclasses import dataclass, replace

from dafl_core.compression.baselines import generate_compressed_models
from dafl_core.config.budgets import needs_sized_budget
from dafl_core.config.sweep_config import SweepConfig, Trial
from dafl_core.data.downloads import resolve_eval_dataset
from dafl_core.evaluation.evaluator import TeacherEvaluation, predict_labels
from dafl_core.evaluation.metrics import compute_accuracy
from dafl_core.models.blocks import find_shared_blocks
from dafl_core.models.classifier import Classifier
from dafl_core.models.inference import create_torch_predictor
from dafl_core.pipeline.inputs import open_training_dataset
from dafl_core.pipeline.preparation import prepare_run
from dafl_core.pipeline.run_setup import list_unused_components
from dafl_core.storage.schema import BaselineResult, RunProfile
from dafl_core.storage.store import RunStore


@dataclass(frozen=True, kw_only=True)
class ValidatedSweep:
    trials: list[Trial]
    profile: RunProfile
    teacher: Classifier
    teacher_evaluation: TeacherEvaluation | None

    def evaluate_baselines(self) -> list[BaselineResult]:
        evaluation = self.teacher_evaluation
        assert evaluation is not None
        results = []
        for compressed in generate_compressed_models(self.teacher):
            predict = create_torch_predictor(compressed.model)
            (predictions,) = predict_labels([predict], evaluation.dataset)
            results.append(
                BaselineResult(
                    method=compressed.method,
                    setting=compressed.setting,
                    bytes=compressed.bytes,
                    accuracy=compute_accuracy(predictions, evaluation.labels),
                )
            )
        return results


def validate_sweep_inputs(
    store: RunStore, config: SweepConfig, *, trains_locally: bool, stored_trials: list[Trial]
) -> ValidatedSweep:
    """Also warms up the kernels, which would otherwise be charged to the first trial."""
    config.check_has_labels(resolve_eval_dataset(config.base_config, store.downloads_directory))
    run_config = config.base_config if trains_locally else replace(config.base_config, device="cpu")
    prepared = prepare_run(store, run_config)
    teacher, metadata = prepared.inputs.teacher, prepared.inputs.metadata
    for source in filter(None, (config.train, config.proxy)):
        open_training_dataset(store, source, metadata, require_labels=source == config.train)
    unused_components = list_unused_components(prepared.setup)
    if not find_shared_blocks(teacher, prepared.setup.student):
        unused_components.add("blocks")
    trials = config.create_trials(unused_components)
    if needs_sized_budget(run_config):
        # Every trial gets the same sized budget, also when the sweep is resumed.
        seconds = prepared.profile.budget_seconds
        if stored_trials:
            seconds = stored_trials[0].config.budget_seconds
        trials = [replace(trial, config=replace(trial.config, seconds=seconds)) for trial in trials]
    return ValidatedSweep(
        trials=trials,
        profile=prepared.profile,
        teacher=teacher,
        teacher_evaluation=prepared.inputs.teacher_evaluation,
    )
