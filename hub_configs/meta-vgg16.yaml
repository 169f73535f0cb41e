# The baseline without language.
base: l3-vgg16
model: meta
learning_rate: 5.0e-4
