import copy

import numpy as np
import pytest
import torch
from torch import nn

from dafl_core.analysis.representations import analyze_representations, compute_cka
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint


@pytest.mark.parametrize("seed", range(4))
def test_cka_is_invariant_to_rotation_scale_and_shift(seed):
    random = np.random.default_rng(seed)
    features, unrelated = random.normal(size=(2, 200, 6))
    transformed = 2 * features @ np.linalg.qr(random.normal(size=(6, 6)))[0] + 5
    assert compute_cka(features @ features.T, transformed @ transformed.T) == pytest.approx(1)
    assert compute_cka(features @ features.T, unrelated @ unrelated.T) < 0.1


@pytest.mark.parametrize("real_count", [0, 15])
def test_analysis_of_a_student_that_equals_its_teacher(real_count):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3))
    teacher = Classifier(network, (1, 8, 8), (0.0,), (1.0,))
    student = copy.deepcopy(teacher)
    images = np.random.default_rng(0).integers(256, size=(20 + real_count, 1, 8, 8), dtype=np.uint8)
    generated_images, real_images = images[:20], images[20:] if real_count else None

    analysis, comparisons = analyze_representations(
        teacher, student, teacher, HookPoint("3", is_input=True), generated_images, real_images
    )

    torch.testing.assert_close(student.state_dict(), teacher.state_dict(), rtol=0, atol=0)
    assert analysis.layer_names.tolist() == ["1", "3"]
    assert np.diag(analysis.cka) == pytest.approx([1, 1])
    assert analysis.cka[0, 1] < 0.99
    assert comparisons[0].mean_similarity[:2] == pytest.approx([1, 1])
    assert comparisons[0].mean_similarity[2] < 0.5
    assert analysis.point_is_real.tolist() == [False] * 20 + [True] * real_count
    assert np.array_equal(analysis.gallery_images, images[20 if real_count else 0 :][:10])
    features = network[:3](torch.from_numpy(images) / 255).detach().numpy()
    np.testing.assert_allclose(
        analysis.generated_activation[:, 0], features[:20].mean(axis=1), rtol=1e-5
    )
    largest_eigenvalues = np.linalg.eigvalsh(np.cov(features.T))[::-1][:2]
    variances = analysis.pca_points.var(axis=0, ddof=1)
    np.testing.assert_allclose(variances, largest_eigenvalues, rtol=1e-4)
