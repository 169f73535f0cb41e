# Concept retrieval on a ResNet18 trained from scratch.
base: l3-resnet18
model: retrieval
retrieval_distance: l2
