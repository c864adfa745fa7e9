"""Iterative reconstruction and its trajectory gradient, beside tuned mirtorch, SigPy and BART.

Every time includes the set-up. The peers run 20 steps of CG or 40 of FISTA, with the step size
given to them. Ours are preconditioned, so each case times the fewest steps that are at least as
accurate as the fastest peer, and its note gives the ratio at the peer's number of steps too.
"""

import ctypes
import gc
import shutil
import subprocess
import threading
import time
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import Result, median_seconds, timed
from scantrial.physics.coils import simulated_sensitivities
from scantrial.physics.encoding import Encoding
from scantrial.physics.wavelets import to_wavelets
from scantrial.protocol.trajectories import spokes
from scantrial.recon import solvers
from scantrial.recon.krylov import solve

# For an orthonormal transform. mirtorch's is half as large, so it gets a quarter of each.
TIKHONOV, SPARSITY = 4e-3, 8e-3


@dataclass
class Workload:
    """A phantom of ellipses with smooth phase. The default is workload W."""

    size: int = 320
    coils: int = 8
    sampling: str = "radial"

    def __post_init__(self):
        n, rng = self.size, np.random.default_rng(0)
        u, v = np.meshgrid(*[np.linspace(-1, 1, n, endpoint=False)] * 2, indexing="ij")
        image = (np.hypot(u / 0.9, v / 0.7) < 1) - 0.6 * (np.hypot(u / 0.84, v / 0.65) < 1)
        for _ in range(25):
            (a, b), (p, q) = rng.uniform(-0.4, 0.4, 2), rng.uniform(0.03, 0.22, 2)
            image += rng.uniform(-0.15, 0.25) * (np.hypot((u - a) / p, (v - b) / q) < 1)
        self.truth = torch.from_numpy(image * np.exp(0.8j * u + 0.5j * v**2))[None].cfloat()
        self.maps = simulated_sensitivities(self.coils, n, n)[None]
        self.path = self.mask = None
        if self.sampling == "radial":
            self.path = torch.from_numpy(spokes(np.arange(16) * np.pi / 16, 4 * n) * n / 2).float()
        elif self.sampling == "spiral":  # 32 arms at Nyquist's pitch
            radius = np.sqrt(np.linspace(0, 1, 4096, endpoint=False))[:, None]
            arms = n / 2 * radius * np.exp(2j * np.pi * (radius * n / 64 + np.arange(32) / 32))
            self.path = torch.view_as_real(torch.from_numpy(arms)).float()
        else:
            offset = np.abs(np.arange(n) - n // 2)
            chosen = rng.random(n if self.sampling == "lines" else (n, n)) < 0.22
            centre = (
                offset < 12 if self.sampling == "lines" else np.maximum.outer(offset, offset) < 12
            )
            self.mask = torch.from_numpy(chosen | centre).expand(n, n)
        self.samples = self.operator().forward(self.truth).contiguous()

    def operator(self, path=None):
        path = self.path if path is None else path
        return Encoding.of(self.maps, trajectory=path, mask=self.mask)

    def error(self, image):
        """NRMSE at the best scale, since BART's NUFFT has one of its own."""
        image, truth = torch.as_tensor(image).detach().flatten().cfloat(), self.truth.flatten()
        fitted = image * torch.vdot(image, truth) / torch.vdot(image, image)
        return float((fitted - truth).norm() / truth.norm())

    @cached_property
    def norm(self):
        operator, image = self.operator(), self.truth
        for _ in range(20):
            image = operator.normal(image / image.norm())
        return 1.05 * float(image.norm())

    @cached_property
    def radians(self):
        return self.path.permute(2, 1, 0).reshape(1, 2, -1) * (2 * np.pi / self.size)


def _cg(operator, right, shift, steps=20, orthogonal=False):
    """Textbook CG, for the peers' operators: mirtorch's own is slower, and has no such gradient."""
    x, residual, direction, earlier = 0, right, right, []
    size = torch.vdot(right.flatten(), right.flatten()).real
    for _ in range(steps):
        earlier += [residual / size.sqrt()] if orthogonal else []
        mapped = operator(direction) + shift * direction
        step = size / torch.vdot(direction.flatten(), mapped.flatten()).real
        x, residual = x + step * direction, residual - step * mapped
        for unit in earlier:
            residual = residual - torch.vdot(unit.flatten(), residual.flatten()) * unit
        size, before = torch.vdot(residual.flatten(), residual.flatten()).real, size
        direction = residual + size / before * direction
    return x


def _mirtorch(work, sparse, toeplitz):
    from mirtorch.alg import FISTA
    from mirtorch.linear import NuSense, NuSenseGram, Sense, Wavelet2D
    from mirtorch.prox import L1Regularizer

    scale = 1 if work.path is None else 0.5
    samples = scale * (work.samples if work.path is None else work.samples.mT.flatten(2))
    norm = work.norm * scale**2

    def run():
        if work.path is None:
            operator = Sense(work.maps, work.mask[None].float())
        else:
            operator = NuSense(work.maps, work.radians, eps=1e-4)
        gram = NuSenseGram(work.maps, work.radians) if toeplitz else operator.H * operator
        back = operator.H * samples
        if not sparse:
            return _cg(lambda image: gram * image, back, TIKHONOV * scale**2)
        wavelets = Wavelet2D(tuple(back.shape), "db2", "periodization", J=4)
        prox = L1Regularizer(SPARSITY * scale**2, T=wavelets)
        fista = FISTA(lambda image: gram * image - back, norm, prox, max_iter=40, compile=False)
        return fista.run(torch.zeros_like(back))

    return run


def _sigpy(work, sparse):
    from sigpy.mri import app

    given = {"y": work.samples[0].numpy(), "mps": work.maps[0].numpy(), "show_pbar": False}
    given |= {"coord": None if work.path is None else work.path.numpy()}
    if not sparse:
        return lambda: app.SenseRecon(**given, lamda=TIKHONOV, max_iter=20).run()
    given |= {"wave_name": "db2", "max_iter": 40, "alpha": 1 / work.norm}
    return lambda: app.L1WaveletRecon(**given, lamda=SPARSITY).run()


def _bart(work, sparse, folder):
    arrays = {"maps": work.maps[0].permute(1, 2, 0)[:, :, None]}
    if work.path is None:
        arrays["k"] = work.samples[0].permute(1, 2, 0)[:, :, None]
    else:
        arrays["k"] = work.samples.permute(0, 2, 3, 1)
        arrays["t"] = torch.nn.functional.pad(work.path, (0, 1)).permute(2, 0, 1)
    for name, array in arrays.items():
        (folder / f"{name}.hdr").write_text(f"# Dimensions\n{' '.join(map(str, array.shape))}\n")
        array.numpy().astype("c8").T.tofile(folder / f"{name}.cfl")
    method = f"-l2 -r {TIKHONOV} -i 20"
    if sparse:
        method = f"-R W:3:0:{SPARSITY} -n -i 40 -s {1 / work.norm}"
    command = f"bart pics -w 1 {method} {'-t t' * ('t' in arrays)} k maps x".split()

    def run():
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return np.fromfile(folder / "x.cfl", "c8").reshape(work.size, -1).T

    return run


def _best_of_two(run):
    return min(timed(run)[0] for _ in range(2))  # the first may compile


def _race(name, work, sparse, folder, target):
    warnings.simplefilter("ignore")
    peers = {"mirtorch": _mirtorch(work, sparse, False), "SigPy": _sigpy(work, sparse)}
    peers |= {} if work.path is None else {"mirtorch Toeplitz": _mirtorch(work, sparse, True)}
    peers |= {"BART": _bart(work, sparse, folder)} if shutil.which("bart") else {}
    once = {peer: _best_of_two(run) for peer, run in peers.items()}
    peer, steps = min(once, key=once.get), 40 if sparse else 20
    operator = work.operator()
    weight = SPARSITY / float(solvers.image_level(operator, operator.adjoint(work.samples)))

    def ours(count):
        if sparse:
            return solvers.l1_wavelet(work.operator(), work.samples, weight, count, spin=False)
        return solvers.cg_sense(work.operator(), work.samples, TIKHONOV, count)

    def scores(image):
        """The error, and the cost that both sides minimise."""
        image = image.view_as(work.truth)
        penalty = TIKHONOV / 2 * image.abs().square()
        penalty = SPARSITY * to_wavelets(image).abs() if sparse else penalty
        misfit = (operator.forward(image) - work.samples).abs().square().sum() / 2
        return np.array([work.error(image), float(misfit + penalty.sum())])

    # Within a thousandth counts as equal, as happens once both have converged.
    goal = scores(torch.as_tensor(peers[peer]()).cfloat().contiguous())
    counts = [*range(6, 16), *range(16, 3 * steps, steps // 10)]
    enough = next(n for n in counts if (scores(ours(n)) <= 1.001 * goal).all())
    fewest, same, theirs = median_seconds(lambda: ours(enough), lambda: ours(steps), peers[peer])
    others = ", ".join(
        f"{other} {seconds:.2f} s" for other, seconds in once.items() if other != peer
    )
    note = (
        f"NRMSE {work.error(ours(enough)):.4f} in {enough} steps against {goal[0]:.4f} in {steps}; "
        f"with {steps}, {theirs / same:.1f}x and {work.error(ours(steps)):.4f}; {others}"
    )
    return Result(name, peer, fewest, theirs, target, note)


def cg_sense(folder):
    return _race("CG-SENSE", Workload(), False, folder, target=2)


def l1_wavelet(folder):
    return _race("L1-wavelet", Workload(), True, folder, target=2.5)


def other_workloads(folder):
    workloads = {
        "128 x 128, one coil": Workload(128, 1),
        "256 x 256, 32 coils": Workload(256, 32),
        "dense spiral": Workload(256, sampling="spiral"),
        "Cartesian lines": Workload(sampling="lines"),
        "Cartesian points": Workload(sampling="points"),
    }
    for name, work in workloads.items():
        for method, sparse in (("CG-SENSE", False), ("L1-wavelet", True)):
            yield _race(f"{method}, {name}", work, sparse, folder, target=1)


def _peak_mb(function):
    """The most resident memory that one call adds."""

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6

    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    readings, worker = [resident()], threading.Thread(target=function)
    worker.start()
    while worker.is_alive():
        readings.append(resident())
        time.sleep(0.001)
    return max(readings) - readings[0]


def trajectory_step(folder):
    """SigPy and BART have no gradient for a trajectory."""
    from mirtorch.linear import NuSense

    work = Workload()

    def ours(steps, precondition=True):
        operator = work.operator(path := work.path.clone().requires_grad_())
        image = solve(operator, operator.normal(work.truth), steps, TIKHONOV, None, precondition)
        (image - work.truth).abs().square().sum().backward()
        return work.error(image), path.grad.permute(2, 1, 0).flatten() * work.size / (2 * np.pi)

    def mirtorch(orthogonal=True, kind=torch.complex64, eps=1e-4):
        truth = work.truth[None].to(kind)
        path = work.radians.to(truth.real.dtype, copy=True).requires_grad_()
        operator = NuSense(work.maps.to(kind), path, eps=eps)
        gram = operator.H * operator
        image = _cg(lambda x: gram * x, gram * truth, TIKHONOV / 4, orthogonal=orthogonal)
        (image - truth).abs().square().sum().backward()
        return work.error(image), path.grad.flatten()

    exact = mirtorch(kind=torch.complex128, eps=1e-12)[1]
    gradients = ours(20, False)[1], mirtorch()[1], mirtorch(False)[1]
    wrong = [float((gradient - exact).norm() / exact.norm()) for gradient in gradients]
    goal = mirtorch()[0]
    enough = next(n for n in range(2, 40) if ours(n)[0] <= goal)
    methods = lambda: ours(enough), lambda: ours(20, False), mirtorch, lambda: mirtorch(False)
    fewest, same, theirs, plain = median_seconds(*methods)
    memory = [_peak_mb(method) for method in methods[:3]]
    note = (
        f"{enough} steps against 20, {memory[0]:.0f} MB against {memory[2]:.0f}; with the same 20 "
        f"steps, {theirs / same:.1f}x, {memory[1]:.0f} MB, and a gradient error of {wrong[0]:.1e} "
        f"against {wrong[1]:.1e}; unorthogonalised, mirtorch takes {plain:.2f} s and errs by "
        f"{wrong[2]:.1f}"
    )
    return Result("trajectory step", "mirtorch", fewest, theirs, target=3, note=note)
