"""Deep models so narrow that native torch spends its time in Python and dispatch.

On a fast GPU that is all that a real model's step costs. Each `work_*` takes torch's device and
returns a step that ends with one read. No step branches on a value, so the kernels can be dropped.
"""

import torch
import torch.nn.functional as F
from torch import nn

_NARROW = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 64}
_HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1}


def llama(**sizes):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**sizes))


def training_step(model, optimizer, tokens):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def work_decode(device):
    """A prompt of four tokens and then eight more, with a growing cache."""
    model = llama(num_hidden_layers=24, **_NARROW, **_HEADS).eval().to(device)
    tokens = torch.arange(12)[None]

    @torch.inference_mode()
    def step():
        out = model(tokens[:, :4].to(device))
        for i in range(4, 12):
            out = model(tokens[:, i : i + 1].to(device), past_key_values=out.past_key_values)
        return out.logits.sum().item()

    return step


def work_train(device):
    model = llama(num_hidden_layers=8, **_NARROW, **_HEADS).to(device)
    tokens = torch.randint(256, (1, 8))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    return lambda: training_step(model, optimizer, tokens.to(device))


def work_simulate(device):
    """400 small elementwise ops, with views and constants made on the device."""
    state = torch.rand(32, 4).to(device)

    def step():
        x = state
        for i in range(40):
            force = torch.full((32, 2), 0.01 * i, device=device) - F.silu(x[:, :2]) * 0.1
            x = torch.cat([x[:, :2] + 0.01 * x[:, 2:], (x[:, 2:] + force).clamp(-1, 1)], 1)
        return x.sum().item()

    return step
