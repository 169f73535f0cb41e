# L3 on a ResNet18 trained from scratch. The paper scales images to 224 px: add --image_size 224.
model: l3
backbone: resnet18
image_size: 64
max_steps: 1500
sampling_epoch_steps: 30  # so that a schedule spans the paper's 50 epochs
per_device_train_batch_size: 32
learning_rate: 1.0e-3
lr_scheduler_type: cosine
warmup_steps: 0.03
max_grad_norm: 0
