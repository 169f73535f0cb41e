# The bag of words with a detector's regions. The paper's Visual Genome Faster R-CNN is unavailable, so this is DETR.
base: bow
image_features: [detector]
detector: facebook/detr-resnet-50
