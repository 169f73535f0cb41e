"""Training: recipes, model initialization, batch sampling, checkpoints and the `Trainer`."""
