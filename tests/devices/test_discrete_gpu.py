"""What lavapipe alone would hide, on a driver that imitates a discrete card."""

import json
import subprocess

import pytest

from tests.support import ROOT, require_device, run_python


@pytest.fixture(scope="module")
def on_card(tmp_path_factory):
    require_device("vulkan")
    folder = tmp_path_factory.mktemp("card")
    library, source = folder / "card.so", ROOT / "tests/fake_discrete_gpu.cpp"
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", "-o", library, source], check=True)
    driver = {"binary_path": str(library), "api_version": "1.3.0"}
    (folder / "card.json").write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))

    def run(code):
        start = f"import ctypes; card = ctypes.CDLL({str(library)!r})\nif True:"
        return run_python(code=start + code, VK_ICD_FILENAMES=folder / "card.json", timeout=900)

    return run


def test_memory_division_and_nan(on_card):
    on_card("""
        eb.configure(strict=True)
        held = [eb.Tensor(torch.ones(1), "vulkan").expand(20 << 20) + i for i in range(9)]
        eb.synchronize()
        assert [x[-1].item() for x in held] == list(range(1, 10))
        assert eb.memory_info("vulkan").allocated >= 720 << 20

        for dtype in (torch.float32, torch.float64):
            b = torch.arange(1, 2001, dtype=dtype)[:, None]
            a = b * torch.tensor([1, -3, 7, 1000, 2.0**-60])
            ours = eb.Tensor(a, "vulkan") / eb.Tensor(b, "vulkan")
            assert torch.equal(eb.to_torch(ours), a / b)
        assert card.fake_shaders_keeping_nan() > 0
    """)


@pytest.mark.long
def test_a_training_step_takes_few_submits(on_card):
    on_card("""
        import transformers

        def train(device):
            torch.manual_seed(0)
            config = transformers.LlamaConfig(
                vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2,
                num_attention_heads=4, num_key_value_heads=2, use_cache=False,
            )
            model, tokens = transformers.LlamaForCausalLM(config), torch.randint(64, (2, 20))
            model, tokens = eb.to((model, tokens), device) if device else (model, tokens)
            optimizer = torch.optim.AdamW(model.parameters())
            with eb.backend(device), eb.configure(strict=True):
                for _ in range(3):
                    before = card.fake_submits()
                    (loss := model(input_ids=tokens, labels=tokens).loss).backward()
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                    value = loss.item()
                    eb.synchronize()
                    yield value, card.fake_submits() - before

        (expected, _), (losses, submits) = zip(*train(None)), zip(*train("vulkan"))
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
        assert 0 < submits[-1] <= 16, submits
    """)


def test_freed_memory_is_reused_and_given_back(on_card):
    on_card("""
        import random
        eb.configure(strict=True)
        one = eb.Tensor(torch.ones(1), "vulkan")
        fill = lambda mebibytes, value: one.expand(int(mebibytes * (1 << 18))) * value
        fill(1, 1)[-1].item(), eb.empty_cache()
        start = card.fake_mebibytes_held()
        card.fake_leave_room(start + 400)  # as if another program had the rest

        held = []
        try:
            while True:
                eb.synchronize(*(held := [*held, fill(9, 1)]))
        except torch.OutOfMemoryError:
            assert len(held) > 40
        random.seed(0)
        for _ in range(6):
            sizes = [random.uniform(0.1, 30) for _ in range(12)]
            held = [fill(size, i) for i, size in enumerate(sizes)]
            assert [x[[0, -1]].tolist() for x in held] == [[i, i] for i in range(12)]
        held = [fill(120, 7) for _ in range(3)]
        assert [x[-1].item() for x in held] == [7] * 3
        del held
        eb.empty_cache()
        assert card.fake_mebibytes_held() == start
    """)
