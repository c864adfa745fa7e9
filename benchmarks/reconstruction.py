"""Iterative reconstruction and its trajectory gradient, beside tuned mirtorch, SigPy and BART.

Every time includes the set-up. Our solvers run as users get them, with their default steps. They
are preconditioned, so the fastest peer takes the fewest steps that make it as accurate. It is
given its step size. Each note also has the ratio at equal steps.
"""

import ctypes
import gc
import shutil
import subprocess
import threading
import time
import warnings
from functools import partial

import numpy as np
import psutil
import torch

from benchmarks.timing import Result, median_seconds, time_call
from benchmarks.workloads import (
    CG_STEPS,
    FISTA_STEPS,
    SPARSITY,
    TIKHONOV,
    Workload,
    fewest_steps,
    plain_cg,
)
from scantrial.physics.wavelets import to_wavelets
from scantrial.recon import solvers


def _mirtorch_solver(workload, is_l1, toeplitz=False):
    from mirtorch.alg import FISTA
    from mirtorch.linear import NuSense, NuSenseGram, Sense, Wavelet2D
    from mirtorch.prox import L1Regularizer

    is_cartesian = workload.trajectory is None
    scale = 1 if is_cartesian else 0.5
    samples = scale * (workload.samples if is_cartesian else workload.samples.mT.flatten(2))
    bound = workload.lipschitz_bound * scale**2

    def solve(steps):
        if is_cartesian:
            encoding = Sense(workload.maps, workload.mask[None].float())
        else:
            encoding = NuSense(workload.maps, workload.radians, eps=1e-4)
        gram = NuSenseGram(workload.maps, workload.radians) if toeplitz else encoding.H * encoding
        rhs = encoding.H * samples
        if not is_l1:
            return plain_cg(lambda image: gram * image, rhs, TIKHONOV * scale**2, steps)
        wavelets = Wavelet2D(tuple(rhs.shape), "db2", "periodization", J=4)
        prox = L1Regularizer(SPARSITY * scale**2, T=wavelets)
        options = {"max_iter": steps, "compile": False}
        fista = FISTA(lambda image: gram * image - rhs, bound, prox, **options)
        return fista.run(torch.zeros_like(rhs))

    return solve


def _sigpy_solver(workload, is_l1):
    from sigpy.mri import app

    options = {
        "y": workload.samples[0].numpy(),
        "mps": workload.maps[0].numpy(),
        "coord": None if workload.trajectory is None else workload.trajectory.numpy(),
        "show_pbar": False,
    }
    if not is_l1:
        return lambda steps: app.SenseRecon(**options, lamda=TIKHONOV, max_iter=steps).run()
    options |= {"wave_name": "db2", "alpha": 1 / workload.lipschitz_bound}
    return lambda steps: app.L1WaveletRecon(**options, lamda=SPARSITY, max_iter=steps).run()


def _bart_solver(workload, is_l1, folder):
    command = f"bart pics -w 1 -l2 -r {TIKHONOV}"
    if is_l1:
        step_size = 1 / workload.lipschitz_bound
        command = f"bart pics -w 1 -R W:3:0:{SPARSITY} -n -s {step_size}"
    arrays = {"maps": workload.maps[0].permute(1, 2, 0)[:, :, None]}
    if workload.trajectory is None:
        arrays["kspace"] = workload.samples[0].permute(1, 2, 0)[:, :, None]
    else:
        arrays["kspace"] = workload.samples.permute(0, 2, 3, 1)
        arrays["trajectory"] = torch.nn.functional.pad(workload.trajectory, (0, 1)).permute(2, 0, 1)
        command += " -t trajectory"
    for name, array in arrays.items():
        (folder / f"{name}.hdr").write_text(f"# Dimensions\n{' '.join(map(str, array.shape))}\n")
        array.numpy().astype(np.complex64).T.tofile(folder / f"{name}.cfl")

    def solve(steps):
        words = [*command.split(), "-i", str(steps), "kspace", "maps", "image"]
        subprocess.run(words, cwd=folder, check=True, capture_output=True)
        return np.fromfile(folder / "image.cfl", np.complex64).reshape(workload.size, -1).T

    return solve


def _peer_solvers(workload, is_l1, folder):
    """Return, by name, a function of the steps that sets up and solves the problem, to an image."""
    peers = {"mirtorch": _mirtorch_solver(workload, is_l1), "SigPy": _sigpy_solver(workload, is_l1)}
    if workload.trajectory is not None:
        peers["mirtorch Toeplitz"] = _mirtorch_solver(workload, is_l1, toeplitz=True)
    if shutil.which("bart"):
        peers["BART"] = _bart_solver(workload, is_l1, folder)
    return peers


def _estimate_seconds(solve, steps):
    """Extrapolate from two short solves, since the slower peers would take minutes."""
    solve(1)  # The first call may compile.
    few_s, more_s = (time_call(partial(solve, count))[0] for count in (1, 7))
    return few_s + max(more_s - few_s, 0) / 6 * (steps - 1)


def _compare_solvers(case, workload, folder, *, is_l1, target):
    warnings.simplefilter("ignore")  # The peers warn of their own deprecations.
    peers, steps = _peer_solvers(workload, is_l1, folder), FISTA_STEPS if is_l1 else CG_STEPS
    peers_s = {name: _estimate_seconds(solve, steps) for name, solve in peers.items()}
    peer, encoding = min(peers_s, key=peers_s.get), workload.encoding()
    weight = SPARSITY / float(solvers.image_level(encoding, encoding.adjoint(workload.samples)))

    def ours(**options):
        problem = workload.encoding(), workload.samples
        if is_l1:
            return solvers.l1_wavelet(*problem, weight, spin=False, **options)
        return solvers.cg_sense(*problem, TIKHONOV, **options)

    def nrmse_and_cost(image):
        """The cost is the function that both sides minimise."""
        image = torch.as_tensor(image).cfloat().contiguous().view_as(workload.phantom)
        penalty = SPARSITY * to_wavelets(image).abs() if is_l1 else TIKHONOV / 2 * image.abs() ** 2
        misfit = (encoding.forward(image) - workload.samples).abs().square().sum() / 2
        return np.array([workload.nrmse(image), float(misfit + penalty.sum())])

    goal = nrmse_and_cost(ours())
    peer_steps = fewest_steps(lambda count: nrmse_and_cost(peers[peer](count)), goal)
    seconds, peer_s, equal_steps_s, peer_equal_steps_s = median_seconds(
        ours,
        partial(peers[peer], peer_steps),
        partial(ours, iterations=steps),
        partial(peers[peer], steps),
        repeats=3,
    )
    others = ", ".join(f"{name} about {peers_s[name]:.2f} s" for name in peers if name != peer)
    note = (
        f"NRMSE {goal[0]:.4f} against {workload.nrmse(peers[peer](peer_steps)):.4f} after its "
        f"{peer_steps} steps; at {steps} steps each, {peer_equal_steps_s / equal_steps_s:.1f}x "
        f"and {peer_equal_steps_s:.2f} s, with {others}"
    )
    return Result(case, peer, seconds, peer_s, target, note)


def cg_sense(folder):
    return _compare_solvers("CG-SENSE", Workload(), folder, is_l1=False, target=2)


def l1_wavelet(folder):
    return _compare_solvers("L1-wavelet", Workload(), folder, is_l1=True, target=2)


def other_workloads(folder):
    workloads = {
        "128 x 128, one coil": Workload(128, 1),
        "256 x 256, 32 coils": Workload(256, 32),
        "dense spiral": Workload(256, sampling="spiral"),
        "Cartesian lines": Workload(sampling="lines"),
        "Cartesian points": Workload(sampling="points"),
    }
    for name, workload in workloads.items():
        yield _compare_solvers(f"CG-SENSE, {name}", workload, folder, is_l1=False, target=1)
        yield _compare_solvers(f"L1-wavelet, {name}", workload, folder, is_l1=True, target=1)


def _peak_memory_mb(function):
    """Return the most resident memory that one call adds."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    process, worker = psutil.Process(), threading.Thread(target=function)
    resident_bytes = [process.memory_info().rss]
    worker.start()
    while worker.is_alive():
        resident_bytes.append(process.memory_info().rss)
        time.sleep(0.001)
    return (max(resident_bytes) - resident_bytes[0]) / 1e6


def trajectory_step(folder):
    """SigPy and BART have no gradient. The peer's is wrong unless it reorthogonalises."""
    from mirtorch.linear import NuSense

    workload = Workload()

    def mirtorch(steps=CG_STEPS, dtype=torch.complex64, eps=1e-4):
        phantom = workload.phantom[None].to(dtype)
        radians = workload.radians.to(phantom.real.dtype, copy=True)
        encoding = NuSense(workload.maps.to(dtype), radians.requires_grad_(), eps=eps)
        gram = encoding.H * encoding
        image = plain_cg(lambda x: gram * x, gram * phantom, TIKHONOV / 4, steps, True)
        if image.requires_grad:
            (image - phantom).abs().square().sum().backward()
        return workload.nrmse(image), radians.grad

    _, exact_gradient = mirtorch(dtype=torch.complex128, eps=1e-12)

    def gradient_error(method):
        error = method()[1].flatten() - exact_gradient.flatten()
        return float(error.norm() / exact_gradient.norm())

    ours = partial(workload.trajectory_gradient, CG_STEPS)
    plain = partial(ours, precondition=False)
    peer_steps = fewest_steps(torch.no_grad()(lambda steps: mirtorch(steps)[0]), ours()[0])
    peer = partial(mirtorch, peer_steps)
    seconds, peer_s, plain_s, peer_plain_s = median_seconds(ours, peer, plain, mirtorch, repeats=3)
    note = (
        f"it needs {peer_steps} steps for our error, and {_peak_memory_mb(peer):.0f} MB against "
        f"our {_peak_memory_mb(ours):.0f}; at {CG_STEPS} plain steps each, "
        f"{peer_plain_s / plain_s:.1f}x, and our gradient errs by {gradient_error(plain):.1e} "
        f"against {gradient_error(mirtorch):.1e}"
    )
    return Result("trajectory step", "mirtorch", seconds, peer_s, target=3, note=note)
