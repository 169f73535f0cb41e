import functools

import pytest
from samples import COLORS, create_color_image, write_color_images

import latentlang
from latentlang.models.auto import load_pipeline


@pytest.fixture(scope="session")
def model_directory(get_trained_model):
    """A tiny model for photographs. Its encoder has random weights, which still separate colors."""
    return get_trained_model("photos")


@pytest.fixture(scope="session")
def pipeline(model_directory):
    return load_pipeline(model_directory)


@pytest.fixture(scope="session")
def get_color_concept(pipeline, tmp_path_factory):
    """Return a function that maps a color to a concept that matches only that color."""
    library = latentlang.Library(write_color_images(tmp_path_factory.mktemp("background") / "images"), pipeline)

    @functools.cache
    def fit_color_concept(color):
        positives = [create_color_image(color, seed) for seed in range(20, 26)]
        other_colors = [other_color for other_color in COLORS if other_color != color]
        negatives = [create_color_image(other_color, seed) for other_color in other_colors for seed in (20, 21)]
        return library.teach(positives, negatives)

    return fit_color_concept


@pytest.fixture
def save_color_concept(get_color_concept, tmp_path):
    """Return a function that saves a color's concept, by default under the color's name, and returns its path."""

    def save_concept(color, name=None):
        path = tmp_path / f"{name or color}.safetensors"
        path.write_bytes(get_color_concept(color).to_bytes())
        return path

    return save_concept
