"""A text-to-image pipeline with small random parts, as people use one on an NVIDIA card."""

import functools

import diffusers
import tokenizers
import torch
import transformers
from common import DEVICE, ON_GPU, main, watching


def saved(folder):
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, cross_attention_dim=16, attention_head_dim=2, **blocks,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        **blocks,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(
        vocab_size=4, bos_token_id=0, eos_token_id=0, num_hidden_layers=1, **sizes
    )
    words = tokenizers.models.WordLevel({"-": 0, "a": 1, "red": 2, "fox": 3}, "-")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="-", model_max_length=4
    )
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    parts = vae, transformers.CLIPTextModel(config), tokenizer, unet, scheduler
    diffusers.StableDiffusionPipeline(*parts, None, None).save_pretrained(folder)
    return folder


def paint(folder, seen, seeds, generator="cpu", offload=False):
    """The CPU's float32 is the reference for float16."""
    dtype = torch.float16 if ON_GPU else torch.float32
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(saved(folder), torch_dtype=dtype)
    if offload and ON_GPU:
        pipeline.enable_model_cpu_offload(device=DEVICE)
    else:
        pipeline.to(DEVICE)
    images = []
    with watching(pipeline.unet, seen), watching(pipeline.text_encoder, seen):
        for seed in seeds:
            settings = {"generator": torch.Generator(generator).manual_seed(seed)}
            if generator == "cpu":  # whose draws in float16 are not those in float32, rounded
                settings["latents"] = torch.randn(1, 4, 8, 8, **settings).to(dtype)
            result = pipeline("a red fox", num_inference_steps=2, output_type="np", **settings)
            images.append(result.images.flatten().tolist())
    return images


def with_seed(folder, seen, **settings):
    return paint(folder, seen, [1], **settings)[0]


def with_gpu_generator(folder, seen):
    first, again, other = paint(folder, seen, [1, 1, 2], DEVICE.type)
    return [first == again, first != other, all(0 <= value <= 1 for value in first)]


CASES = {
    "image_fp16": with_seed,
    "offloaded_image_fp16": functools.partial(with_seed, offload=True),
    "gpu_generator_fp16": with_gpu_generator,
}

if __name__ == "__main__":
    main(CASES)
