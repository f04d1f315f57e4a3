"""``torch.autocast("iree")``. Its ops are those that torch documents for CUDA."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import nn_internals, torch_internals
from eagerbackend._devices import registry

_IN_HALVES = """addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot
    linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell"""
_IN_FLOAT32 = """acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity cross_entropy_loss cumprod cumsum dist erfinv exp expm1
    group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_matrix_norm
    linalg_vector_norm log log10 log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d nll_loss_nd norm pdist
    poisson_nll_loss pow prod reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softmax
    softplus sum tan triplet_margin_loss"""
_IN_THE_WIDEST = """addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add
    tensordot vdot"""
_CAST = (torch.float16, torch.bfloat16, torch.float32)

_Policy = Callable[[list[torch.dtype]], torch.dtype]
_POLICIES: dict[str, _Policy] = {
    _IN_HALVES: lambda given: torch.get_autocast_dtype(registry.torch_type),
    _IN_FLOAT32: lambda given: torch.float32,
    _IN_THE_WIDEST: lambda given: functools.reduce(torch.promote_types, given),
}


def _is_cast(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in _CAST and x.device.type == registry.torch_type


def _call(op: Callable[..., Any], policy: _Policy, /, *args: Any, **kwargs: Any) -> Any:
    leaves, rebuild = nn_internals.flatten_nested((args, kwargs))
    given = [x.dtype for x in leaves if _is_cast(x)]
    torch.set_autocast_enabled(registry.torch_type, False)
    try:
        args, kwargs = rebuild([x.to(policy(given)) if _is_cast(x) else x for x in leaves])
        return op(*args, **kwargs)
    finally:
        torch.set_autocast_enabled(registry.torch_type, True)


def register(kernels: torch.library.Library, fallbacks: torch.library.Library, key: str) -> None:
    fallbacks.fallback(torch.library.fallthrough_kernel, f"Autocast{key}")
    for names, policy in _POLICIES.items():
        for packet in (getattr(torch.ops.aten, name) for name in names.split()):
            for op in map(functools.partial(getattr, packet), packet.overloads()):
                if not torch_internals.schema_of(op).is_mutable:
                    kernels.impl(op, functools.partial(_call, op, policy), f"Autocast{key}")
