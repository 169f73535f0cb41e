"""A seeded generator of the ShapeWorld few-shot benchmark (Kuhnle and Copestake 2017; Andreas et al. 2018)."""
