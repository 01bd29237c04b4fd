"""The first convolution of a run's latest checkpoint, for a run that has no analysis.

It reads two tensors and does not import torch, so a page can poll it during training.
"""

import numpy as np
from safetensors import SafetensorError, safe_open

from dafl_core.evaluation.similarity import compute_cosine_similarity, solve_assignment
from dafl_core.storage.run import ModelFile, Run


def match_first_filters(run: Run) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The teacher's and the student's filters as [pair, 1, H, C·W], and their cosine similarities.

    The best pairs come first. None unless both networks start with convolutions of equal shape.
    """
    teacher = _read_first_convolution(run, ModelFile.TEACHER_WEIGHTS)
    student = _read_first_convolution(run, ModelFile.STUDENT_WEIGHTS)
    if teacher is None or student is None or teacher.shape[1:] != student.shape[1:]:
        return None
    teacher, student = (
        weight.transpose(0, 2, 1, 3).reshape(len(weight), 1, weight.shape[2], -1)
        for weight in (teacher, student)
    )
    similarity = compute_cosine_similarity(teacher, student)
    rows, columns = solve_assignment(similarity)
    return teacher[rows], student[columns], similarity[rows, columns]


def _read_first_convolution(run: Run, model_file: ModelFile) -> np.ndarray | None:
    """Tensors are stored by name, so it is the one 4-D weight with the input's channel count."""
    channel_count = run.metadata.input_shape[0]
    try:
        with safe_open(run.get_model_path(model_file), framework="numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            names = [
                name
                for name, shape in shapes.items()
                if name.endswith("weight") and len(shape) == 4 and shape[1] == channel_count
            ]
            return np.asarray(file.get_tensor(names[0]), float) if len(names) == 1 else None
    except SafetensorError, OSError:
        return None
