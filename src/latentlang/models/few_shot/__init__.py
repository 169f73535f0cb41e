"""Base classes of the few-shot models, and `Concept`."""
