import pytest

from dafl_core.errors import Message
from dafl_core.reporting import sweep_charts, sweep_views
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.sweep_findings import describe_findings
from dafl_core.storage.schema import BaselineResult
from dafl_core.storage.sweep_results import SweepResults, TrialResult

ENGLISH = Translator("en")
BASELINES = [
    BaselineResult(method="svd", setting="", bytes=50_000, accuracy=0.9),
    BaselineResult(method="pruning", setting="", bytes=90_000, accuracy=0.99),
]


def create_results(kind, accuracies_by_variant, teacher="mnist-paper"):
    """A trial below 50% has a warning. Each variant has its own β."""
    trials = [
        TrialResult(
            row=name,
            alpha=0.1,
            beta=index,
            seed=seed,
            run=None,
            data_free=True,
            accuracy=accuracy,
            effective_classes=10,
            steps=100 * (index + 1),
            bytes=60_000,
            warnings=[Message("Raise --beta.")] if accuracy < 0.5 else [],
        )
        for index, (name, accuracies) in enumerate(accuracies_by_variant.items())
        for seed, accuracy in enumerate(accuracies)
    ]
    return SweepResults(
        kind=kind,
        teacher=teacher,
        command="dafl",
        hardware=["CPU"],
        seconds=None,
        steps=100,
        eval_name="digits",
        eval_size=1000,
        teacher_accuracy=0.99,
        teacher_bytes=240_000,
        scores=trials,
        baselines=BASELINES,
    )


@pytest.mark.parametrize(
    ("kind", "accuracies", "expected_text"),
    [
        ("comparison", {"dafl": [0.98], "noise": [0.7801]}, "paper: Gaussian noise (-10.0)."),
        ("comparison", {"dafl": [0.98], "noise": [0.88]}, "within one point"),
        ("losses", {"none": [0.6], "onehot": [0.4], "entropy": [0.9]}, "it, 40.0% to 60.0%"),
        ("ingredients", {"whole": [0.9, 0.92], "muon": [0.8, 0.91]}, "No change lowers"),
        ("ingredients", {"whole": [0.9], "quota": [0.85]}, "No class quota (-5.0)"),
        ("compression", {"half": [0.98]}, "SVD, 90.00% at 50 kB"),
    ],
)
def test_findings_follow_the_results(kind, accuracies, expected_text):
    assert expected_text in describe_findings(create_results(kind, accuracies), ENGLISH)


def test_only_the_papers_teacher_is_compared_with_the_paper():
    results = create_results("comparison", {"dafl": [0.9], "noise": [0.5]}, teacher="mnist")
    assert "paper" not in describe_findings(results, ENGLISH)


def test_warnings_mark_their_cell_and_their_row():
    results = create_results("losses", {"none": [0.9, 0.3], "entropy": [0.9, 0.9]})
    rows = sweep_charts.create_variants_chart(results, ENGLISH).layout.yaxis.ticktext
    assert ["⚠" in label for label in rows] == [False, True, False]
    cells = sweep_charts.create_grid_heatmap(results, None, ENGLISH).layout.annotations
    assert [cell.x for cell in cells if "⚠" in cell.text] == [0]
    method, warning = sweep_views.build_results_notes(results, ENGLISH)
    assert "100 to 200 steps" in method
    assert "No loss: Raise “β”." in warning
