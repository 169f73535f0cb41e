# L3 that retrieves a training description instead of generating one.
base: l3-vgg16
model: retrieval
retrieval_distance: l2
