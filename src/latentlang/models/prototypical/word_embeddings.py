"""Initial word embeddings from a pretrained text encoder."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import nn
from transformers import AutoTokenizer

from latentlang.models.common.layers import pad_sequences
from latentlang.models.common.pretrained import fetch_network, load_from_cache_first, wrap_download_errors

_WORD_BATCH_SIZE = 256


@torch.no_grad()
def compute_word_embeddings(text_encoder: str, words: Sequence[str], width: int) -> torch.Tensor:
    """Encode each word as a text of its own, and map the results linearly to `width` dimensions.

    The mapping keeps the `width` principal components, and rotates them so that all dimensions have a similar variance.

    Args:
        text_encoder: The Hub id or directory of a text encoder, or of an image-text encoder such as SigLIP.
        words: At least two words.
        width: The size of an embedding.

    Returns:
        Centered embeddings of shape (words, width), with a standard deviation of 1.
    """
    # A fixed seed, on a fork of the random state, so that the rest of a run is as without a text encoder.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        vectors = _encode_words(text_encoder, words)
        left_vectors, singular_values, _ = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
        components = (left_vectors * singular_values)[:, :width]
        embeddings = components @ nn.init.orthogonal_(torch.empty(components.shape[1], width))
    if not embeddings.std() > 1e-6 * vectors.abs().mean():
        raise ValueError(f"text_encoder={text_encoder!r} gives every word of the descriptions the same embedding")
    return embeddings / embeddings.std()


def _encode_words(text_encoder: str, words: Sequence[str]) -> torch.Tensor:
    """Return the mean of the last hidden states of each word's tokens, of shape (words, encoder width)."""
    network = fetch_network(text_encoder).eval()
    network = network.get_encoder() if network.config.is_encoder_decoder else getattr(network, "text_model", network)
    with wrap_download_errors(text_encoder):
        tokenizer = load_from_cache_first(AutoTokenizer.from_pretrained, text_encoder)
    vectors = []
    for batch in batched(words, _WORD_BATCH_SIZE, strict=False):
        input_ids = pad_sequences(tokenizer(list(batch))["input_ids"], -1)
        mask = input_ids >= 0
        states = network(input_ids=input_ids.clamp(min=0), attention_mask=mask.long()).last_hidden_state
        vectors.append((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))
    return torch.cat(vectors)
