"""Small models of many kinds, from their libraries' own classes. Each function gives a model
and the keyword arguments of a call, whose result has a `loss` or is judged by its first value."""

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map_only

TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}  # of a whole model, as in test_gpu_models
LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = LAYER | {"vocab_size": 64, "intermediate_size": 48}
DECODER = TEXT | {"num_key_value_heads": 2}
BOTH_WAYS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
BOTH_WAYS |= {f"{side}coder_ffn_dim": 48 for side in ("en", "de")}
BOTH_WAYS |= {f"{side}coder_attention_heads": 4 for side in ("en", "de")}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


def mask(length):
    return (torch.arange(length) < torch.tensor([[length], [length * 2 // 3]])).long()


def text():
    tokens = torch.randint(3, 64, (2, 9))
    labels = tokens.masked_fill(mask(9) == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask(9), "labels": labels}


def images(side=32):
    return {"pixel_values": torch.randn(2, 3, side, side), "labels": torch.tensor([0, 1])}


def resnet():
    return hf.ResNetForImageClassification(hf.ResNetConfig(**RESNET)), images()


def vit():
    config = hf.ViTConfig(image_size=32, patch_size=8, intermediate_size=48, **LAYER)
    return hf.ViTForImageClassification(config), images()


def swin():
    sizes = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
    return hf.SwinForImageClassification(hf.SwinConfig(image_size=32, **sizes)), images()


def _detection(model, config, **more):
    """Without labels, since their matching needs scipy."""
    backbone = hf.ResNetConfig(out_features=["stage1", "stage2"], **RESNET)
    config = config(backbone_config=backbone, num_queries=5, **BOTH_WAYS | more)
    seen = mask(32).unsqueeze(1).repeat(1, 32, 1)
    return model(config), {"pixel_values": images()["pixel_values"], "pixel_mask": seen}


def detr():
    return _detection(hf.DetrForObjectDetection, hf.DetrConfig)


def whisper():
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16}
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(vocab_size=64, **BOTH_WAYS, **sizes, **tokens)
    )
    return model, {"input_features": torch.randn(2, 8, 20), "labels": text()["labels"]}


def wav2vec2():
    config = hf.Wav2Vec2Config(
        conv_dim=(8, 8), conv_stride=(5, 2), conv_kernel=(10, 3), num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2, mask_time_length=2, layerdrop=0, **TEXT,
    )  # fmt: skip
    inputs = {"input_values": torch.randn(2, 300), "attention_mask": mask(300)}
    return hf.Wav2Vec2ForCTC(config), inputs | {"labels": text()["labels"]}


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = hf.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config), text()


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(attention_dropout=0.1, **DECODER)), text()


def mixtral():
    config = hf.MixtralConfig(num_local_experts=4, output_router_logits=True, **DECODER)
    return hf.MixtralForCausalLM(config), text()


def mamba():
    config = hf.MambaConfig(vocab_size=64, hidden_size=16, state_size=4, num_hidden_layers=1)
    return hf.MambaForCausalLM(config), text()


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, cross_attention_dim=8,
        attention_head_dim=2, down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    inputs = {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 40])}
    return model, inputs | {"encoder_hidden_states": torch.randn(2, 5, 8)}


class Recurrent(nn.Module):
    def __init__(self, layers, lengths=None):
        super().__init__()
        self.table, self.layers, self.lengths = nn.Embedding(64, 8), layers, lengths

    def forward(self, tokens):
        x = self.table(tokens)
        if self.lengths is None:
            return self.layers(x)
        packed = pack_padded_sequence(x, self.lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.layers(packed)[0])


def lstm():
    return Recurrent(nn.LSTM(8, 16, 2, dropout=0.1)), {"tokens": text()["input_ids"]}


class GraphNetwork(nn.Module):
    """Attention over each node's edges, then the mean and the greatest of its messages."""

    def __init__(self):
        super().__init__()
        self.message, self.score, self.update = nn.Linear(8, 8), nn.Linear(8, 1), nn.Linear(24, 3)

    def forward(self, x, sources, targets):
        messages = self.message(x)[sources]
        scores, zeros = self.score(messages).squeeze(1), messages.new_zeros(x.shape)
        top = zeros[:, 0].scatter_reduce(0, targets, scores.detach(), "amax", include_self=False)
        weights = (scores - top[targets]).exp()
        weights = weights / weights.new_zeros(len(x)).scatter_add(0, targets, weights)[targets]
        attended = zeros.index_add(0, targets, (messages * weights.unsqueeze(1)).to(zeros.dtype))
        each = targets.unsqueeze(1).expand_as(messages)
        pooled = [
            zeros.scatter_reduce(0, each, messages, kind, include_self=False)
            for kind in ("mean", "amax")
        ]
        return self.update(torch.cat([attended, *pooled], 1))


def graph_network():
    sources, targets = torch.randint(2000, (2, 30_000))
    return GraphNetwork(), {"x": torch.randn(2000, 8), "sources": sources, "targets": targets}


def gru():
    return Recurrent(nn.GRU(8, 16, 2, dropout=0.1)), {"tokens": text()["input_ids"]}


def packed_lstm():
    model = Recurrent(nn.LSTM(8, 16, bidirectional=True), lengths=[6, 9])
    return model, {"tokens": text()["input_ids"]}


def convnext():
    config = hf.ConvNextConfig(
        num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], drop_path_rate=0.1
    )
    return hf.ConvNextForImageClassification(config), images()


def clip():
    vision = LAYER | {"image_size": 32, "patch_size": 8, "intermediate_size": 48}
    words = TEXT | {"bos_token_id": 0, "eos_token_id": 2}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=words, vision_config=vision, projection_dim=8))
    inputs = {name: x for name, x in (text() | images()).items() if name != "labels"}
    return model, inputs | {"return_loss": True}


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT)), text()


def gpt2():
    config = hf.GPT2Config(vocab_size=64, bos_token_id=1, eos_token_id=1, **LAYER)
    return hf.GPT2LMHeadModel(config), text()


def qwen_moe():
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    config = hf.Qwen2MoeConfig(num_experts=16, num_experts_per_tok=2, **sizes, **DECODER)
    return hf.Qwen2MoeForCausalLM(config), text()


def deformable_detr():
    model, config = hf.DeformableDetrForObjectDetection, hf.DeformableDetrConfig
    return _detection(model, config, num_feature_levels=2, decoder_layers=2)


def segformer():
    config = hf.SegformerConfig(depths=[1] * 4, hidden_sizes=[8, 8, 20, 16], decoder_hidden_size=8)
    labels = torch.randint(2, (2, 64, 64))
    return hf.SegformerForSemanticSegmentation(config), images(64) | {"labels": labels}


class Codec(nn.Module):
    """Encodec's quantiser passes no gradient, so this trains what is around it."""

    def __init__(self):
        super().__init__()
        config = hf.EncodecConfig(hidden_size=8, num_filters=4, upsampling_ratios=[4, 2])
        model = hf.EncodecModel(config)
        self.layers = nn.Sequential(model.encoder, model.decoder)

    def forward(self, audio):
        return self.layers(audio)


def encodec():
    return Codec(), {"audio": torch.randn(2, 1, 40)}


def vae():
    model = diffusers.AutoencoderKL(
        block_out_channels=(8, 8), norm_num_groups=4, down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
    )  # fmt: skip
    return model, {"sample": torch.randn(2, 3, 8, 8)}


MAIN = mixtral, wav2vec2, resnet, vit, swin, detr, whisper, t5, llama, mamba, unet, lstm
MAIN += (graph_network,)
OTHERS = gru, packed_lstm, convnext, clip, bert, gpt2, qwen_moe, deformable_detr, segformer
OTHERS += encodec, vae


def built(build, move, *, draws=True):
    """The model in training mode, and its inputs. `move` places a module or a tensor."""
    torch.manual_seed(0)
    np.random.seed(0)  # wav2vec2 masks its input by this
    model, inputs = build()
    model.train()
    if not draws:
        for module in model.modules():
            # Only these do the same in training every time, and otherwise in evaluation.
            module.training = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return move(model), tree_map_only(torch.Tensor, move, inputs)


def loss_of(model, inputs):
    result = model(**inputs)
    if getattr(result, "loss", None) is not None:
        return result.loss
    first = tree_leaves(result)[0].float()
    return F.mse_loss(first, torch.ones_like(first))


def step(model, inputs, loss_of=loss_of):
    """The loss and the gradients of one step of training."""
    loss = loss_of(model, inputs)
    loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    return loss.detach(), {
        name: x.grad for name, x in model.named_parameters() if x.grad is not None
    }
