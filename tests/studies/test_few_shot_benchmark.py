"""The `few-shot-benchmark` study, and its baselines against reference implementations."""

import json

import numpy as np
import torch
import yaml
from samples import write_color_images
from sklearn.kernel_ridge import KernelRidge
from torch.nn import functional as F

from latentlang.studies.few_shot_benchmark import (
    PROKER_GRID,
    LabeledEmbeddings,
    generate_gda_predictors,
    generate_proker_predictors,
)


def generate_episode():
    """Return a 3-way 3-shot support set, 3 class name embeddings and 4 queries, all of width 5."""
    generator = torch.Generator().manual_seed(0)
    support, name_embeddings, queries = (F.normalize(torch.randn(count, 5, generator=generator)) for count in (9, 3, 4))
    return LabeledEmbeddings(support, torch.arange(9) % 3), name_embeddings, queries


def test_proker_matches_kernel_ridge_regression_on_residuals():
    support, name_embeddings, queries = generate_episode()
    bandwidth, ridge, _ = PROKER_GRID[0]
    residuals = F.one_hot(support.targets) - support.embeddings @ name_embeddings.T
    reference = KernelRidge(alpha=ridge, kernel="rbf", gamma=bandwidth / 2).fit(support.embeddings, residuals)
    expected = (queries @ name_embeddings.T).numpy() + reference.predict(queries)

    predictor = next(generate_proker_predictors(support, name_embeddings))

    np.testing.assert_allclose(predictor(queries), expected, atol=1e-4)


def test_gda_logit_differences_match_mahalanobis_distances():
    support, name_embeddings, queries = generate_episode()
    embeddings = support.embeddings.numpy().reshape(3, 3, 5)
    class_means = embeddings.mean(0)
    covariance = np.cov((embeddings - class_means).reshape(9, 5).T)
    precision = 5 * np.linalg.inv(8 * covariance + np.trace(covariance) * np.eye(5))
    offsets = queries.numpy()[:, None] - class_means
    squared_distances = np.einsum("qci,ij,qcj->qc", offsets, precision, offsets)
    expected = 100 * (queries @ name_embeddings.T).numpy() - squared_distances / 2

    predictor = next(generate_gda_predictors(support, name_embeddings))

    np.testing.assert_allclose(np.diff(predictor(queries)), np.diff(expected), atol=1e-3)


def test_learning_curves_skip_sizes_that_exceed_training_data(get_trained_model, tmp_path, run_cli):
    data_directory = write_color_images(tmp_path / "colors", range(16))
    settings = {
        "study": "benchmark",
        "model": str(get_trained_model("photos")),
        "seeds": [0],
        "shots": [1, 4, 50],
        "test_images": 20,
        "label_counts": [12, 500],
        "suggested_count": 8,
        "binary_concepts": 1,
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(settings))

    run_cli("study", tmp_path / "study.yaml", "--data", data_directory, "--output_dir", tmp_path / "out")

    results = json.loads((tmp_path / "out/results.json").read_text())
    assert (results["train_images"], results["test_images"]) == (24, 20)
    assert list(results["classes"]) == ["0", "1", "4"]
    assert list(results["binary"]) == ["12", "suggested"]
    assert all(results["classes"]["4"][name]["mean"] > 0.9 for name in ("accuracy", "logistic_regression", "gda"))
    assert results["binary"]["12"]["average_precision"]["mean"] > 0.9
    assert "ProKeR" in (tmp_path / "out/report.html").read_text()
