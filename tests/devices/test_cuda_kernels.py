"""The smaller GPU tests on CUDA, whose PTX a simulator runs."""

import pytest

from tests import cuda_simulator
from tests.support import ROOT, run_python

SLICES = {
    "codegen/test_gpu_halves.py": "dtype1 and (16-8 or 72-200 or 67-45 or 9000 or epilogues"
    " or convolutions or masked or embeddings or 1-300 or 33-50 or 70-200 or 270 or dropout)",
    "codegen/test_gpu_attention.py": "7-1100 or 600-9 or (seed and causal) or 160",
    "codegen/test_gpu_rows.py": "dtype1 or linear-3 or major-8 or narrow or shape2",
    "codegen/test_gpu_tiles.py": "not (2900 or 550 or stores_no_scores or wide_kernels)",
    "codegen/test_gpu_vectors.py": "not every_elementwise",
    "codegen/test_narrow_weights.py": "on_a_gpu",
    "frontend/test_places.py": "shape2 or triangles",
    "frontend/test_sequences.py": "bits",
    "ops/test_fourier.py": "1009 or 400",
    "ops/test_gpu_training.py": "cuda",
    "ops/test_corners.py": "totals or long_norm",
    "ops/test_scattering.py": "cuda-0-amax or cuda-0-mean or cuda-1-prod or cuda-amin"
    " or last_of_a_run",
    "ops/test_grouped_products.py": "lengths1 or lengths2-dtype1 or 2100",
}


@pytest.mark.long
@pytest.mark.parametrize("name", SLICES)
def test_on_the_simulator(name, tmp_path):
    chosen = ROOT / "tests" / name, "-k", f"cuda and ({SLICES[name]})"
    driver = cuda_simulator.build(tmp_path, runs_kernels=True)
    done = run_python(
        "-m", "pytest", "-rs", "-p", "no:cacheprovider", *chosen, timeout=900, **driver
    )
    assert "SKIPPED" not in done.stdout, done.stdout


@pytest.mark.long
def test_draws_on_the_simulator(tmp_path):
    chosen = ROOT / "tests/frontend/test_distributions.py", "-k", "dropout or ends6 or exponential"
    driver = cuda_simulator.build(tmp_path, runs_kernels=True) | {"TEST_DEVICES": "cuda"}
    done = run_python("-m", "pytest", "-rs", "-p", "no:cacheprovider", *chosen, **driver)
    assert "SKIPPED" not in done.stdout, done.stdout


@pytest.mark.long
def test_a_matrix_kernel_that_the_driver_rejects_is_dropped(tmp_path):
    code = """
        import pytest
        from tests.support import check_kernel

        device = eb.parallel.get_device("cuda")
        load, spoiled = device.load, lambda code: code.replace(b".version", b".verses")
        device.load = lambda code, one: load(spoiled(code) if one.matrix_form else code, one)
        with pytest.warns(RuntimeWarning, match="matrix units.*cannot be loaded"):
            check_kernel(torch.mm, *torch.randint(-2, 3, (2, 72, 72)).half(), device="cuda")
    """
    run_python(code=code, **cuda_simulator.build(tmp_path, runs_kernels=True))


@pytest.mark.long
def test_matrix_units_that_are_wrong_are_dropped(tmp_path):
    driver = cuda_simulator.build(tmp_path, runs_kernels=True)
    code = """
        import pytest, torch.nn.functional as F
        from tests.support import check_kernel

        x, y = torch.randint(-2, 3, (2, 72, 72)).bfloat16()
        for program in (torch.mm, lambda x, y: x.addmm_(y, y), lambda x, y: x[1:, 1:] @ y[1:]):
            with pytest.warns(RuntimeWarning, match="matrix units of cuda:0") as caught:
                for _ in range(2):
                    check_kernel(program, x.clone(), y, device="cuda", rtol=0, atol=0)
                    check_kernel(program, y.clone(), x, device="cuda", rtol=0, atol=0)
            assert len(caught) == 1
        check_kernel(lambda x, y: (x @ y).neg(), x, y * 0, device="cuda")  # which proves nothing
        with pytest.warns(RuntimeWarning, match="matrix units"):
            check_kernel(lambda x, y: (x @ y).neg(), x, y, device="cuda", rtol=0, atol=0)
        with pytest.warns(RuntimeWarning, match="matrix units"):
            qkv = torch.randn(3, 1, 2, 70, 16).half()
            check_kernel(F.scaled_dot_product_attention, *qkv, device="cuda", rtol=0, atol=2e-3)
    """
    run_python(code=code, FAKE_CUDA_WRONG_MATRICES=1, **driver)
