"""The benchmarks' kinds of model, at a small size, on a GPU with no fallback."""

import pytest
import torch
import transformers

import eagerbackend as eb
from benchmarks import models
from tests.support import assert_same

LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


def sentiment():
    config = transformers.DistilBertConfig(vocab_size=64, hidden_dim=48, **LAYER)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    with torch.inference_mode():
        mask = (torch.arange(9) < torch.tensor([[9], [5]])).long()
        return model(torch.randint(64, (2, 9)), attention_mask=mask).logits.softmax(-1)


def chat():
    config = transformers.LlamaConfig(
        vocab_size=64, intermediate_size=48, num_key_value_heads=2, **LAYER
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 64, (1, 6))
    return model.generate(prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False)


def image_features():
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=42, **LAYER)).eval()
    with torch.no_grad():
        return model(torch.randn(1, 3, 56, 56)).pooler_output


def convnext_train():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    model = transformers.ConvNextForImageClassification(config)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    model(torch.randn(2, 3, 16, 16), torch.tensor([0, 1])).loss.backward()
    optimizer.step()
    return list(model.parameters())


def policy_rollout():
    return models.work_policy_rollout()()


# A Llama's training step is in test_discrete_gpu.
@pytest.mark.long
@pytest.mark.parametrize("run", [sentiment, chat, image_features, convnext_train, policy_rollout])
def test_it_agrees_with_native(gpu, run):
    expected = run()
    torch.manual_seed(0)
    with eb.backend(gpu), eb.configure(strict=True):
        assert_same(run(), expected, rtol=1e-4, atol=1e-5)
    assert eb.stats().compiled_ops > 20
