"""GRU encoding and decoding, optimized for a small vocabulary.

The input projection of each token is precomputed as a lookup table. Sequences form a prefix tree, and the state of
each distinct prefix (a node) is computed once.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, override

import torch
from torch import nn
from torch.nn import functional as F

from latentlang.models.common.layers import apply_linear
from latentlang.models.common.tokenization import BOS_TOKEN_ID, EOS_TOKEN_ID, PAD_TOKEN_ID, UNK_TOKEN_ID

type _Projection = Callable[[torch.Tensor], torch.Tensor]
type _PendingGradients = dict[int, tuple[torch.Tensor, torch.Tensor]]  # the input and output gradient by position

_CPU_CHUNK_SIZE = 512  # rows. Fewer make the products slower, and more make the gates leave the CPU cache
_UPDATE_GATE_BIAS = 2


def create_gru(hidden_size: int) -> nn.GRU:
    """Create a GRU whose update gate is biased toward keeping the previous state.

    With torch's default initialization, a decoder first learns to ignore its initial state.

    Args:
        hidden_size: The size of both the input and the state.

    Returns:
        A single-layer, batch-first GRU.
    """
    gru = nn.GRU(hidden_size, hidden_size, batch_first=True)
    *_, state_bias = gru.all_weights[0]
    with torch.no_grad():
        state_bias[hidden_size : 2 * hidden_size] += _UPDATE_GATE_BIAS
    return gru


def run_gru(
    gru: nn.GRU, embedding: nn.Embedding, input_ids: torch.Tensor, initial_states: torch.Tensor | None = None
) -> torch.Tensor:
    """Compute the GRU state after every token.

    Args:
        gru: A single-layer, batch-first GRU.
        embedding: The token embeddings.
        input_ids: Right-padded token ids, of shape (sequences, tokens).
        initial_states: Shape (sequences, hidden_size). By default, zeros.

    Returns:
        States of shape (sequences, tokens, hidden_size). Those at padding positions are undefined.
    """
    if input_ids.device.type == "cpu":
        node_states, node_indices = _encode_prefix_tree(gru, embedding, input_ids, initial_states)
        return F.embedding(node_indices, node_states)
    # On a GPU, building the prefix tree would force host synchronization. Autocast is disabled because it runs cuDNN's
    # GRU in fp16 even under bf16, where no loss scaling protects the gradients.
    with torch.autocast(input_ids.device.type, enabled=False):
        if initial_states is not None:
            initial_states = initial_states[None].to(embedding.weight.dtype)
        return gru(embedding(input_ids), initial_states)[0]


def encode_sequences(gru: nn.GRU, embedding: nn.Embedding, input_ids: torch.Tensor) -> torch.Tensor:
    """Compute the GRU state after the last token of each sequence.

    Args:
        gru: A single-layer, batch-first GRU.
        embedding: The token embeddings.
        input_ids: Right-padded token ids, of shape (sequences, tokens).

    Returns:
        States of shape (sequences, hidden_size).
    """
    rows = torch.arange(len(input_ids), device=input_ids.device)
    last_positions = (input_ids != PAD_TOKEN_ID).sum(1) - 1
    if input_ids.device.type != "cpu":
        return run_gru(gru, embedding, input_ids)[rows, last_positions]
    node_states, node_indices = _encode_prefix_tree(gru, embedding, input_ids, None)
    return node_states.index_select(0, node_indices[rows, last_positions])


@torch.no_grad()
def generate_tokens(
    gru: nn.GRU,
    embedding: nn.Embedding,
    lm_head: nn.Linear,
    initial_states: torch.Tensor,
    noise: torch.Tensor,
    temperature: float = 1.0,
) -> torch.Tensor:
    """Decode several sequences from each initial state, by inverse transform sampling.

    Args:
        gru: A single-layer GRU.
        embedding: The token embeddings.
        lm_head: Maps a state to next-token logits.
        initial_states: Shape (episodes, hidden_size).
        noise: The uniform random number in [0, 1) that samples each token, of shape (episodes, candidates, max_length).
            A negative value selects the most likely token.
        temperature: The divisor of the next-token logits.

    Returns:
        Token ids of shape (episodes, candidates, max_length + 2), from `<s>` to `</s>`, followed by padding.
    """
    episode_count, candidate_count, max_length = noise.shape
    noise, device = noise.flatten(0, 1), initial_states.device
    input_table, project_state = _prepare_projections(gru, embedding.weight)
    token_ids = torch.full((len(noise), max_length + 2), PAD_TOKEN_ID, device=device)
    token_ids[:, 0] = BOS_TOKEN_ID
    active_rows = torch.arange(len(noise), device=device)
    states, nodes = initial_states, active_rows // candidate_count
    for position in range(max_length):
        states, nodes = _extend_prefixes(input_table, project_state, states, nodes, token_ids[active_rows, position])
        logits = apply_linear(states, lm_head.weight, lm_head.bias).float() / temperature
        logits[:, :EOS_TOKEN_ID] = logits[:, UNK_TOKEN_ID] = -torch.inf  # `</s>` is the only special token allowed
        cdf = logits.softmax(1).cumsum(1)[nodes]
        quantiles = noise[active_rows, position, None]
        sampled_ids = (cdf <= quantiles * cdf[:, -1:]).sum(1)
        next_ids = torch.where(quantiles[:, 0] < 0, logits.argmax(1)[nodes], sampled_ids)
        token_ids[active_rows, position + 1] = next_ids

        is_unfinished = next_ids != EOS_TOKEN_ID
        active_rows, nodes = active_rows[is_unfinished], nodes[is_unfinished]
        if not len(active_rows):
            break
    token_ids[active_rows, -1] = EOS_TOKEN_ID
    return token_ids.unflatten(0, (episode_count, candidate_count))


def _encode_prefix_tree(
    gru: nn.GRU, embedding: nn.Embedding, input_ids: torch.Tensor, initial_states: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the state of each distinct prefix (nodes, hidden_size), and each token's node (sequences, tokens)."""
    distinct_ids, table_ids = input_ids.unique(return_inverse=True)
    input_table, project_state = _prepare_projections(gru, embedding(distinct_ids))
    if initial_states is None:
        states, nodes = input_table.new_zeros(1, gru.hidden_size), torch.zeros(len(input_ids), dtype=torch.long)
    else:
        states, nodes = initial_states, torch.arange(len(input_ids))

    active_rows = torch.arange(len(input_ids))
    node_indices = torch.zeros_like(input_ids)
    states_by_depth, node_count = [], 0
    max_length = int((input_ids != PAD_TOKEN_ID).sum(1).max())
    for position in range(max_length):
        has_token = input_ids[active_rows, position] != PAD_TOKEN_ID
        active_rows = active_rows[has_token]
        next_ids = table_ids[active_rows, position]
        states, nodes = _extend_prefixes(input_table, project_state, states, nodes[has_token], next_ids)
        node_indices[active_rows, position] = node_count + nodes
        states_by_depth.append(states)
        node_count += len(states)
    return torch.cat(states_by_depth), node_indices


def _prepare_projections(gru: nn.GRU, token_embeddings: torch.Tensor) -> tuple[torch.Tensor, _Projection]:
    """Return the input projection of each token (tokens, 3 * hidden_size), and the function that projects states."""
    input_weight, state_weight, input_bias, state_bias = gru.all_weights[0]
    input_table = F.linear(token_embeddings, input_weight, input_bias)
    return input_table, _bind_recurrent_parameters(apply_linear, weight=state_weight, bias=state_bias)


def _bind_recurrent_parameters(
    linear: Callable[..., torch.Tensor], weight: torch.Tensor, bias: torch.Tensor
) -> _Projection:
    """Return `partial(linear, weight=weight, bias=bias)`, with a faster backward pass.

    The input of each call must depend on the output of the previous call, so that the first call's backward runs last.
    """
    if not torch.is_grad_enabled():
        return partial(linear, weight=weight, bias=bias)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    weight, bias, positions = weight.to(dtype), bias.to(dtype), count()
    pending: _PendingGradients = {}
    return lambda states: _RecurrentLinearFunction.apply(
        states.to(dtype), weight, bias, linear, next(positions), pending
    )


class _RecurrentLinearFunction(torch.autograd.Function):
    """Computes the parameters' gradients for all positions in one product. Autograd would add up one for each."""

    @staticmethod
    @override
    def forward(
        ctx: Any,
        states: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        linear: Callable[..., torch.Tensor],
        position: int,
        pending: _PendingGradients,
    ) -> torch.Tensor:
        ctx.position, ctx.pending = position, pending
        ctx.save_for_backward(states, weight)
        return linear(states, weight, bias)

    @staticmethod
    @override
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        states, weight = ctx.saved_tensors
        ctx.pending[ctx.position] = (states, gradient)
        weight_gradient = bias_gradient = None
        if ctx.position == 0:
            all_states, all_gradients = map(torch.cat, zip(*ctx.pending.values(), strict=True))
            ctx.pending.clear()
            weight_gradient, bias_gradient = all_gradients.T @ all_states, all_gradients.sum(0)
        return gradient @ weight, weight_gradient, bias_gradient, None, None, None


def _extend_prefixes(
    input_table: torch.Tensor,
    project_state: _Projection,
    states: torch.Tensor,
    nodes: torch.Tensor,
    next_ids: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the distinct new states and each sequence's index in them, after token `next_ids[i]` from `nodes[i]`."""
    vocab_size = len(input_table)
    edges, new_nodes = (nodes * vocab_size + next_ids).unique(return_inverse=True)

    def compute_states(chunk: torch.Tensor) -> torch.Tensor:
        parents, edge_parents = (chunk // vocab_size).unique_consecutive(return_inverse=True)
        parent_states = states.index_select(0, parents) if len(parents) < len(states) else states
        cell_inputs = [project_state(parent_states), parent_states]
        if len(parents) < len(chunk):
            cell_inputs = [values.index_select(0, edge_parents) for values in cell_inputs]
        return _apply_gru_cell(input_table.index_select(0, chunk % vocab_size), *cell_inputs)

    if torch.is_grad_enabled() or not states.is_cpu:
        return compute_states(edges), new_nodes
    return torch.cat([compute_states(chunk) for chunk in edges.split(_CPU_CHUNK_SIZE)]), new_nodes


def _apply_gru_cell(
    projected_inputs: torch.Tensor, projected_states: torch.Tensor, states: torch.Tensor
) -> torch.Tensor:
    """Return the next states by the equations of `nn.GRUCell`, from projections of shape (rows, 3 * hidden_size)."""
    sizes = [2 * states.shape[1], states.shape[1]]
    input_gates, input_candidate = projected_inputs.split(sizes, 1)
    state_gates, state_candidate = projected_states.split(sizes, 1)
    reset_gate, update_gate = (input_gates + state_gates).sigmoid_().chunk(2, 1)
    candidate = torch.addcmul(input_candidate, reset_gate, state_candidate).tanh_()
    return torch.lerp(candidate, states.to(update_gate.dtype), update_gate)
