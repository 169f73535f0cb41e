import pytest

from latentlang.metrics.comparison import ComparisonOutcome, classify_difference


@pytest.mark.parametrize(
    ("difference", "margin", "expected"),
    [
        ({"difference": 0.1, "p_value": 0.01}, 0, ComparisonOutcome.BETTER),
        ({"difference": -0.1, "p_value": 0.01}, 0, ComparisonOutcome.WORSE),
        ({"difference": 0.1, "p_value": 0.05, "low": 0.01, "high": 0.2}, 0, ComparisonOutcome.INCONCLUSIVE),
        ({"low": 0.01, "high": 0.2}, 0, ComparisonOutcome.BETTER),
        ({"low": -0.2, "high": -0.01}, 0, ComparisonOutcome.WORSE),
        ({"low": -0.01, "high": 0.2}, 0, ComparisonOutcome.INCONCLUSIVE),
        ({"low": -0.01, "high": 0.2}, 0.02, ComparisonOutcome.BETTER),
        ({"low": -0.2, "high": -0.01}, 0.02, ComparisonOutcome.INCONCLUSIVE),
    ],
)
def test_outcome_follows_p_value_or_else_confidence_interval(difference, margin, expected):
    assert classify_difference(difference, margin) is expected
