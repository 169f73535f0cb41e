"""The time of a training step, in `latentlang.Trainer` and in plain PyTorch with the authors' layer sizes."""

from pathlib import Path
from typing import Any

import torch
from timing import StepTimer
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchvision.models import resnet18
from workloads import Workload, create_output_directory

from latentlang.models.auto import choose_device
from latentlang.training.recipes import read_recipe
from latentlang.training.run import TrainingRun

FEATURE_SIZE = 4608
HIDDEN_SIZE = 512
VOCABULARY_SIZE = 32
SHOTS = 4
MIN_LENGTH, MAX_LENGTH = 9, 14  # of ShapeWorld's descriptions, including the start and end tokens


def prepare_trainer_step(recipe: str, data: Path, batch_size: int, timer: StepTimer, **overrides: Any) -> Workload:
    """Return a workload that reports the mean seconds per step, including batch sampling and the Trainer's overhead."""
    overrides |= {
        "max_steps": timer.total_step_count,
        "per_device_train_batch_size": batch_size,
        "eval_strategy": "no",
        "save_strategy": "no",
        "output_dir": str(create_output_directory()),
    }
    run = TrainingRun(read_recipe(recipe) | overrides, data)
    run.trainer.add_callback(timer)

    def measure_mean_step_time() -> float:
        run.trainer.train()
        return timer.mean_seconds

    return measure_mean_step_time


class BaselineModel(nn.Module):
    def __init__(self, has_interpreter: bool, has_backbone: bool) -> None:
        super().__init__()
        self.backbone = nn.Sequential(*list(resnet18().children())[:-1], nn.Flatten()) if has_backbone else None
        self.image_encoder = nn.Sequential(
            nn.Linear(512 if has_backbone else FEATURE_SIZE, HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE),
        )
        self.token_embedding = nn.Embedding(VOCABULARY_SIZE, HIDDEN_SIZE)
        self.lm_head = nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE)
        self.decoder = nn.GRU(HIDDEN_SIZE, HIDDEN_SIZE)
        self.interpreter = nn.GRU(HIDDEN_SIZE, HIDDEN_SIZE) if has_interpreter else None

    def forward(self, images: torch.Tensor, input_ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        features = self.backbone(images / 255) if self.backbone else images
        image_embeddings = self.image_encoder(features).unflatten(0, (-1, SHOTS + 1))
        prototypes = image_embeddings[:, :-1].mean(1)
        packed_tokens = pack_padded_sequence(self.token_embedding(input_ids), lengths, enforce_sorted=False)
        packed_states, _ = self.decoder(packed_tokens, prototypes[None].float())
        hidden_states, _ = pad_packed_sequence(packed_states, total_length=len(input_ids))
        language_loss = F.cross_entropy(self.lm_head(hidden_states[:-1]).flatten(0, 1), input_ids[1:].flatten())
        concepts = self.interpreter(packed_tokens)[1][0] if self.interpreter else prototypes
        logits = (concepts * image_embeddings[:, -1]).sum(1)
        return language_loss + F.softplus(logits).mean()


def measure_baseline_step(
    method: str, batch_size: int, timer: StepTimer, image_size: int | None = None, bf16: bool = False
) -> float:
    """Return the mean seconds per step of "l3" or "lsl", on stored features or, with `image_size`, on a ResNet18.

    Each step copies the same batch from pinned memory, as if a `DataLoader` with workers always had one ready.
    """
    device = choose_device()
    model = BaselineModel(has_interpreter=method == "l3", has_backbone=bool(image_size)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    image_count = batch_size * (SHOTS + 1)
    if image_size:
        images = torch.randint(256, (image_count, 3, image_size, image_size), dtype=torch.uint8)
    else:
        images = torch.rand(image_count, FEATURE_SIZE)
    batch = [images, torch.randint(VOCABULARY_SIZE, (MAX_LENGTH, batch_size))]
    if device.type == "cuda":
        batch = [tensor.pin_memory() for tensor in batch]
    for _ in range(timer.total_step_count):
        lengths = torch.randint(MIN_LENGTH, MAX_LENGTH + 1, (batch_size,))
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = model(*(tensor.to(device, non_blocking=True) for tensor in batch), lengths)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        timer.on_step_end()
    return timer.mean_seconds
