"""Predictions of the teacher and the student: the top classes, and their disagreements."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from dafl_core.config.metadata import ModelMetadata
from dafl_core.errors import format_truncated_list
from dafl_core.evaluation.metrics import count_errors, softmax
from dafl_core.reporting import html, palette
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.arrays import Predictions

_TOP_CLASS_COUNT = 3
_COLUMN_COUNT = 10


def format_answer(logits: np.ndarray, metadata: ModelMetadata, translate: Translator) -> str:
    """The predicted class or, for a multi-label model, every predicted label."""
    if not metadata.multi_label:
        return metadata.class_names[int(logits.argmax())]
    names = [metadata.class_names[int(index)] for index in np.flatnonzero(logits > 0)]
    return ", ".join(names) or translate("try.no_label")


def build_prediction_panel(
    role: str, logits: np.ndarray, metadata: ModelMetadata, translate: Translator
) -> Markup:
    """`role` is teacher or student, and `logits` is [classes]."""
    class_names = metadata.class_names
    # The sigmoid, in a form that cannot overflow.
    probabilities = (1 + np.tanh(logits / 2)) / 2 if metadata.multi_label else softmax(logits)
    color = palette.TEACHER if role == "teacher" else palette.STUDENT
    bars = html.build_bar_list(
        (class_names[index], float(probabilities[index]), f"{probabilities[index]:.1%}", color)
        for index in np.argsort(-probabilities)[:_TOP_CLASS_COUNT]
    )
    return html.build_panel(translate(f"role.{role}"), bars)


def build_disagreements_panel(
    predictions: Predictions, class_names: Sequence[str], translate: Translator
) -> Markup:
    def format_prediction(prediction: np.ndarray) -> str:
        """A class index, or a multi-label model's flag for each label."""
        if prediction.ndim == 0:
            return class_names[int(prediction)]
        names = (class_names[int(index)] for index in np.flatnonzero(prediction))
        return format_truncated_list(names) or translate("try.no_label")

    classes_by_role = {
        "label": predictions.labels,
        "teacher": predictions.teacher,
        "student": predictions.student,
    }
    rows: list[html.GalleryRow] = []
    for start in range(0, len(predictions.disagreement_indices), _COLUMN_COUNT):
        columns = slice(start, start + _COLUMN_COUNT)
        indices = predictions.disagreement_indices[columns]
        images = predictions.disagreement_images[columns]
        cells = [
            html.build_image(image, format_prediction(label))
            for image, label in zip(images, predictions.labels[indices], strict=True)
        ]
        rows.append(("", cells))
        rows += [
            (translate(f"role.{role}"), list(map(format_prediction, classes[indices])))
            for role, classes in classes_by_role.items()
        ]
    disagreement_count = np.count_nonzero(count_errors(predictions.student, predictions.teacher))
    title = translate("try.disputes", count=disagreement_count, size=len(predictions.labels))
    return html.build_panel(title, html.build_gallery(rows, _COLUMN_COUNT))
