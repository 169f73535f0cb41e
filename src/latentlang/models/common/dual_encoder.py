"""A frozen image-text encoder, such as SigLIP or CLIP, that is fetched by name and not saved with a model."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import timm
import torch
from huggingface_hub import snapshot_download
from torch.nn import functional as F
from transformers import MODEL_MAPPING, AutoConfig, AutoImageProcessor, AutoTokenizer
from transformers.utils import cached_file
from xxhash import xxh3_128_hexdigest

from latentlang.cache.frozen_encoder import compute_fingerprint
from latentlang.models.image_classifier.scoring import VisionOutput, pool_vision_output
from latentlang.utils.hashing import hash_content
from latentlang.utils.import_utils import import_optional_module

from .layers import apply_linear, patch_linear_layers
from .parallel import map_cpu_batches
from .pretrained import (
    LOAD_OPTIONS,
    MODEL_LOAD_LOCK,
    cache_by_hub_id,
    has_fast_bf16,
    load_from_cache_first,
    wrap_download_errors,
)
from .quantization import has_int8, quantize_network

logger = logging.getLogger(__name__)

_CPU_IMAGE_BATCH_SIZE = 2  # Ctrl-C waits for the batch that each thread has started
_CPU_TEXT_BATCH_SIZE = 12  # a larger batch would not fit in the CPU's cache
_ACCELERATOR_BATCH_SIZE = 256
_DOWNLOAD_PATTERNS = ["*.json", "*.safetensors", "*.model", "*.txt"]
_REQUIRED_FILES = ("config.json", "model.safetensors", "tokenizer_config.json")


def _hash_weight_files(directory: str) -> str:
    digests = (hash_content(str(path)) for path in sorted(Path(directory).glob("*.safetensors")))
    return xxh3_128_hexdigest(b"".join(filter(None, digests)))


@cache_by_hub_id
def fetch_encoder_spec(name: str) -> dict[str, Any] | None:
    """Read the description of an image-text encoder that a model's config stores.

    Args:
        name: The name of any backbone.

    Returns:
        The encoder's `name`, `revision`, embedding `width` and image preprocessing (`size`, `fit`, `resample`, `mean`
        and `std`), or `None` if the backbone has no text tower.
    """
    is_local = Path(name).is_dir()
    if timm.is_model(name.removeprefix("timm/")) or not ("/" in name or is_local):
        return None
    with wrap_download_errors(name):
        config = load_from_cache_first(AutoConfig.from_pretrained, name)
        if not (hasattr(config, "vision_config") and hasattr(config, "text_config")):
            return None
        image_processor = load_from_cache_first(AutoImageProcessor.from_pretrained, name)
    if hasattr(image_processor, "max_num_patches") or not hasattr(MODEL_MAPPING[type(config)], "get_text_features"):
        raise ValueError(f"{name} is not an encoder like CLIP, of square images and of texts")
    if is_local:
        source, revision = str(Path(name).resolve()), _hash_weight_files(name)
    else:
        snapshot_directory = Path(cached_file(name, "config.json", local_files_only=True)).parent
        source, revision = name, snapshot_directory.name
    return {
        "name": source,
        "revision": revision,
        "width": getattr(config, "projection_dim", None) or config.vision_config.hidden_size,
        "size": config.vision_config.image_size,
        "fit": "crop" if getattr(image_processor, "do_center_crop", False) else "stretch",
        "resample": int(image_processor.resample),
        "mean": list(image_processor.image_mean),
        "std": list(image_processor.image_std),
    }


def _resolve_precision(precision: str, device: torch.device) -> str:
    """Return `precision`, or the fastest one on `device` for "auto" and for an unsupported "int8"."""
    if precision != "auto" and (precision != "int8" or has_int8(device)):
        return precision
    if has_int8(device) and not torch.cpu.get_capabilities().get("amx_bf16"):  # with AMX, bfloat16 is faster
        return "int8"
    return "bfloat16" if has_fast_bf16(device.type == "cpu") else "float32"


def _list_missing_files(directory: str) -> list[str]:
    return [file_name for file_name in _REQUIRED_FILES if not Path(directory, file_name).is_file()]


def _download_encoder(name: str, revision: str) -> str:
    """Return the directory of the weights and the tokenizer. If they are cached, no request is sent."""
    if Path(name).is_dir():
        if _hash_weight_files(name) != revision:
            raise ValueError(f"{name}: this encoder has changed since the model was trained on it. Train it again")
        return name
    with suppress(OSError):
        directory = snapshot_download(name, revision=revision, allow_patterns=_DOWNLOAD_PATTERNS, local_files_only=True)
        if not _list_missing_files(directory):
            return directory
    logger.warning("Downloading the encoder %s from the Hugging Face Hub. This happens once", name)
    with wrap_download_errors(name, revision):
        directory = snapshot_download(name, revision=revision, allow_patterns=_DOWNLOAD_PATTERNS)
        if missing_files := _list_missing_files(directory):
            raise OSError(f"its {missing_files[0]} has not been downloaded")
    return directory


class _TextTowerTokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    pad_token_id: int
    uses_attention_mask: bool  # SigLIP was trained to attend to the padding


class DualEncoder:
    """Embeds images and texts as float32 unit vectors in one space. Each tower is loaded on first use.

    Args:
        spec: The result of `fetch_encoder_spec`.
        precision: The precision of the vision tower: "auto", "float32", "bfloat16" or "int8".
        device: The device that runs both towers.
    """

    def __init__(self, spec: dict[str, Any], precision: str, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        self.precision = _resolve_precision(precision, device)

    @classmethod
    def get_or_create(
        cls, existing: DualEncoder | None, spec: dict[str, Any], precision: str, device: torch.device
    ) -> DualEncoder:
        """Reuse an encoder, with the towers that it has loaded, until its model changes device or precision.

        Args:
            existing: The result of the previous call, if any.
            spec: The result of `fetch_encoder_spec`.
            precision: The requested precision of the vision tower.
            device: The model's current device.

        Returns:
            `existing` if it has that precision and device, and otherwise a new encoder.
        """
        encoder = cls(spec, precision, device)
        if existing and (existing.precision, existing.device) == (encoder.precision, encoder.device):
            return existing
        return encoder

    @property
    def weights_fingerprint(self) -> str:
        """A hash of the encoder that depends on neither its location nor its precision."""
        return compute_fingerprint(self.spec | {"name": None})

    @property
    def image_fingerprint(self) -> str:
        """A hash of all that the image embeddings depend on."""
        return compute_fingerprint([self.weights_fingerprint, self.precision])

    def embed_images(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Compute the global embedding of each image.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).

        Returns:
            Unit vectors, of shape (N, width).
        """
        return self.encode_images(pixel_values, grid=0).embeddings[:, 0]

    def encode_images(self, pixel_values: torch.Tensor, grid: int) -> VisionOutput:
        """Embed each image and its patches in one forward pass.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).
            grid: The number of patches along each side. With 0, only the whole image is embedded.

        Returns:
            The embeddings and the token statistics.
        """
        network = self._vision_network  # loaded here, so that the threads do not each load it
        mean = torch.tensor(self.spec["mean"], device=self.device)[:, None, None]
        std = torch.tensor(self.spec["std"], device=self.device)[:, None, None]

        def encode_batch(batch: torch.Tensor) -> VisionOutput:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                pixels = (batch.to(self.device) / 255 - mean) / std
                output = network.vision_model(pixel_values=pixels, output_hidden_states=True)
                return pool_vision_output(network, output, grid, apply_linear)

        if self.device.type == "cpu":
            outputs = map_cpu_batches(encode_batch, pixel_values, _CPU_IMAGE_BATCH_SIZE)
        else:
            outputs = list(map(encode_batch, pixel_values.split(_ACCELERATOR_BATCH_SIZE)))
        return VisionOutput(
            embeddings=torch.cat([output.embeddings for output in outputs]),
            token_statistics=torch.cat([output.token_statistics for output in outputs]),
        )

    @torch.no_grad()
    def encode_texts(self, texts: list[str]) -> torch.Tensor:
        """Embed texts. They are lowercased and padded to the maximum length, as SigLIP is inaccurate otherwise.

        Args:
            texts: N texts, none of which exceeds the text tower's maximum length.

        Returns:
            Unit vectors, of shape (N, width).
        """
        max_length = self._text_network.config.text_config.max_position_embeddings
        tokenizer = self._tokenizer
        sequences = [tokenizer.encode(text.lower()) for text in texts]
        for text, sequence in zip(texts, sequences, strict=True):
            if len(sequence) > max_length:
                raise ValueError(f"{text!r:.80} is past the encoder's limit of {max_length} tokens. Shorten it")
        input_ids = torch.tensor([ids + [tokenizer.pad_token_id] * (max_length - len(ids)) for ids in sequences])
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        attention_mask = torch.arange(max_length) < lengths[:, None]

        batch_size = _CPU_TEXT_BATCH_SIZE if self.device.type == "cpu" else _ACCELERATOR_BATCH_SIZE
        id_batches = input_ids.to(self.device).split(batch_size)
        mask_batches = attention_mask.to(self.device).split(batch_size)
        embeddings = []
        with torch.autocast(self.device.type, enabled=False):
            for batch_ids, batch_mask in zip(id_batches, mask_batches, strict=True):
                mask = batch_mask if tokenizer.uses_attention_mask else None
                embeddings.append(self._text_network.get_text_features(batch_ids, attention_mask=mask).pooler_output)
        return F.normalize(torch.cat(embeddings))

    def load_vision_tower(self) -> Any:
        """Load a float32 copy of the vision tower.

        Returns:
            The network, on the CPU and without its `text_model`.
        """
        return self._load_tower(without="text_model")

    def load_image_processor(self) -> Any:
        """Load the image processor that the encoder was published with.

        Returns:
            An image processor of transformers.
        """
        with wrap_download_errors(self._directory):
            return AutoImageProcessor.from_pretrained(self._directory)

    @cached_property
    def _directory(self) -> str:
        return _download_encoder(self.spec["name"], self.spec["revision"])

    def _load_tower(self, without: str) -> Any:
        """Return the network without the submodule `without`. Weights are memory-mapped, so only used ones are read."""
        with MODEL_LOAD_LOCK, wrap_download_errors(self._directory):
            config = AutoConfig.from_pretrained(self._directory)

            class SingleTowerModel(MODEL_MAPPING[type(config)]):  # type: ignore[misc]
                _keys_to_ignore_on_load_unexpected: ClassVar = [f"^{without}"]

                def __init__(self, config: Any) -> None:
                    super().__init__(config)
                    delattr(self, without)

            network = SingleTowerModel.from_pretrained(
                self._directory, config=config, dtype=torch.float32, **LOAD_OPTIONS
            )
        return patch_linear_layers(network).requires_grad_(False)

    @cached_property
    def _vision_network(self) -> Any:
        network = self.load_vision_tower()
        tower = network.vision_model
        if self.precision == "int8":
            quantize_network(tower.encoder)
        if self.precision == "bfloat16" or (self.precision == "int8" and has_fast_bf16(use_cpu=True)):
            for module in tower.children():
                is_pooling_head = module is getattr(tower, "head", None)
                module.to(torch.float32 if is_pooling_head else torch.bfloat16)
        # The patch embeddings are transposed. The residual stream would keep that layout, which every block would copy.
        tower.embeddings.register_forward_hook(lambda _module, _inputs, embeddings: embeddings.contiguous())
        # Freeing so large a block raises glibc's mmap threshold. It then reuses memory between layers, which saves a
        # sixth of the time.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        tower.use_head = False  # `pool_windows` applies the head
        return network.to(self.device)

    @cached_property
    def _text_network(self) -> Any:
        # Always float32, so that text embeddings are equal on all machines and the embedding table is never copied.
        return self._load_tower(without="vision_model").to(self.device)

    @cached_property
    def _tokenizer(self) -> _TextTowerTokenizer:
        tokenizer_config = json.loads(Path(self._directory, "tokenizer_config.json").read_bytes())
        sentencepiece_path = Path(self._directory, "tokenizer.model")  # transformers alone does not download it
        if tokenizer_config.get("tokenizer_class") != "GemmaTokenizer" or not sentencepiece_path.is_file():
            tokenizer = AutoTokenizer.from_pretrained(self._directory)
            uses_attention_mask = "attention_mask" in tokenizer.model_input_names
            return _TextTowerTokenizer(tokenizer.encode, tokenizer.pad_token_id, uses_attention_mask)
        # From this file, SigLIP 2's tokenizer loads in a twentieth of the time and a tenth of the memory.
        sentencepiece = import_optional_module("sentencepiece", "sentencepiece")
        tokenizer = sentencepiece.SentencePieceProcessor(str(sentencepiece_path))
        encode = partial(tokenizer.encode, add_eos=True)
        return _TextTowerTokenizer(encode, tokenizer.pad_id(), uses_attention_mask=False)
