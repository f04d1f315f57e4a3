"""The programs of `inference` and `models`, as cases for a GPU beside torch's own CUDA.

A GPU machine may have no network. So pretrained models get their configurations and tokenizers from
a folder that `save_models` has filled, and random weights.
"""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from benchmarks import inference, models
from benchmarks.gpu import HALF, SINGLE, Case, short

# With the class that each is loaded as, and whether its tokenizer is used.
PRETRAINED = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("AutoModelForSequenceClassification", False),
    "facebook/dinov2-small": ("AutoModel", False),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "AutoModelForSequenceClassification",
        True,
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", True),
}
STEPS = 9


def save_models(folder):
    import transformers

    for name, (_, has_tokenizer) in PRETRAINED.items():
        transformers.AutoConfig.from_pretrained(name).save_pretrained(folder / name)
        if has_tokenizer:
            transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder / name)


@contextlib.contextmanager
def models_from(folder):
    """Within it, the names of those models are folders. With no `folder`, the hub has them."""
    if not folder.exists():
        yield
        return
    import transformers

    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "models"))
        for name, (kind, _) in PRETRAINED.items():
            torch.manual_seed(0)
            config = transformers.AutoConfig.from_pretrained(copy / name)
            getattr(transformers, kind).from_config(config).save_pretrained(copy / name)
        with contextlib.chdir(copy):
            yield


def _mover(place, dtype):
    return functools.partial(
        tree_map_only, torch.Tensor, lambda x: place(x.to(dtype) if x.is_floating_point() else x)
    )


def _inference(make, dtype, place):
    model, inputs = make()
    model, inputs = place(model.eval().to(dtype)), _mover(place, dtype)(inputs)
    return torch.inference_mode()(lambda: model(*inputs))


def _script(work, dtype, place):
    """It makes its inputs on the host, so the model fetches them."""

    def prepare(model):
        model, move = place(model.to(dtype)), _mover(place, dtype)
        model.register_forward_pre_hook(lambda _, *given: move(given), with_kwargs=True)
        return model

    return work(prepare)


def tiny_model():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = BertModel(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    return inference.FirstOutput(model), [torch.randint(9, (1, 5))]


def cases(*, quick):
    """A case in bfloat16 follows the same in float32, which it is judged by."""
    kinds = [(inference, "model_", _inference), (models, "work_", _script)]
    programs = {
        name.removeprefix(prefix): functools.partial(build, made)
        for module, prefix, build in kinds
        for name, made in vars(module).items()
        if name.startswith(prefix)
    }
    if quick:
        programs = {"a tiny model": functools.partial(_inference, tiny_model)}
    for name, build in programs.items():
        for dtype, tolerance in (SINGLE, 2e-3), (HALF, 3e-2):
            label, own = f"{name}, {short(dtype)}", functools.partial(build, dtype)
            yield Case(label, own, tolerance, is_program=True, is_rough=dtype == HALF)
