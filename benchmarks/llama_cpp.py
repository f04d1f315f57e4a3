"""llama.cpp's own programs, on a Llama of transformers that is converted to Q8_0 here."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

import torch

from benchmarks import peers

_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def is_installed():
    return importlib.util.find_spec("gguf") and all(
        map(shutil.which, ("llama-bench", "llama-simple"))
    )


def _weights(model):
    yield "token_embd", model.model.embed_tokens.weight
    yield "output_norm", model.model.norm.weight
    if not model.config.tie_word_embeddings:
        yield "output", model.lm_head.weight
    for number, layer in enumerate(model.model.layers):
        for name, own in _LAYER.items():
            weight = layer.get_submodule(own).weight
            if name in ("attn_q", "attn_k"):  # it rotates neighbours, and not the halves of a head
                halves = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
                weight = halves.transpose(1, 2).flatten(0, 2)
            yield f"blk.{number}.{name}", weight


def _convert(model, tokenizer, path):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)

    for name, weight in _weights(model):
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.dim() == 2 else "F32"]
        values = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(f"{name}.weight", values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def converted(name, load):
    """`load` gives the float32 model and its tokenizer."""
    key = name, Path(__file__).read_text()
    return peers.exported("q8_0.gguf", key, lambda path: _convert(*load(), path))


def _run(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout


def greedy_text(path, prompt, tokens):
    """The prompt, and what follows it."""
    return _run("llama-simple", "-m", path, "-n", tokens, prompt)


def seconds(path, context, tokens, rounds):
    """For each round, the time to make `tokens` one by one, after `context` others."""
    sizes = "-p", 0, "-d", context, "-n", tokens, "-r", rounds, "-t", torch.get_num_threads()
    (result,) = json.loads(_run("llama-bench", "-m", path, *sizes, "-o", "json"))
    return [nanoseconds / 1e9 for nanoseconds in result["samples_ns"]]
