"""Torch's fused layers for inference stay on a GPU."""

import copy
import math

import pytest
import torch
from torch import nn

import eagerbackend as eb
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:enable_nested")
PADDING = torch.arange(5) >= torch.tensor([[4], [2], [0]])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


def check_layer(gpu, layer, call, *operands):
    with torch.no_grad():
        expected = call(copy.deepcopy(layer.eval()), *operands)
        with eb.configure(strict=True):
            assert_same(call(*eb.to((layer, *operands), gpu)), expected)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8))


@pytest.mark.parametrize("options", [{"norm_first": True}, {}, {"activation": "gelu"}])
@pytest.mark.parametrize(
    "masks", [(), (None, PADDING), (CAUSAL, PADDING), (None, PADDING.flip(1)), (CAUSAL,)]
)
def test_an_encoder(gpu, masks, options):
    check_layer(gpu, encoder(**options), nn.Module.__call__, torch.randn(3, 5, 8), *masks)


def test_padding_may_hold_anything_and_is_read_as_one_flag(gpu):
    x = torch.randn(3, 5, 8).masked_fill(PADDING.unsqueeze(2), math.nan)
    check_layer(gpu, encoder(), nn.Module.__call__, x, None, PADDING)
    assert eb.stats().bytes_to_host <= x.nbytes + 1


def test_a_hook_sees_the_sequences_without_their_padding(gpu):
    def call(model, *operands):
        seen = []
        model.layers[0].register_forward_hook(lambda layer, given, result: seen.append(result))
        return model(*operands), seen[0].unbind(), seen[0].to_padded_tensor(7.0)

    check_layer(gpu, encoder(), call, torch.randn(2, 5, 8), None, PADDING[:2])


@pytest.mark.parametrize("options", [{"need_weights": False}, {}, {"average_attn_weights": False}])
def test_attention(gpu, options):
    def call(layer, x, padding):
        return layer(x, x, x, **options), layer(x, x, x, padding, **options)

    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    check_layer(gpu, layer, call, torch.randn(3, 5, 8), PADDING)
