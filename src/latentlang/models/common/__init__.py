"""Base classes, pretrained encoders and layers that several models use."""
