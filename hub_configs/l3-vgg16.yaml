# L3 (Andreas et al. 2018) on frozen VGG16 features.
model: l3
backbone: timm/vgg16.tv_in1k
pretrained: true
freeze_backbone: true
backbone_stage: 1
image_size: 64
max_steps: 1000
eval_steps: 250
sampling_epoch_steps: 10  # so that a schedule spans the paper's 100 epochs
per_device_train_batch_size: 100
learning_rate: 2.0e-3
lr_scheduler_type: cosine
warmup_steps: 0.03
max_grad_norm: 0
