# LSL (Mu et al. 2020): descriptions shape the features in training, and the query is classified from images alone.
base: l3-vgg16
model: lsl
language_weight: 20
