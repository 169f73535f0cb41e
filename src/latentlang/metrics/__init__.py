"""`evaluate.Metric` classes that work offline, confidence intervals and significance tests."""
