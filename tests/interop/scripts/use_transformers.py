"""Transformers, accelerate and peft, as people use them on an NVIDIA card."""

import functools

import peft
import tokenizers
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from common import DEVICE, ON_GPU, main, watching
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

WORDS, AUTO = 32, {"device_map": "auto"}
SIZES = {
    "vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 2, "initializer_range": 0.3,
}  # fmt: skip


def llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **settings))


def saved(folder):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    llama().save_pretrained(folder)
    return folder


def trainer_for(model, folder, **settings):
    """A step sees eight rows, however many GPUs share them."""
    tokens = torch.randint(WORDS, (16, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    share = 8 // max(torch.cuda.device_count(), 1)
    arguments = TrainingArguments(
        folder, max_steps=4, learning_rate=3e-3, logging_steps=1, save_steps=2, report_to=[],
        per_device_train_batch_size=share, per_device_eval_batch_size=share, disable_tqdm=True,
        **settings,
    )  # fmt: skip
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


def losses_of(trainer):
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [*losses, trainer.evaluate()["eval_loss"]]


def train(folder, seen, **flags):
    """The CPU's float32 is the reference for half precision."""
    trainer = trainer_for(model := llama(), folder, **dict.fromkeys(flags, ON_GPU))
    with watching(model, seen):
        trainer.train()
        return losses_of(trainer)


def resume(folder, seen):
    """With dropout, whose state the checkpoint has to hold. It gives differences from one run."""
    runs = []
    for checkpoint in (None, f"{folder}/checkpoint-2"):
        trainer = trainer_for(model := llama(attention_dropout=0.2), folder, fp16=ON_GPU)
        with watching(model, seen):
            trainer.train(resume_from_checkpoint=checkpoint)
        runs.append(losses_of(trainer))
    return [whole - resumed for whole, resumed in zip(*runs, strict=True)]


def lora(folder, seen):
    base = AutoModelForCausalLM.from_pretrained(saved(f"{folder}/base"), device_map=DEVICE)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
    trainer = trainer_for(model, folder)
    with watching(model, seen):
        trainer.train()
    model.save_pretrained(f"{folder}/adapter")
    base = AutoModelForCausalLM.from_pretrained(f"{folder}/base", device_map=DEVICE)
    merged = peft.PeftModel.from_pretrained(base, f"{folder}/adapter").merge_and_unload()
    tokens = torch.arange(8, device=DEVICE)[None]
    return [*losses_of(trainer), merged(tokens, labels=tokens).loss.item()]


def pipeline(folder, seen, **where):
    writer = transformers.pipeline("text-generation", saved(folder), **where)
    with watching(writer.model, seen):
        (answer,) = writer("w3 w4 w5", max_new_tokens=4, do_sample=False)
    return list(map(int, answer["generated_text"].split("w")[1:]))


def generate(folder, seen, loading, **settings):
    model = AutoModelForCausalLM.from_pretrained(saved(folder), **loading)
    prompt = torch.arange(3, 6, device=DEVICE)[None]
    with watching(model, seen):
        return model.generate(prompt, max_new_tokens=4, **settings)[0].tolist()


def split(folder, seen, second):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], second)
    return generate(folder, seen, {"device_map": places} if ON_GPU else {})


def written_for_ampere(folder, seen):
    """A mixture of experts, whose products transformers would leave to a custom op."""
    config = transformers.MixtralConfig(num_key_value_heads=2, num_local_experts=4, **SIZES)
    flash = {"attn_implementation": "flash_attention_2"} if ON_GPU else {}
    model = AutoModelForCausalLM.from_config(config, **flash)
    trainer = trainer_for(model, folder, tf32=ON_GPU)
    with watching(model, seen):
        trainer.train()
    return losses_of(trainer)


def sample(folder, seen):
    """A seed decides the tokens, they vary, and each is among the three likeliest."""
    model = AutoModelForCausalLM.from_pretrained(saved(folder), device_map=DEVICE)
    prompts, draws = torch.arange(3, 6, device=DEVICE).repeat(16, 1), []
    settings = {"do_sample": True, "top_k": 3, "top_p": 0.95, "temperature": 2.0}
    with watching(model, seen):
        for seed in (1, 1, 2):
            transformers.set_seed(seed)
            tokens = model.generate(prompts, max_new_tokens=2, eos_token_id=None, **settings)
            draws.append(tokens.tolist())
    firsts = sorted({row[3] for rows in draws for row in rows})
    return [draws[0] == draws[1], draws[0] != draws[2], *firsts]


def accelerate(folder, seen, precision):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(mixed_precision=precision if ON_GPU else "no")
    model, losses = llama(), []
    loader = torch.utils.data.DataLoader(torch.randint(WORDS, (24, 8)), 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    with watching(model, seen):
        for tokens in loader:
            accelerator.backward(loss := model(tokens, labels=tokens).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(accelerator.gather(loss).item())
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    return losses


CASES = {
    "trainer": train,
    "trainer_fp16": functools.partial(train, fp16=True),
    "trainer_bf16": functools.partial(train, bf16=True, gradient_checkpointing=True),
    "trainer_compiled": functools.partial(train, torch_compile=True),
    "resume_fp16": resume,
    "lora": lora,
    "pipeline": pipeline,
    "pipeline_0": functools.partial(pipeline, device=0),
    "pipeline_auto": functools.partial(pipeline, **AUTO),
    "generate": functools.partial(generate, loading=AUTO),
    "static_cache": functools.partial(generate, loading=AUTO, cache_implementation="static"),
    "offload": functools.partial(split, second="cpu"),
    "split": functools.partial(split, second=1),
    "written_for_ampere": written_for_ampere,
    "sample": sample,
    "accelerate_fp16": functools.partial(accelerate, precision="fp16"),
    "accelerate_bf16": functools.partial(accelerate, precision="bf16"),
}

if __name__ == "__main__":
    main(CASES)
