import pytest

from pipeline.reporting.formatting import format_score


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (
            {"accuracy": 91.84, "ci95": 0.36, "class_ci95": 1.93},
            "91.84% ±0.36 (±1.93 over classes)",
        ),
        (
            {"accuracy": 99.5, "ci95": 0.2, "class_ci95": 0.9},
            "99.50% ±0.20 (98.60 to 100.00 over classes)",
        ),
        ({"accuracy": 99.9, "ci95": 0.2, "class_ci95": None}, "99.90% (95% CI 99.70 to 100.00)"),
        ({"accuracy": 1.0, "ci95": 1.5, "class_ci95": None}, "1.00% (95% CI 0.00 to 2.50)"),
        # A closed set as release 0.1 stored it.
        ({"accuracy": 100, "ci95": 16.11, "images": 20}, "100.00% (95% CI 83.89 to 100.00)"),
        (
            {
                "metric": "balanced_accuracy",
                "accuracy": 95,
                "ci95": 6,
                "balanced_accuracy": 33.333,
                "interval": [12, 64],
                "images": 100,
            },
            "33.33% balanced accuracy (95% CI 12.00 to 64.00)",
        ),
    ],
)
def test_intervals_stay_within_0_and_100(score, expected):
    assert format_score(score) == expected
