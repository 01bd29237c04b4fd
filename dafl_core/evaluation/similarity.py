"""Cosine similarity between the rows of two arrays, and their best one-to-one matching."""

import numpy as np


def compute_cosine_similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[len(first), len(second)], between the flattened rows of two arrays."""
    matrices = [array.reshape(len(array), -1) for array in (first, second)]
    left, right = (
        matrix / (np.linalg.norm(matrix, axis=1, keepdims=True) + 1e-12) for matrix in matrices
    )
    return np.asarray(left @ right.T)


def solve_assignment(similarity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the maximum-weight matching, in descending order of similarity."""
    # SciPy takes most of a second to import, and most pages never need it.
    from scipy.optimize import linear_sum_assignment  # noqa: PLC0415

    rows, columns = linear_sum_assignment(similarity, maximize=True)
    order = np.argsort(-similarity[rows, columns], kind="stable")
    return rows[order], columns[order]
