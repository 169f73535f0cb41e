# L3 on the LSL authors' four-layer network, trained from scratch.
base: l3-resnet18
backbone: conv4
pooling: flatten
