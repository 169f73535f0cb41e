# The majority-class baseline.
base: bow
text_features: []
