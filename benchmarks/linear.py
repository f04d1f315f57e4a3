"""`linear` with a bias and GELU, from one row to many, beside what the machine can do."""

import ctypes
import os
import subprocess
import tempfile
import time

import torch
import torch.nn.functional as F

import eagerbackend as eb
from benchmarks.measure import Contestant, race

ROWS = [1 << power for power in range(12)]
INPUTS, OUTPUTS, LAYERS = 768, 3072, 8  # 75 MB of weights, so that they come from memory

_PEAK = """
typedef float Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
extern "C" double spin(long turns, float seed) {
  double operations = 0;
#pragma omp parallel reduction(+ : operations)
  {
    Vector sums[12], factor = seed + Vector{};
    for (int i = 0; i < 12; ++i) sums[i] = factor + float(i);
    for (long turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = sum * factor + factor;
    }
    for (Vector& sum : sums) operations += turns * 2.0 * sizeof(Vector) / 4 * (sum[0] > 0);
  }
  return operations;
}
"""


def best_rate(work):
    def rate():
        started = time.perf_counter()
        return work() / (time.perf_counter() - started)

    return max(rate() for _ in range(9))


def peak_rate():
    """Float32 operations a second of multiply-adds in registers, on all cores."""
    with tempfile.TemporaryDirectory() as folder:
        flags = "-x c++ - -O2 -march=native -fopenmp -shared -fPIC -o".split()
        command = [os.environ.get("CXX", "c++"), *flags, f"{folder}/peak.so"]
        subprocess.run(command, input=_PEAK, text=True, check=True)
        spin = ctypes.CDLL(f"{folder}/peak.so").spin
    spin.restype = ctypes.c_double
    return best_rate(lambda: spin(ctypes.c_long(10**7), ctypes.c_float(0.5)))


def run(device):
    torch.manual_seed(0)
    weights, bias = torch.randn(LAYERS, OUTPUTS, INPUTS) / INPUTS**0.5, torch.randn(OUTPUTS)
    limits = {"peak": peak_rate(), "bandwidth": best_rate(lambda: weights.sum() and weights.nbytes)}

    def contestant(x, device):
        x, own, shift = (eb.Tensor(t, device) if device else t for t in (x, weights, bias))
        return Contestant(lambda: [F.gelu(F.linear(x, w, shift)) for w in own], device)

    rows = []
    for count in ROWS:
        x = torch.randn(count, INPUTS)
        contestants = {"native": contestant(x, None), "fused": contestant(x, device)}
        times = race(contestants, tolerance=1e-4)
        seconds = times["fused"]["seconds"]
        rates = {"rate": 2 * count * weights.numel() / seconds, "reading": weights.nbytes / seconds}
        rows.append({"rows": count, "times": times} | rates | limits)
    return rows
