"""Image filters, complex contractions and scatters, each in its common spellings."""

import cmath
import math

import torch
import torch.nn.functional as F


def _photo():
    torch.manual_seed(0)
    return torch.randint(256, (720, 1280, 3), dtype=torch.uint8)


def _thumbnail(image):
    """Rounding may move a rare pixel by one level."""
    return image[::8, ::8].float().mean((0, 1))


def work_unsharp_mask():
    """Sharpen interleaved uint8 pixels in linear light, with a separable blur made of slices."""
    photo, taps = _photo(), [1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16]
    height, width, _ = photo.shape

    def step():
        x = (photo.permute(2, 0, 1).float() / 255) ** 2.2
        wide = F.pad(x[None], (2, 2, 2, 2), mode="replicate")[0]
        across = sum(tap * wide[:, :, i : i + width] for i, tap in enumerate(taps))
        blurred = sum(tap * across[:, i : i + height] for i, tap in enumerate(taps))
        sharp = (x + 1.5 * (x - blurred)).clamp(0, 1) ** (1 / 2.2)
        out = (sharp * 255).round().to(torch.uint8).permute(1, 2, 0).contiguous()
        return _thumbnail(out)

    return step


def work_blur_and_edges():
    """Blur interleaved uint8 pixels and darken their edges, with `conv2d`."""
    photo = _photo()
    bell = torch.exp(-(torch.arange(-2.0, 3) ** 2) / 2)
    blur = (torch.outer(bell, bell) / bell.sum() ** 2).expand(3, 1, 5, 5).contiguous()
    sobel = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    sobel = torch.stack([sobel, sobel.T])[:, None]
    luma = torch.tensor([0.2126, 0.7152, 0.0722]).view(1, 3, 1, 1)

    def step():
        x = photo.permute(2, 0, 1)[None].float().div(255).pow(2.2)
        smooth = F.conv2d(F.pad(x, (2, 2, 2, 2), mode="replicate"), blur, groups=3)
        grey = (smooth * luma).sum(1, keepdim=True)
        slopes = F.conv2d(F.pad(grey, (1, 1, 1, 1), mode="replicate"), sobel)
        edges = slopes.square().sum(1, keepdim=True).sqrt()
        out = (smooth * (1 - edges.clamp(max=1))).pow(1 / 2.2).mul(255).add(0.5).byte()
        return _thumbnail(out[0].permute(1, 2, 0))

    return step


def work_bilateral_filter():
    """Smooth interleaved uint8 pixels but not their edges, with the channels kept last."""
    photo = _photo()
    height, width, _ = photo.shape

    def step():
        x = (photo / 255) ** 2.2
        wide = F.pad(x.permute(2, 0, 1), (1, 1, 1, 1), mode="replicate").permute(1, 2, 0)
        total, weights = torch.zeros_like(x), torch.zeros(height, width, 1)
        for i in range(3):
            for j in range(3):
                near = wide[i : i + height, j : j + width]
                weight = torch.exp(-((near - x) ** 2).sum(-1, keepdim=True) / 0.1)
                total += weight * near
                weights += weight
        return _thumbnail(((total / weights) ** (1 / 2.2) * 255).round().byte())

    return step


def work_colour_grade():
    """Mix the channels of interleaved uint8 pixels in linear light, by `@` and by `einsum`."""
    photo, there, back = _photo(), torch.rand(3, 3) / 2, torch.rand(3, 3) / 2

    def step():
        mixed = (photo / 255) ** 2.2 @ there.T
        graded = torch.einsum("hwc,dc->hwd", mixed / (1 + mixed), back)
        return _thumbnail((graded ** (1 / 2.2) * 255).byte())

    return step


def _gates(dtype):
    def rotation(angle):
        c, s = math.cos(angle), math.sin(angle) * cmath.exp(1j * angle)
        return torch.tensor([[c, -s.conjugate()], [s, c]], dtype=dtype)

    entangler = torch.kron(rotation(0.4), rotation(0.9))[[0, 1, 3, 2]]
    return [rotation(0.1 + 0.2 * i) for i in range(18)], entangler


def _ground_state(qubits, dtype):
    state = torch.zeros(2**qubits, dtype=dtype)
    state[0] = 1
    return state


def work_circuit_by_tensordot():
    """A layer of gates on 18 qubits, with an axis for each, in complex64."""
    qubits, (singles, pair) = 18, _gates(torch.complex64)
    pair = pair.view(2, 2, 2, 2)

    def step():
        state = _ground_state(qubits, torch.complex64).view([2] * qubits)
        for q, gate in enumerate(singles):
            state = torch.tensordot(gate, state, ([1], [q])).movedim(0, q)
        for q in range(qubits - 1):
            state = torch.tensordot(pair, state, ([2, 3], [q, q + 1])).movedim((0, 1), (q, q + 1))
        return (state.abs() ** 2).reshape(64, -1).sum(1)

    return step


def work_circuit_by_einsum():
    """The same in complex128, on a state that is reshaped around each gate."""
    qubits, (singles, pair) = 18, _gates(torch.complex128)

    def step():
        state = _ground_state(qubits, torch.complex128)
        for q, gate in enumerate(singles):
            state = torch.einsum("ab,ibj->iaj", gate, state.reshape(2**q, 2, -1))
        for q in range(qubits - 1):
            state = torch.einsum("ab,ibj->iaj", pair, state.reshape(2**q, 4, -1))
        return (state.conj() * state).real.reshape(64, -1).sum(1)

    return step


def work_circuit_by_matmul():
    """The same in complex64, with a gate that broadcasts over a batch."""
    qubits, (singles, pair) = 18, _gates(torch.complex64)

    def step():
        state = _ground_state(qubits, torch.complex64)
        for q, gate in enumerate(singles):
            state = gate @ state.view(2**q, 2, -1)
        for q in range(qubits - 1):
            state = pair @ state.view(2**q, 4, -1)
        return state.abs().square().view(64, -1).sum(1)

    return step


def work_density_matrix():
    """Four steps of a damped system of 256 levels: dense complex products."""
    torch.manual_seed(0)
    noise = torch.randn(256, 256, dtype=torch.complex64)
    turn, start = torch.linalg.qr(noise)[0], noise @ noise.mH / 256**2

    def step():
        rho = start
        for _ in range(4):
            rho = 0.9 * (turn @ rho @ turn.mH) + 0.1 * start
        return rho

    return step


def work_cloud_in_cell():
    """Deposit 500,000 particles on a 256 x 256 grid with `index_put_`, and push them."""
    torch.manual_seed(0)
    n, position, mass = 256, torch.rand(500_000, 2), torch.rand(500_000)

    def step():
        scaled = position * n
        cell = scaled.floor().long()
        fraction, grid = scaled - cell, torch.zeros(n, n)
        for dx in (0, 1):
            for dy in (0, 1):
                wx = fraction[:, 0] if dx else 1 - fraction[:, 0]
                wy = fraction[:, 1] if dy else 1 - fraction[:, 1]
                places = (cell[:, 0] + dx) % n, (cell[:, 1] + dy) % n
                grid.index_put_(places, mass * wx * wy, accumulate=True)
        slope = torch.stack([grid.roll(1, d) - grid.roll(-1, d) for d in (0, 1)], -1)
        return [grid, (position + 1e-4 * slope[cell[:, 0], cell[:, 1]]).clamp(0, 1)]

    return step


def work_plasma():
    """Four steps of 400,000 charges on a line, with `scatter_add_` and `index_add_`."""
    torch.manual_seed(0)
    n, start, speed = 1024, torch.rand(400_000) * 1024, torch.randn(400_000)

    def step():
        x, v = start, speed
        for _ in range(4):
            left = x.floor().long() % n
            right, share = (left + 1) % n, x - x.floor()
            density = torch.zeros(n).scatter_add_(0, left, 1 - share).index_add_(0, right, share)
            field = (density / density.mean() - 1).cumsum(0)
            v = v + 0.01 * (field[left] * (1 - share) + field[right] * share)
            x = (x + 0.1 * v) % n
        return [density, v]

    return step


def work_voxel_means():
    """Count 500,000 points by voxel, and average their colours: `bincount` and rows of three."""
    torch.manual_seed(0)
    points, colours = torch.randn(500_000, 3), torch.rand(500_000, 3)

    def step():
        cell = (points * 8 + 24).long().clamp(0, 47)
        flat = (cell[:, 0] * 48 + cell[:, 1]) * 48 + cell[:, 2]
        counts = torch.bincount(flat, minlength=48**3)
        sums = torch.zeros(48**3, 3).index_add_(0, flat, colours)
        return sums / counts.clamp(min=1)[:, None]

    return step


def _graph(nodes, edges):
    torch.manual_seed(0)
    return *torch.randint(nodes, (2, edges)), torch.rand(edges)


def work_shortest_paths():
    """Bellman-Ford on 50,000 nodes and 400,000 edges, until nothing changes."""
    nodes = 50_000
    source, target, length = _graph(nodes, 400_000)

    def step():
        distance = torch.full((nodes,), math.inf)
        distance[0] = 0
        while True:
            shorter = distance.scatter_reduce(0, target, distance[source] + length, "amin")
            if torch.equal(shorter, distance):
                return distance
            distance = shorter

    return step


def work_components():
    """Ten rounds of label propagation on 100,000 nodes and 500,000 edges, in integers."""
    nodes = 100_000
    source, target, _ = _graph(nodes, 500_000)

    def step():
        label = torch.arange(nodes)
        for _ in range(10):
            label.scatter_reduce_(0, target, label.gather(0, source), reduce="amin")
            label = label[label]
        return label

    return step


def work_page_rank():
    """Ten iterations on 100,000 nodes and a million edges, with `index_add_`."""
    nodes = 100_000
    source, target, _ = _graph(nodes, 1_000_000)
    degree = torch.bincount(source, minlength=nodes).clamp(min=1)

    def step():
        rank = torch.full((nodes,), 1 / nodes)
        for _ in range(10):
            passed = torch.zeros(nodes).index_add_(0, target, rank[source] / degree[source])
            rank = 0.15 / nodes + 0.85 * passed
        return rank * nodes

    return step


def work_weighted_rank():
    """The same with weighted edges, `scatter_add_` and a test on each iteration."""
    nodes = 100_000
    source, target, weight = _graph(nodes, 1_000_000)
    weight = weight / torch.zeros(nodes).scatter_add_(0, source, weight)[source]

    def step():
        rank = torch.ones(nodes)
        for _ in range(10):
            new = torch.zeros_like(rank).scatter_add_(0, target, rank[source] * weight)
            new = 0.15 + 0.85 * new
            change, rank = (new - rank).abs().sum().item(), new
            if change < 1e-6:
                break
        return rank

    return step
