"""Language-shaped learning (Mu et al. 2020)."""
