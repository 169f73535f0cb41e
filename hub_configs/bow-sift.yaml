# The bag of words with SIFT visual words.
base: bow
image_features: [sift]
