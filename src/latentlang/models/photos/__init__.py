"""The model for photographs: a linear classifier on a frozen image-text encoder."""
