"""Dense encoders of a document's text, and their self-supervised training on the training documents."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice

import torch
from torch import nn
from torch.nn import functional as F
from tqdm.auto import tqdm
from transformers import BertConfig, BertModel

from latentlang.models.common.layers import patch_linear_layers
from latentlang.models.common.pretrained import fetch_network, get_network_spec, has_fast_bf16, rebuild_network
from latentlang.models.common.tokenization import UNK_TOKEN_ID
from latentlang.models.documents.text_encoding import (
    POOLINGS,
    PassageSpec,
    TermBatch,
    TermVocabulary,
    split_into_windows,
)

from .configuration_linear_document import LinearDocumentConfig

_MAX_TOKENS_PER_BATCH = 2048
_PAD_TO_MULTIPLE_OF = 8

_SENT2VEC_BATCH_SIZE = 64
_SENT2VEC_NEGATIVE_COUNT = 64
_SENT2VEC_WINDOW_LENGTH = 40  # words
_BERT_BATCH_SIZE = 32
_MASKING_PROBABILITY = 0.15


class Sent2Vec(nn.Module):
    """The mean of a text's word and bigram vectors (Pagliardini et al. 2018).

    Args:
        size: The vocabulary size of a saved model. `fit_sent2vec` resizes the buffers.
    """

    width = 100
    vectors: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.vocabulary = TermVocabulary(size)
        self.register_buffer("vectors", torch.zeros(size, self.width))

    def forward(self, words: TermBatch) -> torch.Tensor:
        """Embed documents.

        Args:
            words: The hashed words of B documents.

        Returns:
            The embeddings, of shape (B, width).
        """
        offsets = words.lengths.cumsum(0) - words.lengths
        sums = self.vectors.new_zeros(len(words.lengths), self.width)
        for terms in (words, words.to_bigrams()):
            indices, is_known = self.vocabulary.get_term_indices(terms)
            sums += F.embedding_bag(indices, self.vectors, offsets, mode="sum", per_sample_weights=is_known.to(sums))
        return sums / words.lengths.clamp(min=1)[:, None]


def _create_small_bert(vocab_size: int) -> nn.Module:
    config = BertConfig(
        vocab_size=vocab_size,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=256,
        initializer_range=0.08,  # the default of 0.02 suits a width of 768. At 128, almost no signal reaches [CLS]
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return patch_linear_layers(BertModel(config))


class TransformerTextEncoder(nn.Module):
    """A transformer that encodes each text as one vector.

    Args:
        config: The network is created and recorded in its `specs`, or else rebuilt from that record.
        name: "encoder" for the pretrained `config.encoder`, or "bert" for a small BERT that `fit_bert` trains.
    """

    def __init__(self, config: LinearDocumentConfig, name: str) -> None:
        super().__init__()
        is_pretrained = name == "encoder"
        if name in config.specs:
            self.network = rebuild_network(config.specs[name])
        elif is_pretrained:
            self.network = fetch_network(config.encoder)
        else:
            self.network = _create_small_bert(config.specs["tokens"])
        config.specs.setdefault(name, get_network_spec(self.network))
        self.network_spec = config.specs[name]
        self.width = self.network.config.hidden_size
        self.allows_bf16 = is_pretrained and config.encoder_precision == "auto"
        self.passage_spec: PassageSpec | None = config.specs.get("passages") if is_pretrained else None
        if self.passage_spec:
            self.pooling = self.passage_spec["pooling"]
        else:
            config.check_max_tokens(getattr(self.network.config, "max_position_embeddings", None))
            self.pooling = "mean" if is_pretrained else "cls"

    @property
    def uses_bf16(self) -> bool:
        """Whether the network runs under bfloat16 autocast."""
        is_float32 = self.network.dtype == torch.float32  # otherwise the user has chosen a dtype
        return self.allows_bf16 and is_float32 and has_fast_bf16(self.network.device.type == "cpu")

    @property
    def spec(self) -> list[object]:
        """All that the output depends on, except the weights. It is hashed into the keys of the feature cache."""
        return [self.network_spec, self.passage_spec, self.uses_bf16]

    def compute_hidden_states(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Run the network.

        Args:
            input_ids: Of shape (B, T), padded with -1.

        Returns:
            The last hidden states, of shape (B, T, width).
        """
        attention_mask = input_ids >= 0
        input_ids = input_ids.where(attention_mask, self.network.config.pad_token_id or 0)
        return self.network(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Embed texts. The embedding of a long passage is the mean over its windows.

        Args:
            input_ids: Of shape (B, T), padded with -1.

        Returns:
            The float32 embeddings, of shape (B, width).
        """
        if not self.passage_spec:
            max_length = int((input_ids >= 0).sum(1).max())
            return self._embed_batch(input_ids[:, :max_length])
        windows, passage_indices = split_into_windows(input_ids, self.passage_spec)
        embeddings = self._embed_windows(windows, self.passage_spec["window"])
        sums = embeddings.new_zeros(len(input_ids), self.width).index_add(0, passage_indices, embeddings)
        return sums / passage_indices.bincount()[:, None]

    def _embed_batch(self, input_ids: torch.Tensor) -> torch.Tensor:
        with torch.autocast(input_ids.device.type, torch.bfloat16) if self.uses_bf16 else nullcontext():
            hidden_states = self.compute_hidden_states(input_ids)
        return POOLINGS[self.pooling](hidden_states.float(), (input_ids >= 0)[..., None])

    def _embed_windows(self, windows: torch.Tensor, max_length: int) -> torch.Tensor:
        # A window's padding depends only on its own length. In bfloat16, other padding would change the rounding.
        multiples = ((windows >= 0).sum(1).cpu() / _PAD_TO_MULTIPLE_OF).ceil().long()
        padded_lengths = (multiples * _PAD_TO_MULTIPLE_OF).clamp(max=max_length)
        windows = F.pad(windows, (0, _PAD_TO_MULTIPLE_OF), value=-1)
        embeddings: list[torch.Tensor] = []
        for length in padded_lengths.unique().tolist():
            bucket = windows[(padded_lengths == length).to(windows.device), :length]
            embeddings += map(self._embed_batch, bucket.split(_MAX_TOKENS_PER_BATCH // length))
        return torch.cat(embeddings)[padded_lengths.argsort(stable=True).argsort()]


def _run_optimizer(
    losses: Iterator[torch.Tensor], optimizer: torch.optim.Optimizer, step_count: int, model_name: str
) -> None:
    for loss in tqdm(
        islice(losses, step_count), f"Training {model_name}", step_count, leave=False, delay=2, disable=None
    ):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def fit_sent2vec(model: Sent2Vec, batches: list[TermBatch], max_vocabulary: int, step_count: int) -> None:
    """Train sent2vec to predict each word from the mean of the rest of its window, with negative sampling.

    Args:
        model: The encoder, whose vocabulary and vectors are replaced.
        batches: The hashed words of the training documents.
        max_vocabulary: The maximum number of words and bigrams.
        step_count: The number of gradient steps.
    """
    model.vocabulary.fit((terms for words in batches for terms in (words, words.to_bigrams())), max_vocabulary)
    vocab_size, device = len(model.vocabulary.hashes), model.vectors.device
    words = TermBatch(
        torch.cat([batch.hashes for batch in batches]).to(device),
        torch.cat([batch.lengths for batch in batches]).to(device),
    )
    # Training runs on the CPU, as not every device supports sparse gradients.
    word_ids, is_known_word = (tensor.cpu() for tensor in model.vocabulary.get_term_indices(words))
    bigram_ids, is_known_bigram = (tensor.cpu() for tensor in model.vocabulary.get_term_indices(words.to_bigrams()))
    document_indices = words.document_indices.cpu()
    source_embedding = nn.Embedding(vocab_size, model.width, sparse=True)
    target_embedding = nn.Embedding(vocab_size, model.width, sparse=True)
    nn.init.normal_(source_embedding.weight, std=0.1)
    nn.init.zeros_(target_embedding.weight)
    sampling_weights = word_ids[is_known_word].bincount(minlength=vocab_size).sqrt()

    def iter_losses() -> Iterator[torch.Tensor]:
        while is_known_word.any():
            centers = torch.randint(len(word_ids), (_SENT2VEC_BATCH_SIZE, 1))
            window = centers + torch.arange(_SENT2VEC_WINDOW_LENGTH) - _SENT2VEC_WINDOW_LENGTH // 2
            positions = window.clamp(0, len(word_ids) - 1)
            is_in_document = (positions == window) & (document_indices[positions] == document_indices[centers])
            word_mask = is_in_document & is_known_word[positions]
            bigram_mask = is_in_document & is_known_bigram[positions]
            word_vectors = source_embedding(word_ids[positions]) * word_mask[..., None]
            bigram_vectors = source_embedding(bigram_ids[positions]) * bigram_mask[..., None]

            # A word's context excludes the word and the two bigrams that contain it.
            window_sums = (word_vectors + bigram_vectors).sum(1, keepdim=True)
            context_sums = window_sums - word_vectors - bigram_vectors - F.pad(bigram_vectors[:, 1:], (0, 0, 0, 1))
            contexts = (context_sums / is_in_document.sum(1)[:, None, None])[word_mask]

            positive_logits = (contexts * target_embedding(word_ids[positions][word_mask])).sum(1)
            negative_ids = sampling_weights.multinomial(_SENT2VEC_NEGATIVE_COUNT, replacement=True)
            negative_logits = contexts @ target_embedding(negative_ids).T
            word_losses = F.softplus(-positive_logits) + 10 * F.softplus(negative_logits).mean(1)
            yield word_losses.sum() / _SENT2VEC_BATCH_SIZE

    optimizer = torch.optim.SparseAdam([source_embedding.weight, target_embedding.weight], 0.02)
    _run_optimizer(iter_losses(), optimizer, step_count, "sent2vec")
    model.vectors = source_embedding.weight.detach().to(device)


def fit_bert(encoder: TransformerTextEncoder, batches: list[torch.Tensor], step_count: int) -> None:
    """Train a BERT by masked language modeling. [CLS] predicts the masked words too, so that it represents the text.

    Args:
        encoder: The encoder of the feature "bert", which is trained in place.
        batches: The token ids of the training documents, each of shape (B, T), padded with -1.
        step_count: The number of gradient steps.
    """
    max_length = max(batch.shape[1] for batch in batches)
    all_input_ids = torch.cat([F.pad(batch, (0, max_length - batch.shape[1]), value=-1) for batch in batches])
    network = encoder.network.train().requires_grad_()
    word_embedding = network.get_input_embeddings()

    def iter_losses() -> Iterator[torch.Tensor]:
        while True:
            input_ids = all_input_ids[torch.randint(len(all_input_ids), (_BERT_BATCH_SIZE,))].to(network.device)
            input_ids = input_ids[:, : int((input_ids >= 0).sum(1).max())]
            is_token = input_ids >= 0
            # Special tokens get the highest draw. The token with each row's lowest draw is always masked.
            draws = torch.rand(input_ids.shape, device=input_ids.device).masked_fill(input_ids <= UNK_TOKEN_ID, 1)
            is_masked = (draws < _MASKING_PROBABILITY) | ((draws == draws.amin(1, keepdim=True)) & is_token)
            hidden_states = encoder.compute_hidden_states(input_ids.masked_fill(is_masked, UNK_TOKEN_ID))
            queries = torch.cat([hidden_states[is_masked], hidden_states[is_masked.nonzero()[:, 0], 0]])

            # The softmax is over the words of the batch, not the whole vocabulary. Their log counts replace an output
            # bias, without which every state collapses onto the frequent words.
            candidate_ids, counts = input_ids[is_token].unique(return_counts=True)
            logits = queries @ word_embedding(candidate_ids).T + counts.log()
            labels = torch.searchsorted(candidate_ids, input_ids[is_masked]).repeat(2)
            yield F.cross_entropy(logits, labels)

    _run_optimizer(iter_losses(), torch.optim.AdamW(network.parameters(), 1e-3, fused=True), step_count, "BERT")
    network.eval().requires_grad_(False)
