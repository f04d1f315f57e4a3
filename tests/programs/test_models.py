"""Pretrained models, loaded by name, against native torch."""

import pytest
import torch
import transformers

import eagerbackend as eb
from benchmarks.programs import ALL, MAIN, MORE_MODELS, VARIETY
from tests.covering import long_except
from tests.support import assert_same, pretrained

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A kernel is compiled once.", "Fusion saves trips to memory, which are slow."]


def both_ways(program, device):
    expected = pretrained(program)
    with eb.backend(device):
        actual = program()
        eb.synchronize()
    assert eb.stats().compiled_ops > sum(eb.stats().fallback_ops.values()) / 2
    return actual, expected


# One of each kind: a chain, a stencil, reductions, masks, training, and generation.
KINDS = "black_scholes heat_stencil kmeans_step julia_set cnn_train distilgpt2_generate".split()


@pytest.mark.parametrize("name", long_except(KINDS, [*MAIN, *VARIETY, *MORE_MODELS]))
def test_workload(name):
    def three_steps():
        step = ALL[name]()
        return [step() for _ in range(3)]

    assert_same(*both_ways(three_steps, "cpu"), rtol=1e-3, atol=1e-3)


def load_mini_lm():
    batch = transformers.AutoTokenizer.from_pretrained(MINI_LM)(
        SENTENCES, padding=True, return_tensors="pt"
    )
    return transformers.AutoModel.from_pretrained(MINI_LM), batch


def embed(model, batch):
    mask = batch["attention_mask"][..., None]
    pooled = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    return torch.nn.functional.normalize(pooled)


def test_sentence_embeddings():
    assert_same(*both_ways(torch.inference_mode()(lambda: embed(*load_mini_lm())), "cpu"))


@pytest.mark.long
def test_fine_tuning_and_saving(tmp_path):
    def fine_tune():
        torch.manual_seed(0)
        model, batch = load_mini_lm()
        model = eb.to(model, "cpu") if eb.get_backend() else model
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=2e-5), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(1 - torch.dot(*embed(model, batch)))
            losses[-1].backward()
            optimizer.step()
        model.save_pretrained(folder := tmp_path / str(eb.get_backend()))
        return losses, embed(transformers.AutoModel.from_pretrained(folder), batch)

    assert_same(*both_ways(fine_tune, "cpu"), rtol=1e-3, atol=1e-3)
