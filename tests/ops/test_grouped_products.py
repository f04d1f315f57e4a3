"""`_grouped_mm` and `_int_mm` on a GPU."""

import pytest
import torch

import eagerbackend as eb
from eagerbackend._frontend.composed import grouped_products
from tests.codegen.test_contractions import gradients, whole
from tests.support import assert_identical, check_error, check_kernel


def ends_of(*lengths):
    return torch.tensor(lengths).cumsum(0).int()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths", [(0, 3, 0, 5), (33, 0, 1, 70), (300, 260)])
def test_experts(gpu, lengths, dtype):
    def program(a, b, ends):
        return gradients(lambda a, b: torch._grouped_mm(a, b.mT, ends))(a, b)

    a, b = whole(sum(lengths), 24, dtype=dtype), whole(len(lengths), 40, 24, dtype=dtype)
    check_kernel(program, a, b, ends_of(*lengths), device=gpu, rtol=0, atol=0)


@pytest.mark.parametrize(
    "left, right", [((3, 5, 8), (3, 8, 7)), ((5, 36), (36, 7)), ((3, 5, 8), (8, 36))]
)
def test_the_other_forms(gpu, left, right):
    def program(a, b, ends):
        return torch._grouped_mm(a, b.mT, None if a.dim() == b.dim() == 3 else ends)

    a, b = whole(*left), whole(*right).mT.contiguous()
    a[..., 0, 0] = b[..., 1, -1] = torch.inf  # which must stay in their groups
    check_kernel(program, a, b, ends_of(20, 0, 16), device=gpu, rtol=0, atol=0)


def test_the_ends_are_not_read_and_may_leave_rows_out(gpu, strict):
    a, b = whole(50, 8), whole(2, 8, 4)
    rows, matrices, lengths = eb.to((a, b, torch.tensor([9, 31])), gpu)
    result = torch._grouped_mm(rows, matrices, ends := lengths.cumsum(0, dtype=torch.int32))
    terms = torch._grouped_mm(rows.t(), rows, ends)
    eb.synchronize()
    assert not eb.stats().bytes_to_host
    assert_identical(result, torch.cat([a[:9] @ b[0], a[9:40] @ b[1], torch.zeros(10, 4)]))
    assert_identical(terms, torch._grouped_mm(a.t(), a, ends_of(9, 31)))


def test_a_large_gradient_is_a_product_for_each_group(gpu, monkeypatch):
    monkeypatch.setattr(grouped_products, "_MOST_TILED_BYTES", 0)
    check_kernel(torch._grouped_mm, whole(4, 12), whole(12, 8), ends_of(5, 0, 7), device=gpu)


def test_no_rows(gpu, strict):
    a, b, ends = eb.to((whole(0, 8), whole(2, 8, 4), ends_of(0, 0)), gpu)
    assert torch._grouped_mm(a, b, ends).shape == (0, 4)
    assert_identical(torch._grouped_mm(a.t(), a, ends), torch.zeros(2, 8, 8))


def test_errors_are_torchs(gpu):
    a, b, ends = whole(9, 8), whole(2, 8, 4), ends_of(4, 5)
    check_error(torch._grouped_mm, a, b, device=gpu)
    check_error(torch._grouped_mm, a, b, ends.long(), device=gpu)
    check_error(torch._grouped_mm, a, b, ends[:1], device=gpu)
    check_error(torch._grouped_mm, a, whole(2, 8, 3), ends, device=gpu)
    check_error(torch._int_mm, a, b[0], device=gpu)


@pytest.mark.parametrize("depth", [0, 7, 2100, 40_000])
def test_products_of_bytes_are_exact(gpu, depth):
    a, b = (torch.randint(-128, 128, (n, depth), dtype=torch.int8) for n in (17, 19))
    a[0], b[0], b[1] = 127, 127, -128
    check_kernel(lambda a, b: torch._int_mm(a, b.t()), a, b, device=gpu)
