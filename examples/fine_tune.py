"""Fine-tunes a pretrained MiniLM to tell questions from orders. It needs `transformers`.

Nothing here names the backend:

    eagerbackend run --report examples/fine_tune.py
    eagerbackend compare examples/fine_tune.py
"""

import argparse
import itertools

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

DEEDS = ["close the gate", "water the roses", "feed the cat", "paint the fence", "call the baker"]
NEW_DEEDS = ["sweep the yard", "wind the clock"]
FORMS = {
    0: ["please {} now", "go and {}", "{} before it gets dark", "you must {} today"],
    1: ["did you {}", "who will {}", "when do they {}", "why would anyone {} today"],
}


def examples(deeds, tokenizer):
    pairs = [
        (form.format(deed), label)
        for label, forms in FORMS.items()
        for form, deed in itertools.product(forms, deeds)
    ]
    texts, labels = zip(*pairs, strict=True)
    return dict(tokenizer(texts, padding=True, return_tensors="pt"), labels=torch.tensor(labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    model = AutoModelForSequenceClassification.from_pretrained(given.model, num_labels=2).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    training, unseen = examples(DEEDS, tokenizer), examples(NEW_DEEDS, tokenizer)
    for step in range(given.steps):
        chosen = torch.randperm(len(training["labels"]))[:16]
        loss = model(**{name: values[chosen] for name, values in training.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    with torch.no_grad():
        right = model.eval()(**unseen).logits.argmax(1) == unseen["labels"]
    print(f"{right.sum().item()} of {len(right)} new sentences are right")


if __name__ == "__main__":
    main()
