# VL-BERT on multilingual BERT (Ma et al. 2021, Table 3). DETR and ResNet-50 stand in for the paper's image networks.
model: vlbert
bert: google-bert/bert-base-multilingual-uncased
backbone: timm/resnet50.a1_in1k
detector: facebook/detr-resnet-50
multi_label: false
num_train_epochs: 5
per_device_train_batch_size: 16
learning_rate: 5.0e-5
warmup_steps: 0.1
weight_decay: 0.01
eval_strategy: epoch
