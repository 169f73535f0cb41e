"""The three-way outcome of comparing two systems."""

from collections.abc import Mapping
from enum import Enum, auto

SIGNIFICANCE_LEVEL = 0.05


class ComparisonOutcome(Enum):
    """How the first of two systems performs relative to the second."""

    BETTER = auto()
    WORSE = auto()
    INCONCLUSIVE = auto()


def classify_difference(difference: Mapping[str, float], margin: float = 0.0) -> ComparisonOutcome:
    """Classify a difference between two scores as significantly positive, significantly negative or neither.

    Args:
        difference: The first system's score minus the second's. A significance test has the keys `difference` and
            `p_value`. Without `p_value`, the confidence interval from `low` to `high` decides.
        margin: Non-inferiority margin: the interval is compared with `-margin` instead of 0. It does not apply to a
            significance test.

    Returns:
        `BETTER` or `WORSE` if the difference is significant, and otherwise `INCONCLUSIVE`.
    """
    if "p_value" in difference:
        if difference["p_value"] < SIGNIFICANCE_LEVEL:
            return ComparisonOutcome.BETTER if difference["difference"] > 0 else ComparisonOutcome.WORSE
        return ComparisonOutcome.INCONCLUSIVE
    if difference["low"] > -margin:
        return ComparisonOutcome.BETTER
    if difference["high"] < -margin:
        return ComparisonOutcome.WORSE
    return ComparisonOutcome.INCONCLUSIVE
