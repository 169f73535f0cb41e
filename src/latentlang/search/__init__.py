"""Searching and tagging image collections with concepts, and writing the results as tables, sidecars or models."""
