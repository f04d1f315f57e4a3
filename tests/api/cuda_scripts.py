"""Programs as people write them for an NVIDIA card. Each takes "cuda" or "cpu", and returns the
same numbers for both."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    widths = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(num_hidden_layers=2, initializer_range=0.3, **widths, **heads)
    return LlamaForCausalLM(config)


def classifier(device):
    torch.backends.cudnn.benchmark = True
    images = TensorDataset(torch.randn(24, 3, 12, 12), torch.randint(4, (24,)))
    batches = DataLoader(images, batch_size=8, num_workers=1, pin_memory=device == "cuda")
    features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
    net = nn.Sequential(*features, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(net.to(device).parameters(), fused=True)
    scaler, losses = torch.amp.GradScaler(device), []
    for batch in batches:
        x, y = (t.to(device, non_blocking=True) for t in batch)
        optimizer.zero_grad()
        scaler.scale(loss := F.cross_entropy(net(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


def tagger(device):
    layers = nn.ModuleList([nn.Embedding(30, 8), nn.LSTM(8, 12, num_layers=2), nn.GRUCell(12, 5)])
    embedding, lstm, cell = layers.to(device)
    words = embedding(torch.randint(30, (7, 3)).to(device))
    _, (hidden, _) = lstm(nn.utils.rnn.pack_padded_sequence(words, [7, 4, 2]))
    (tags := cell(hidden[-1])).sum().backward()
    return tags.cpu(), embedding.weight.grad.cpu()


def beam_search(device):
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        small_llama().save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
        assert model.device.type == device
        prompt = torch.arange(3, 9, device=device)[None]
        return model.generate(prompt, max_new_tokens=6, num_beams=2).tolist()


def trainer(device):
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(96, (8, 12))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, use_cpu=device == "cpu", max_steps=3, per_device_train_batch_size=8,
            report_to=[], disable_tqdm=True,
        )  # fmt: skip
        training = Trainer(small_llama(), arguments, train_dataset=rows)
        loss = training.train().training_loss
    assert training.model.device.type == device
    return loss


SCRIPTS = classifier, tagger, beam_search, trainer
