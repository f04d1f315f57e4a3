"""What lavapipe alone would hide, on a driver that imitates a discrete card."""

import pytest

from tests.support import require_device, run_python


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
            huge = torch.tensor([1, -0.5, torch.inf], dtype=dtype) * torch.finfo(dtype).max
            ours = eb.Tensor(huge, "vulkan") / eb.Tensor(huge[:1], "vulkan")
            assert ours.tolist() == [1, -0.5, torch.inf]
        assert card.fake_shaders_keeping_nan() > 0
    """)


def test_a_card_is_not_asked_for_more_than_it_has():
    """Lavapipe would give it."""
    require_device("vulkan")
    run_python(code="""
        import pytest
        from eagerbackend._devices import vulkan_adapters

        vulkan_adapters.Adapter.is_discrete = True
        eb.parallel.get_device("vulkan")._capacity = 100 << 20
        for _ in range(3):
            held = eb.Tensor(torch.ones(15 << 20), "vulkan")
            with pytest.raises(torch.OutOfMemoryError):
                eb.Tensor(torch.ones(15 << 20), "vulkan")
            assert held[-1].item() == 1
            del held
    """)  # fmt: skip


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


@pytest.mark.long
def test_changing_lengths_take_little_more_than_they_use(on_card):
    code = """
        from benchmarks.card import train_with_changing_lengths
        peaks = train_with_changing_lengths(40)
        assert 500 << 20 < peaks["in use"] < peaks["taken"] <= 1.25 * peaks["in use"] + (128 << 20)
    """
    on_card(code, NO_WORK=1)


def test_weights_fill_the_card_and_small_buffers_hold_no_large_chunk(on_card):
    on_card("""
        device = eb.parallel.get_device("vulkan")
        layer = [4096 * 4096 * 2] * 4 + [4096 * 11008 * 2] * 3 + [4096 * 2] * 2
        weights = [device.allocate(nbytes) for nbytes in layer * 19]
        assert 7 << 10 < device.usage().allocated >> 20 <= card.fake_mebibytes_held() < 7.5 * 1024
        norms = weights[7::9]
        del weights
        eb.empty_cache()
        assert card.fake_mebibytes_held() < 128

        del norms
        many = [device.allocate(1 << 20) for _ in range(7 << 10)]
        assert card.fake_allocations() < 400
        del many
        assert device.allocate(1 << 30).address  # for which idle chunks make way
    """)


def test_long_launches_and_submissions_are_cut(on_card):
    on_card("""
        eb.configure(strict=True)
        device = eb.parallel.get_device("vulkan")
        device.target = device.target._replace(most_work=100_000)
        x = torch.randint(-3, 4, (200, 70)).float()
        ours = eb.Tensor(x, "vulkan")
        assert torch.equal(eb.to_torch(ours @ ours.t()), x @ x.t())
        assert card.fake_submits() > 20 and eb.stats().launches == 1
    """)


def test_a_lost_device_never_gives_a_number(on_card):
    on_card("""
        import pytest
        x = eb.Tensor(torch.ones(9), "vulkan")
        assert (x + 1).sum().item() == 18
        card.fake_lose_device()
        for use in (lambda: (x + 1).sum().item(), x.tolist, lambda: x.exp().tolist()):
            with pytest.raises(RuntimeError, match="vkQueueSubmit returned error -4"):
                use()
    """)


def test_a_forked_child_leaves_the_driver_alone(on_card):
    on_card("""
        import os, pytest
        device = eb.parallel.get_device("vulkan")
        large = device.allocate(40 << 20)
        assert (eb.Tensor(torch.ones(9), "vulkan") + 1).sum().item() == 18
        before = card.fake_submits(), card.fake_allocations()
        if not os.fork():
            with pytest.raises(eb.DeviceError, match="forked process"):
                eb.Tensor(torch.ones(9), "vulkan")
            del large
            eb.empty_cache(), device.wait()
            os._exit(before != (card.fake_submits(), card.fake_allocations()))
        assert os.wait()[1] == 0
    """)
