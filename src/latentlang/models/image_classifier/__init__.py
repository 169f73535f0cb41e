"""Exported concepts, as an image classification model that runs without this package."""
