"""Learning with latent language (Andreas et al. 2018)."""
