"""Rendering of HTML reports, charts and prediction visualizations."""
