"""Configs, models and processors."""

# Importing transformers registers the models, which must finish before the first of them is imported.
import transformers  # noqa: F401
