"""Base classes and encoders of the document classifiers."""
