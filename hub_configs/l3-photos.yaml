# L3 on the same frozen features as `prototype`, for comparison. Add --method lsl or --method meta for those.
base: l3-vgg16
backbone: facebook/dinov2-small
backbone_stage: null
image_size: 168
hidden_size: 256
max_steps: 400
eval_steps: 100
