"""Rebuilds a stored run's models from their weights, and exports their graphs."""

from dataclasses import replace
from typing import Any

import torch

from dafl_core.compression.student_factory import restore_student
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.run_config import RunConfig
from dafl_core.models.checkpoints import load_checkpoint
from dafl_core.models.classifier import Classifier
from dafl_core.models.restructuring import is_same_model
from dafl_core.onnx_graphs.exporter import GraphExporter
from dafl_core.storage.run import ModelFile, Run
from dafl_core.teachers.loading import load_teacher


def load_stored_student(
    run: Run, config: RunConfig, teacher: Classifier, metadata: ModelMetadata
) -> Classifier:
    """The student of `run`'s last snapshot. `config` supplies any factory."""
    state_dict, construction = load_checkpoint(run.get_model_path(ModelFile.STUDENT_WEIGHTS))
    return restore_student(teacher, metadata, config.student, state_dict, construction)


def load_stored_models(run: Run, **overrides: Any) -> tuple[Classifier, Classifier]:
    """The teacher and the student. `overrides` names any code that the run needs."""
    run.check_has_student()
    config = run.config.with_resume_overrides(overrides)
    # Building a network initializes it randomly, which must not advance the caller's generator.
    with torch.random.fork_rng(devices=[]):
        teacher, metadata = load_teacher(config, run.get_model_path(ModelFile.TEACHER_WEIGHTS))
        return teacher, load_stored_student(run, config, teacher, metadata)


def export_graphs(run: Run, teacher: Classifier, student: Classifier) -> None:
    """Stores both networks in formats that run without their source code."""
    metadata = replace(run.metadata, arch="")
    exporter = GraphExporter(student, metadata)
    run.delete_model_file(ModelFile.STUDENT_INT8_ONNX)  # it is derived from the graph below
    run.write_model_file(ModelFile.STUDENT_PT2, exporter.export_pt2())
    interface = run.read_interface()
    other_keys = list(interface.other_outputs) if interface else []
    if other_keys and is_same_model(student, teacher):
        exporter = GraphExporter(student, metadata, other_keys)
    run.write_model_file(ModelFile.STUDENT_ONNX, exporter.export_onnx())
    if not run.has_model_file(ModelFile.TEACHER_ONNX):
        content = GraphExporter(teacher, run.metadata, other_keys).export_onnx()
        run.write_model_file(ModelFile.TEACHER_ONNX, content)
