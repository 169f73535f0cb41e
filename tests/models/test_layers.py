"""Each optimized layer matches its reference implementation."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.models.siglip.modeling_siglip import SiglipMultiheadAttentionPoolingHead, SiglipVisionConfig

from latentlang.models.common import quantization
from latentlang.models.common.layers import Standardizer, patch_linear_layers
from latentlang.models.common.parallel import map_cpu_batches
from latentlang.models.image_classifier.scoring import compute_patch_masks, pool_windows


def compute_output_and_gradients(layer, inputs):
    output = layer(inputs)
    return output, *torch.autograd.grad(output.square().mean(), [inputs, *layer.parameters()])


def test_patched_linear_layer_matches_torch_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr("latentlang.models.common.layers.PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    torch.manual_seed(0)
    layer, inputs = nn.Linear(600, 500), torch.randn(3, 20, 600, requires_grad=True)
    actual = compute_output_and_gradients(patch_linear_layers(copy.deepcopy(layer)), inputs)
    torch.testing.assert_close(actual, compute_output_and_gradients(layer, inputs), atol=1e-3, rtol=1e-4)


def test_running_statistics_converge_to_batch_statistics():
    torch.manual_seed(0)
    standardizer, features = Standardizer(3), 5 + 2 * torch.randn(50, 3)
    for _ in range(150):
        training_output = standardizer.standardize_by_batch(features)
    torch.testing.assert_close(standardizer(features), training_output, atol=1e-4, rtol=0)


def test_window_pooling_matches_siglip_head_on_window_tokens():
    torch.manual_seed(0)
    config = SiglipVisionConfig(hidden_size=12, num_attention_heads=3, intermediate_size=8)
    head, tokens = SiglipMultiheadAttentionPoolingHead(config).eval(), torch.randn(2, 16, 12)
    nn.init.normal_(head.attention.in_proj_bias)
    windows = [list(range(16)), [0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]
    actual = pool_windows(head, tokens, torch.cat([torch.ones(1, 16), compute_patch_masks(4, 2)]))
    torch.testing.assert_close(actual, torch.stack([head(tokens[:, window]) for window in windows], 1))
    # A token on a patch boundary is weighted by its overlap with each patch.
    assert compute_patch_masks(3, 2)[0].tolist() == [1, 0.5, 0, 0.5, 0.25, 0, 0, 0, 0]


@given(st.sampled_from([0, 1, 70]), st.integers(1, 40), st.integers(1, 20), st.sampled_from([0, 1e-6, 1, 1e4]))
def test_int8_product_matches_float_product(row_count, width, output_count, scale):
    torch.manual_seed(0)
    inputs = torch.randint(-127, 128, (row_count, 49, width), dtype=torch.int8)
    weight = scale * torch.randn(output_count, width)
    expected = inputs.double() @ weight.double().T
    with patch.object(quantization, "_MIN_INTEGER_PRODUCT_INPUTS", 1000):  # so that small inputs take both paths
        actual = quantization.apply_linear_to_int8(inputs, weight)
    torch.testing.assert_close(actual, expected.float(), atol=5e-3 * scale, rtol=1e-5)


@given(st.integers(1, 30), st.integers(1, 3), st.integers(1, 5))
def test_parallel_batches_keep_row_order_and_other_threads_settings(row_count, thread_count, max_batch_size):
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        outputs = map_cpu_batches(lambda rows: (rows, torch.get_num_threads()), torch.arange(row_count), max_batch_size)
        with ThreadPoolExecutor(1) as pool:
            assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == thread_count
    finally:
        torch.set_num_threads(original_thread_count)
    batches, batch_thread_counts = zip(*outputs, strict=True)
    assert torch.cat(batches).tolist() == list(range(row_count))
    assert all(1 <= len(batch) <= max_batch_size for batch in batches)
    assert set(batch_thread_counts) == {1 if row_count >= 2 * thread_count else thread_count}
