"""Real models, used as people use them.

Each ``work_*(prepare)`` does its set-up and returns ``step``; ``step()`` does one unit of work and
returns a tensor or a list of tensors. A fresh ``work_*()`` replays the same sequence, and a correct
backend agrees with native torch to 1e-3 after three steps. ``prepare`` is applied to the module
that a user would hand to ``torch.compile``; the backend needs nothing done to it.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

WORDS = (
    "a small ferry crosses the lake twice a day and carries letters, bread and the odd goat to "
    "the villages on the far shore, where the road has been washed out since the autumn floods"
).split() * 5


def unchanged(module):
    return module


def descend(loss, model, optimizer):
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return torch.tensor(loss.item())


def work_sentiment(prepare=unchanged):
    """Classify 8 reviews with DistilBERT. No padded length comes twice in 40 steps."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = prepare(AutoModelForSequenceClassification.from_pretrained(name).eval())
    requests = itertools.count()

    def step():
        longest = 16 + 17 * next(requests) % 40
        texts = [" ".join(WORDS[i : i + longest - i]) for i in range(8)]
        with torch.inference_mode():
            return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(-1)

    return step


def work_chat(prepare=unchanged):
    """Eight greedy tokens from SmolLM2-135M. Each prompt, and so each cache length, is new."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = prepare(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval())
    requests = itertools.count()

    def step():
        prompt = tokenizer(" ".join(WORDS[: 6 + 7 * next(requests) % 25]), return_tensors="pt")
        return model.generate(**prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False)

    return step


def work_image_features(prepare=unchanged):
    """Embed one 224 x 224 image with DINOv2-small."""
    from transformers import AutoModel

    torch.manual_seed(0)
    model = prepare(AutoModel.from_pretrained("facebook/dinov2-small").eval())
    image = F.interpolate(torch.randn(1, 3, 14, 14), size=224, mode="bicubic")

    def step():
        with torch.no_grad():
            return model(pixel_values=image).pooler_output

    return step


def work_llama_train(prepare=unchanged):
    """One step of a 4-layer Llama with grouped heads: AdamW, clipping, loss.item()."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=192,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
        use_cache=False,
    )
    model = prepare(LlamaForCausalLM(config))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    def step():
        tokens = torch.randint(1, 9, (4, 128)).cumsum(1)
        return descend(model(input_ids=tokens, labels=tokens).loss, model, optimizer)

    return step


def work_convnext_train(prepare=unchanged):
    """One SGD step of a small ConvNeXt (depthwise 7 x 7, channel layer norm) on 16 images."""
    from transformers import ConvNextConfig, ConvNextForImageClassification

    torch.manual_seed(0)
    config = ConvNextConfig(
        num_stages=3, hidden_sizes=[32, 64, 128], depths=[1, 2, 1], num_labels=10, patch_size=2
    )
    model = prepare(ConvNextForImageClassification(config))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = torch.randn(16, 3, 48, 48), torch.randint(10, (16,))

    def step():
        loss = model(pixel_values=images, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def work_policy_rollout(prepare=unchanged):
    """Fifty steps of 64 pendulums under a small recurrent policy, then backward through all."""
    torch.manual_seed(0)

    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRUCell(3, 32), nn.Linear(32, 1)

        def forward(self, angle, speed, memory):
            memory = self.cell(torch.stack([angle.sin(), angle.cos(), speed], 1), memory)
            torque = 2 * self.head(memory).tanh().squeeze(1)
            speed = (speed + 0.05 * (3 * torque - 4 * angle.sin())).clamp(-8, 8)
            return angle + 0.05 * speed, speed, memory, (angle**2 + 0.1 * speed**2).mean()

    policy = prepare(Policy())
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)

    def step():
        angle, speed, memory, cost = torch.rand(64) * 2 - 1, torch.zeros(64), torch.zeros(64, 32), 0
        for _ in range(50):
            angle, speed, memory, more = policy(angle, speed, memory)
            cost = cost + more / 50
        optimizer.zero_grad()
        cost.backward()
        optimizer.step()
        return cost.detach()

    return step
