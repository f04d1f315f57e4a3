"""A program's temporaries share one block, and nothing is held for results that nobody reads."""

import pytest
import torch

import eagerbackend as eb
from eagerbackend._core.kernel import SCHEDULE_WORDS, Geometry
from tests.support import assert_identical, memory_left, watching_launches


def chain(x, weight, length=12):
    for _ in range(length):
        x = (x @ weight).clamp(-2, 2)
    return x


def operands(rows, device=None):
    torch.manual_seed(0)
    made = torch.randint(-1, 2, (rows, 32)).float(), torch.randint(-1, 2, (32, 32)).float()
    return [eb.Tensor(t, device) for t in made] if device else made


@pytest.mark.parametrize("rows", [3, 1000, 20_000, 70_000])
def test_temporaries_take_turns_at_any_size(strict, rows):
    x, weight = operands(rows, "cpu")
    eb.reset_peak_memory()
    before = eb.memory_info().allocated
    assert_identical(chain(x, weight), chain(*operands(rows)))
    assert eb.memory_info().peak - before <= 3 * (x.nbytes + 8192)
    assert eb.memory_info().allocated == before


def test_a_repeated_program_finds_its_buffers_in_the_same_places(strict, device):
    def note(kernel, block):
        first = SCHEDULE_WORDS + len(
            Geometry.from_words(kernel, block[SCHEDULE_WORDS:]).words(kernel)
        )
        runs[-1].append(block[first : first + len(kernel.buffers)])

    (x, weight), runs = operands(200, device), []
    with watching_launches(note):
        for _ in range(3):
            runs.append([])
            eb.synchronize(chain(x, weight))
    assert len(runs[1]) == 12 and runs[1] == runs[2]


def test_a_program_runs_on_kernels_without_room_for_its_block(strict):
    x, weight = operands(1000, "cpu")
    result = chain(x, weight)
    with memory_left("cpu", 2 * x.nbytes):
        eb.synchronize(result)
    assert_identical(result, chain(*operands(1000)))
    assert not eb.stats().fallback_ops


def test_a_result_that_is_never_read_lets_go_of_its_inputs(strict, device):
    (x, weight), in_use = operands(200, device), []
    for _ in range(6):
        eb.synchronize(hidden := x @ weight)
        hidden.exp()
        in_use.append(eb.device_of(x).usage().allocated)
    assert in_use[2:] == [in_use[1]] * 4


def test_updates_of_thousands_of_tensors_by_one_scalar_fuse(strict):
    tensors, scale = [eb.Tensor(torch.ones(4)) for _ in range(3000)], eb.Tensor(torch.tensor(2.0))
    torch._foreach_mul_(tensors, scale)
    torch._foreach_add_(tensors, 1)
    eb.synchronize()
    assert eb.stats().launches <= 3000
    assert all(t.tolist() == [3] * 4 for t in tensors)
