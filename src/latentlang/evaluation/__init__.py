"""Evaluation and prediction with a trained model, and the error report of document models."""
