"""Experiments that train or evaluate several systems on the same data, and their reports."""
