"""A linear document classifier on frozen features."""
