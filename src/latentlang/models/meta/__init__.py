"""The Meta baseline (Mu et al. 2020)."""
