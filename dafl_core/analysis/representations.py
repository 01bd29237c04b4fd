"""CKA, PCA and filter matches of a teacher and its student, computed once when a run ends."""

import copy

import numpy as np
import torch
from torch import Tensor

from dafl_core.analysis.filter_matching import match_layers, select_spaced_indices
from dafl_core.evaluation.class_statistics import EXAMPLE_SIDE, create_thumbnails
from dafl_core.evaluation.similarity import compute_cosine_similarity
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, capture_activations, list_layer_names
from dafl_core.models.initialization import reset_parameters
from dafl_core.storage.arrays import LayerComparison, RepresentationAnalysis

_GALLERY_SIZE = 10
_MAX_CKA_LAYERS = 24


@torch.no_grad()
def analyze_representations(
    teacher: Classifier,
    student: Classifier,
    initial_student: Classifier,
    feature_hook_point: HookPoint,
    generated_images: np.ndarray,
    real_images: np.ndarray | None,
) -> tuple[RepresentationAnalysis, list[LayerComparison]]:
    """Images are uint8 [N, C, H, W]. Layers are compared on `real_images` if they are given."""
    analyzed_images = generated_images if real_images is None else real_images
    pixels = _convert_to_pixels(analyzed_images, teacher.device)
    untrained_student = copy.deepcopy(student)
    reset_parameters(untrained_student.network)
    comparisons = match_layers(
        teacher, (student, initial_student, untrained_student), pixels, _GALLERY_SIZE
    )
    teacher_grams = _compute_gram_matrices(teacher, pixels)
    student_grams = _compute_gram_matrices(student, pixels)

    generated_count = len(generated_images)
    all_images = (
        generated_images if real_images is None else np.concatenate([generated_images, real_images])
    )
    with capture_activations(
        teacher, [feature_hook_point], lambda _, activation: activation.flatten(1).clone()
    ) as activations:
        logits = teacher(_convert_to_pixels(all_images, teacher.device)).cpu().numpy()
    features = activations[feature_hook_point].cpu()

    analysis = RepresentationAnalysis(
        layer_names=np.array(list(comparisons), str),
        gallery_images=create_thumbnails(analyzed_images[:_GALLERY_SIZE], EXAMPLE_SIDE),
        gallery_logits=np.array(
            [model(pixels[:_GALLERY_SIZE]).cpu().numpy() for model in (teacher, student)]
        ),
        generated_logits=logits[:generated_count],
        generated_activation=features[:generated_count].abs().mean(dim=1, keepdim=True).numpy(),
        pca_points=_project_onto_principal_components(features).numpy(),
        point_classes=logits.argmax(axis=1),
        point_is_real=np.arange(len(all_images)) >= generated_count,
        teacher_layers=np.array(list(teacher_grams), str),
        student_layers=np.array(list(student_grams), str),
        cka=np.array(
            [
                [compute_cka(teacher_gram, student_gram) for student_gram in student_grams.values()]
                for teacher_gram in teacher_grams.values()
            ]
        ),
    )
    return analysis, list(comparisons.values())


def compute_cka(first_gram: np.ndarray, second_gram: np.ndarray) -> float:
    """Centered kernel alignment (Kornblith et al., 2019) of two Gram matrices."""
    first, second = (
        (gram - gram.mean(axis=0) - gram.mean(axis=1, keepdims=True) + gram.mean())[None]
        for gram in (first_gram.astype(np.float64), second_gram.astype(np.float64))
    )
    return float(compute_cosine_similarity(first, second)[0, 0])


def _project_onto_principal_components(features: Tensor) -> Tensor:
    """[N, D] to [N, 2]. If there is only one component, it fills both columns."""
    left_vectors, singular_values, _ = torch.linalg.svd(
        features - features.mean(dim=0), full_matrices=False
    )
    projections: Tensor = left_vectors * singular_values
    return projections[:, [0, min(1, len(singular_values) - 1)]]


def _convert_to_pixels(images: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(images).to(device) / 255


def _compute_gram_matrices(model: Classifier, pixels: Tensor) -> dict[str, np.ndarray]:
    """[image, image] for evenly spaced layers, by layer name."""
    names = list_layer_names(model)
    indices = select_spaced_indices(len(names), _MAX_CKA_LAYERS)

    def compute_gram(_hook_point: HookPoint, activation: Tensor) -> Tensor:
        rows = activation.reshape(len(pixels), -1)
        return rows @ rows.T

    hook_points = [HookPoint(names[int(index)]) for index in indices]
    with capture_activations(model, hook_points, compute_gram) as grams:
        model(pixels)
    return {hook_point.layer: gram.cpu().numpy() for hook_point, gram in grams.items()}
