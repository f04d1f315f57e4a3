"""A GPU's kernels whose threads share rows: reductions, scans, and products with a few rows."""

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests.codegen.test_contractions import whole
from tests.support import check_kernel, launches_of

EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_rows_and_columns_for_each_number_of_threads(gpu, dtype):
    def program(x):
        return [reduce(x, dim) for reduce in (torch.sum, torch.amax) for dim in (0, 1)]

    for shape in (3, 5), (7, 30), (70, 90), (5, 400), (3, 1500), (1100, 3), (2, 9000):
        scale = 1 << 33 if dtype.itemsize == 8 else 1  # so that both words count
        check_kernel(program, (whole(*shape).long() * (scale + 1)).to(dtype), device=gpu, **EXACT)


def test_a_short_sum_is_compensated_as_a_whole(gpu, strict):
    x = eb.Tensor(torch.tensor([1e8, 1.0, 1.0, -1e8]).repeat(5, 1), gpu)
    assert x.sum(1).tolist() == [2.0] * 5


@pytest.mark.parametrize("rows", [2, 3, 8, 9, 15])
@pytest.mark.parametrize("layout", ["linear", "row-major"])
def test_few_rows_read_a_weight_once(gpu, rows, layout):
    def program(x, weight, total):
        return total.add_(F.linear(x, weight).relu())

    for columns, depth in (70, 131), (256, 512), (64, 9000):
        weight = whole(columns, depth) if layout == "linear" else whole(depth, columns).t()
        with launches_of() as launches:
            check_kernel(
                program, whole(rows, depth), weight, whole(rows, columns), device=gpu, **EXACT
            )
        kernel = launches[0][0]
        assert kernel.most_rows >= rows if rows <= 8 else kernel.contraction


def test_few_rows_of_a_batch_share_two_narrow_weights(gpu):
    def program(x, gate, up, scales):
        first, second = (F.linear(x, (w.half() * scales)) for w in (gate, up))
        return first.relu() * second.sign()

    weights = torch.randint(-2, 3, (2, 96, 128), dtype=torch.int8)
    operands = whole(2, 4, 128).half()[:, :3], *weights, whole(96, 1).half()
    with launches_of() as launches:
        check_kernel(program, *operands, device=gpu, **EXACT)
    assert any(kernel.most_rows == 8 for kernel, _ in launches)


@pytest.mark.parametrize("shape", [(16,), (3, 17), (2, 5, 1000), (70001,)])
def test_scans_by_subgroups(gpu, shape):
    def program(x):
        sums = x.cumsum(-1)
        return sums.view(-1, 1) + 1, sums.sum(-1), x.long().cumsum(-1), *x.cummax(-1)

    with launches_of() as launches:
        x = check_kernel(program, whole(*shape).sign(), device=gpu, **EXACT)[0]
    has_subgroups = eb.device_of(x).target.subgroup_size > 0
    assert any(kernel.first("exchange") for kernel, _ in launches) == has_subgroups


def test_a_scan_by_subgroups_never_steps_back(gpu):
    terms = torch.rand(40, 5000) ** 40 * (torch.rand(40, 5000) < 0.5)
    steps = eb.to_torch(check_kernel(lambda x: x.cumsum(1), terms, device=gpu)).diff()
    assert (steps >= 0).all() and (steps[terms[:, 1:] == 0] == 0).all()
