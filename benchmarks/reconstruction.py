"""Iterative reconstruction and its trajectory gradient, beside tuned mirtorch, SigPy and BART.

Every time includes the set-up. Each ratio is at equal steps: 20 of CG, or 40 for L1-wavelet, where
the peers are given their step size. Our solvers are preconditioned, so each note also gives the
ratio at the fewest steps that are as accurate as the fastest peer.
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
    TIE_FACTOR,
    TIKHONOV,
    Workload,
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

    def solve():
        if is_cartesian:
            encoding = Sense(workload.maps, workload.mask[None].float())
        else:
            encoding = NuSense(workload.maps, workload.radians, eps=1e-4)
        gram = NuSenseGram(workload.maps, workload.radians) if toeplitz else encoding.H * encoding
        rhs = encoding.H * samples
        if not is_l1:
            return plain_cg(lambda image: gram * image, rhs, TIKHONOV * scale**2)
        wavelets = Wavelet2D(tuple(rhs.shape), "db2", "periodization", J=4)
        prox = L1Regularizer(SPARSITY * scale**2, T=wavelets)
        options = {"max_iter": FISTA_STEPS, "compile": False}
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
        return lambda: app.SenseRecon(**options, lamda=TIKHONOV, max_iter=CG_STEPS).run()
    options |= {"wave_name": "db2", "max_iter": FISTA_STEPS, "alpha": 1 / workload.lipschitz_bound}
    return lambda: app.L1WaveletRecon(**options, lamda=SPARSITY).run()


def _bart_solver(workload, is_l1, folder):
    command = f"bart pics -w 1 -l2 -r {TIKHONOV} -i {CG_STEPS}"
    if is_l1:
        step_size = 1 / workload.lipschitz_bound
        command = f"bart pics -w 1 -R W:3:0:{SPARSITY} -n -i {FISTA_STEPS} -s {step_size}"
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

    def solve():
        words = [*command.split(), "kspace", "maps", "image"]
        subprocess.run(words, cwd=folder, check=True, capture_output=True)
        return np.fromfile(folder / "image.cfl", np.complex64).reshape(workload.size, -1).T

    return solve


def _peer_solvers(workload, is_l1, folder):
    """Return, by name, a function that sets up and solves the problem, and returns its image."""
    peers = {"mirtorch": _mirtorch_solver(workload, is_l1), "SigPy": _sigpy_solver(workload, is_l1)}
    if workload.trajectory is not None:
        peers["mirtorch Toeplitz"] = _mirtorch_solver(workload, is_l1, toeplitz=True)
    if shutil.which("bart"):
        peers["BART"] = _bart_solver(workload, is_l1, folder)
    return peers


def _compare_solvers(case, workload, folder, *, is_l1, target):
    warnings.simplefilter("ignore")  # The peers warn of their own deprecations.
    peers, steps = _peer_solvers(workload, is_l1, folder), FISTA_STEPS if is_l1 else CG_STEPS
    # Each peer runs twice, because its first call may compile.
    peers_s = {name: min(time_call(solve)[0] for _ in range(2)) for name, solve in peers.items()}
    peer, encoding = min(peers_s, key=peers_s.get), workload.encoding()
    weight = SPARSITY / float(solvers.image_level(encoding, encoding.adjoint(workload.samples)))

    def ours(count):
        if is_l1:
            return solvers.l1_wavelet(
                workload.encoding(), workload.samples, weight, count, spin=False
            )
        return solvers.cg_sense(workload.encoding(), workload.samples, TIKHONOV, count)

    def nrmse_and_cost(image):
        """The cost is the function that both sides minimise."""
        image = image.view_as(workload.phantom)
        penalty = SPARSITY * to_wavelets(image).abs() if is_l1 else TIKHONOV / 2 * image.abs() ** 2
        misfit = (encoding.forward(image) - workload.samples).abs().square().sum() / 2
        return np.array([workload.nrmse(image), float(misfit + penalty.sum())])

    goal = nrmse_and_cost(torch.as_tensor(peers[peer]()).cfloat().contiguous())
    counts = [*range(6, 16), *range(16, 3 * steps, steps // 10)]
    fewest = next((n for n in counts if (nrmse_and_cost(ours(n)) <= TIE_FACTOR * goal).all()), None)
    equal_steps_s, fewest_s, peer_s = median_seconds(
        partial(ours, steps), partial(ours, fewest or steps), peers[peer]
    )
    at_equal_accuracy = f"at equal accuracy, {fewest} steps and {peer_s / fewest_s:.1f}x"
    if fewest is None:
        at_equal_accuracy = f"{counts[-1]} steps do not reach both its error and its cost"
    others = ", ".join(f"{name} {peers_s[name]:.2f} s" for name in peers if name != peer)
    note = (
        f"{steps} steps each, NRMSE {workload.nrmse(ours(steps)):.4f} against {goal[0]:.4f}; "
        f"{at_equal_accuracy}; {others}"
    )
    return Result(case, peer, equal_steps_s, peer_s, target, note)


def cg_sense(folder):
    return _compare_solvers("CG-SENSE", Workload(), folder, is_l1=False, target=2)


def l1_wavelet(folder):
    return _compare_solvers("L1-wavelet", Workload(), folder, is_l1=True, target=2.5)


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
    """Both sides differentiate the same unpreconditioned steps. SigPy and BART have no gradient."""
    from mirtorch.linear import NuSense

    workload = Workload()

    def mirtorch(reorthogonalise=True, dtype=torch.complex64, eps=1e-4):
        phantom = workload.phantom[None].to(dtype)
        radians = workload.radians.to(phantom.real.dtype, copy=True).requires_grad_()
        encoding = NuSense(workload.maps.to(dtype), radians, eps=eps)
        gram = encoding.H * encoding
        image = plain_cg(lambda x: gram * x, gram * phantom, TIKHONOV / 4, reorthogonalise)
        (image - phantom).abs().square().sum().backward()
        return workload.nrmse(image), radians.grad.flatten()

    _, exact_gradient = mirtorch(dtype=torch.complex128, eps=1e-12)

    def gradient_error(method):
        return float((method()[1] - exact_gradient).norm() / exact_gradient.norm())

    goal, _ = mirtorch()
    fewest = next(n for n in range(2, 40) if workload.trajectory_gradient(n)[0] <= goal)
    ours = partial(workload.trajectory_gradient, CG_STEPS, precondition=False)
    preconditioned = partial(workload.trajectory_gradient, fewest)
    textbook = partial(mirtorch, reorthogonalise=False)
    seconds, fewest_s, peer_s, textbook_s = median_seconds(ours, preconditioned, mirtorch, textbook)
    note = (
        f"{CG_STEPS} steps each, {_peak_memory_mb(ours):.0f} MB against "
        f"{_peak_memory_mb(mirtorch):.0f}, and a gradient error of {gradient_error(ours):.1e} "
        f"against {gradient_error(mirtorch):.1e}; at equal accuracy, {fewest} preconditioned "
        f"steps, {peer_s / fewest_s:.1f}x and {_peak_memory_mb(preconditioned):.0f} MB; without "
        f"reorthogonalising, mirtorch takes {textbook_s:.2f} s and errs by "
        f"{gradient_error(textbook):.1f}"
    )
    return Result("trajectory step", "mirtorch", seconds, peer_s, target=3, note=note)
