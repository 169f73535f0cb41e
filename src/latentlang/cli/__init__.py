"""The `latentlang` command line. Commands import torch and transformers only in `run`, so that `--help` is fast."""
