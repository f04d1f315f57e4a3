"""The models of `inference` and `quantized`, beside the runtimes that people serve them with."""

import inspect
import sys
import time

import torch

import eagerbackend as eb
from benchmarks import fresh, inference, llama_cpp, peers, quantized
from benchmarks.measure import Contestant, check, let_threads_rest, race, summarise
from benchmarks.memory import both_ways, settled

MODELS = {name[6:]: own for name, own in vars(inference).items() if name.startswith("model_")}
_PROMPT = "The days of the week are Monday, Tuesday,"
_CHECKED_TOKENS = 6


def built(name, device=None):
    """The model, its inputs, and a step."""
    torch.manual_seed(0)
    with eb.backend(device):
        model, inputs = MODELS[name]()
        model.eval()
        eb.synchronize()
    return model, inputs, torch.inference_mode()(lambda: model(*inputs))


def _scale(result):
    """Errors are judged against it: where results are in the hundreds, torch's own exceed 1e-3."""
    return max(result.square().mean().sqrt().item(), 1)


def beside_peers(device, names):
    def measure(name):
        print(f"{name}...", file=sys.stderr, flush=True)
        model, inputs, step = built(name)
        contestants = {
            "native": Contestant(step),
            "fused": Contestant(built(name, device)[2], device),
        }
        for peer, own in peers.steps(name, model, inputs, inspect.getsource(inference)).items():
            contestants[peer] = Contestant(own)
        times = race(contestants, tolerance=None, rounds=9, least_steps=3)
        expected = step()
        for contestant in contestants.values():
            actual = eb.to_torch(contestant.run()[1])
            check(actual / _scale(expected), expected / _scale(expected), 1e-3)
        return times

    return {name: measure(name) for name in names}


def infer(device, name, steps=8):
    """Torch's and the backend's own start, and the imports, are over before it counts."""
    import transformers.modeling_utils  # noqa: F401

    with eb.backend(device):
        (torch.ones(8, 8) + 1).sum().item()
    before = settled()
    model, _, step = built(name, device)
    contestant = Contestant(step, device)
    for _ in range(steps):
        result = eb.to_torch(contestant.run()[1])
    return {
        "bytes": fresh.resident("VmHWM") - before,
        "weights": sum(tensor.nbytes for tensor in model.state_dict().values()),
        "values": (result / _scale(result)).flatten()[::97].tolist(),
        "compiles": eb.stats().compiles,
    }


def memory(device, names):
    """How far the peak rises while a model is built and run."""
    return {name: both_ways(infer, device, name) for name in names}


def _chat_model():
    from transformers import AutoTokenizer

    return quantized.chat_model(), AutoTokenizer.from_pretrained(quantized.CHAT_MODEL)


def _generator(device, count):
    """Its step gives the seconds for `count` greedy tokens after the prompt, and their text."""
    with eb.backend(device):
        model, tokenizer = _chat_model()
        quantized.int8_weights(model)

    @torch.no_grad()
    def step():
        out = model(torch.tensor([tokenizer.encode(_PROMPT)]))
        tokens, started = [out.logits[0, -1].argmax().item()], time.perf_counter()
        for _ in range(count):
            out = model(torch.tensor([tokens[-1:]]), past_key_values=out.past_key_values)
            tokens.append(out.logits[0, -1].argmax().item())
        return time.perf_counter() - started, tokenizer.decode(tokens[:_CHECKED_TOKENS])

    return Contestant(step, device, reads=True), len(tokenizer.encode(_PROMPT))


def generation(device, count=32, rounds=5):
    """Seconds for a token. The three round their weights or sums differently, so it is the text of
    the first tokens that has to agree."""
    (native, context), (ours, _) = _generator(None, count), _generator(device, count)
    contestants = {"native": native, "fused": ours}
    expected = native.run()[1][1]
    ours.run(2)
    samples = {name: [] for name in contestants}
    if llama_cpp.is_installed():
        path, samples["llama.cpp"] = llama_cpp.converted(quantized.CHAT_MODEL, _chat_model), []
        text = llama_cpp.greedy_text(path, _PROMPT, _CHECKED_TOKENS)
        assert text.strip() == _PROMPT + expected, f"llama.cpp wrote {text!r}, not {expected!r}"
    for _ in range(rounds):
        for name, contestant in contestants.items():
            let_threads_rest()
            seconds, text = contestant.run()[1]
            assert text == expected, f"{name} wrote {text!r}, not {expected!r}"
            samples[name].append(seconds)
        if "llama.cpp" in samples:
            let_threads_rest()
            samples["llama.cpp"] += llama_cpp.seconds(path, context, count, rounds=2)[1:]
    return {name: summarise([total / count for total in own]) for name, own in samples.items()}
