"""What becomes one kernel, what is stored, and what stays pending."""

import gc

import pytest
import torch
from torch import nn

import eagerbackend as eb
from eagerbackend._frontend.tensor import all_alive
from tests.support import assert_same, check_kernel, run_python


def chain(a, b, k):
    return ((a + b) * (a - b) * k + a).relu().tanh() * b


def test_a_chain_is_one_launch_and_stays_on_the_device(put, strict):
    with eb.backend(None):
        a, b = torch.randn(2, 50, 37)
        expected = chain(a, b, 0.3)
    a, b = put(a), put(b)
    eb.reset_stats()
    y = chain(a, b, 0.3)
    assert eb.stats().launches == 0
    eb.synchronize(y)
    stats = eb.stats()
    assert (stats.launches, stats.compiled_ops, stats.bytes_to_host) == (1, 8, 0)
    assert_same(y, expected)
    assert eb.stats().bytes_to_host == y.nbytes


def test_unfused_is_a_launch_for_each_op(device, strict):
    a = eb.Tensor(torch.randn(9), device)
    with eb.configure(fuse=False):
        chain(a, a, 2)
        assert eb.stats().launches == 8


def test_changing_sizes_and_scalars_compile_once_and_never_again(tmp_path):
    code = """
        eb.configure(strict=True)
        for rows in range(1, 101):
            a, b = torch.randn(2, rows, 33)
            f = lambda a, b: ((a + b) * (a - b) * (rows / 7) + a).relu().tanh() * b
            torch.testing.assert_close(eb.to_torch(f(eb.Tensor(a), eb.Tensor(b))), f(a, b))
        print(eb.stats().compiles, eb.stats().cache_hits)
    """
    runs = [run_python(code=code, EAGERBACKEND_CACHE_DIR=tmp_path).stdout.split() for _ in "12"]
    assert runs == [["1", "99"], ["0", "100"]]


@pytest.mark.long
@pytest.mark.parametrize(
    "body",
    [
        lambda x, i: x[i % 50 : i % 50 + 7].mul_(1 + 1 / (i + 1)),
        lambda x, i: x.copy_((x * 0.9 + i).sin().clamp(max=i / 3)),
        lambda x, i: x.add_(x[: 2 + i % 50].mean() ** (2 + i % 9 / 10), alpha=1e-3),
    ],
)
def test_loops_stop_compiling(body, device):
    x = eb.Tensor(torch.rand(64), device)
    for _ in range(2):
        eb.reset_stats()
        for i in range(700):
            body(x, i)
        eb.synchronize()
    assert eb.stats().compiles == 0
    assert eb.stats().compiled_ops >= 700


def test_an_unread_loop_is_cut_at_the_same_place_each_time(device):
    x, y = (eb.Tensor(torch.rand(8), device) for _ in "xy")
    compiles = []
    for i in range(5000):
        x, y = (x * 0.5 + y).cos() - i, (y - x).abs().sqrt()  # 7 ops, which divides no budget
        compiles.append(eb.stats().compiles)
    assert compiles[-1] == compiles[2500]
    assert eb.stats().launches > 20


@pytest.mark.parametrize("fast_path", [True, False])
def test_nothing_waits_for_the_garbage_collector(device, fast_path):
    """A dead result that seemed alive would be stored, by another kernel."""
    with eb.backend(device), eb.configure(fast_path=fast_path):
        x = torch.ones(5, 17 + fast_path)
        gc.collect()
        gc.disable()
        try:
            before = len(all_alive())
            torch.cat([x @ x.t() + 1, x], 1).softmax(0).sort().values.add_(1).tolist()
            eb.to({"x": [x * 2]}, "cpu:1")
            assert len(all_alive()) == before
        finally:
            gc.enable()


def test_a_read_leaves_unrelated_work_pending(device):
    x = eb.Tensor(torch.ones(4), device)
    wanted, other = x + 1, x * 2
    assert wanted.tolist() == [2] * 4
    assert eb.stats().compiled_ops == 1
    assert "aten.mul.Tensor" in eb.explain(other)


def test_dead_results_are_never_computed(device):
    x = eb.Tensor(torch.ones(4), device)
    (x + 1).exp()
    eb.synchronize()
    assert eb.stats().launches == 0


def test_several_results_share_a_launch(device):
    def adam(p, g, m, v):
        m.lerp_(g, 0.1)
        v.mul_(0.999).addcmul_(g, g, value=0.001)
        return p.addcdiv_(m, (v.sqrt() / 0.03).add_(1e-8), value=-0.01), m, v

    check_kernel(adam, *torch.rand(4, 1000), device=device)
    assert eb.stats().launches == 1


def test_fusion_looks_through_reshapes(device):
    check_kernel(
        lambda x: ((x + 1).view(4, 3, 10) * 2).flatten(1).exp(), torch.rand(12, 10), device=device
    )
    assert eb.stats().launches == 1


def test_more_operands_than_a_kernel_can_bind(device):
    check_kernel(lambda *xs: sum(xs), *torch.rand(100, 5), device=device, rtol=0, atol=0)
    assert 1 < eb.stats().launches < 20


def test_large_launches_are_shared_among_threads():
    a, b = torch.randn(2, 1500, 1501)
    check_kernel(lambda a, b: [chain(a, b, 0.5), a[:, 1:].t() + b[:, 1:], (a * b).amax(0)], a, b)


@pytest.mark.parametrize("shape", [(3000, 16, 16), (70, 500, 3), (2100, 5, 7), (33, 41, 25)])
def test_distances_between_all_pairs(shape):
    def distances(points, centres):
        gaps = points[:, None] - centres
        squares = (gaps**2).sum(-1)
        return *squares.min(1), gaps.abs().amax(-1), (gaps * squares[..., None]).sum(1), gaps

    many, few, width = shape
    points, centres = (torch.randint(-4, 5, (count, width)).float() for count in (many, few))
    check_kernel(distances, points, centres, rtol=0, atol=0)
    check_kernel(lambda x: (x.softmax(-1), x.sub_(x.mean(-1, keepdim=True))), torch.rand(shape))


def test_a_write_through_a_view_costs_what_the_view_holds(device):
    base = eb.Tensor(torch.zeros(1 << 22), device)
    eb.reset_peak_memory()
    before = eb.memory_info(device).allocated
    for i in range(100):
        base[i * 1000 : i * 1000 + 3] += 1
    assert base[99_001].item() == 1
    assert eb.memory_info(device).peak - before < 1 << 16


def test_an_mlp_follows_the_native_losses(device):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        x = torch.randn(64, 8)
        for _ in range(25):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            yield loss.item()

    expected = list(train())
    with eb.backend(device):
        assert list(train()) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < expected[0] / 2
    assert eb.stats().compiled_ops > 2 * sum(eb.stats().fallback_ops.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_two_copies_in_a_row_are_one(dtype):
    def regrouped(x, rows):
        return x.transpose(0, 1).reshape(rows, 2, -1).transpose(0, 1).contiguous()

    for shape, rows, launches in ((2, 8, 64), 16, 1), ((2, 4, 64), 2, 1), ((3, 4, 10), 5, 2):
        x = torch.randn(shape, dtype=dtype)
        eb.reset_stats()
        check_kernel(lambda x, rows=rows: regrouped(x, rows), x, rtol=0, atol=0)
        assert eb.stats().launches == launches


def test_a_copy_of_a_copy_has_the_values_of_its_time():
    def program(x):
        turned = x.T.contiguous()
        x.mul_(2)
        late = turned.T.contiguous()
        return x.copy_(x.T.contiguous().view(4, 2, 4).transpose(0, 1).reshape(8, 4)), late

    check_kernel(program, torch.randn(8, 4), rtol=0, atol=0)
