"""The on-disk feature cache, and batched feature extraction into it."""
