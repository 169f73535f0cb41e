"""Conversion of earlier saved formats, which the loaders call once."""
