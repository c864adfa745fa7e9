"""`python -m benchmarks.gpu` times the GPU's path, beside plain PyTorch and torchkbnufft.

Without a GPU it times the same on the CPU, which only shows that it runs. Each ratio is at equal
precision and equal steps.
"""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch

from benchmarks import triage
from benchmarks.timing import Result, median_seconds
from benchmarks.workloads import CG_STEPS, TIKHONOV, Workload, plain_cg
from scantrial.device import best_device
from scantrial.recon import solvers

PEER = "torchkbnufft"


def _peer_operators(workload):
    """Return the peer's forward and adjoint, and a function that builds its Toeplitz operator."""
    with warnings.catch_warnings(action="ignore"):
        import torchkbnufft

    shape, radians = (workload.size, workload.size), workload.radians[0]
    options = {"smaps": workload.maps, "norm": "ortho"}
    forward = partial(torchkbnufft.KbNufft(shape).to(best_device()), omega=radians, **options)
    adjoint = torchkbnufft.KbNufftAdjoint(shape).to(best_device())

    def build_toeplitz():
        kernel = torchkbnufft.calc_toeplitz_kernel(radians, shape, norm="ortho")
        return lambda image: torchkbnufft.ToepNufft()(image, kernel, **options)

    return forward, partial(adjoint, omega=radians, **options), build_toeplitz


def cg_sense(size=320):
    workload = Workload(size, device=best_device())
    forward, adjoint, build_toeplitz = _peer_operators(workload)
    samples = forward(workload.phantom[None])

    def peer_by_gridding():
        return plain_cg(lambda image: adjoint(forward(image)), adjoint(samples), TIKHONOV / 4)

    def peer_by_toeplitz():
        return plain_cg(build_toeplitz(), adjoint(samples), TIKHONOV / 4)

    def ours():
        return solvers.cg_sense(workload.encoding(), workload.samples, TIKHONOV)

    seconds, *peers_s = median_seconds(ours, peer_by_gridding, peer_by_toeplitz)
    note = (
        f"{CG_STEPS} steps each, against the faster of its two forms; NRMSE "
        f"{workload.nrmse(ours()):.4f} against {workload.nrmse(peer_by_gridding()):.4f}"
    )
    return Result("CG-SENSE", PEER, seconds, min(peers_s), target=2, note=note)


def trajectory_step(size=320):
    """Both sides differentiate the same unpreconditioned steps.

    torchkbnufft has no gradient for the trajectory, so it gets that of Wang and Fessler: the
    transforms of the image times each coordinate.
    """
    workload = Workload(size, device=best_device())
    forward, adjoint, _ = _peer_operators(workload)
    pixels = torch.arange(size, device=best_device()) - size // 2

    def position_gradient(image, samples):
        """Return (2, points), the gradient of Re <samples, A image> by the trajectory."""
        derivatives = [forward(-1j * image * along) for along in (pixels[:, None], pixels)]
        return (samples.conj() * torch.stack(derivatives)).real.sum(dim=(1, 2))

    class Gram(torch.autograd.Function):
        @staticmethod
        def forward(ctx, image, radians):
            samples = forward(image)
            ctx.save_for_backward(image, samples)
            return adjoint(samples)

        @staticmethod
        def backward(ctx, gradient):
            (image, samples), sampled = ctx.saved_tensors, forward(gradient)
            by_trajectory = position_gradient(image, sampled) + position_gradient(gradient, samples)
            return adjoint(sampled), by_trajectory

    def peer():
        phantom, radians = workload.phantom[None], workload.radians[0].clone().requires_grad_()

        def gram(image):
            return Gram.apply(image, radians)

        image = plain_cg(gram, gram(phantom), TIKHONOV / 4, reorthogonalise=True)
        (image - phantom).abs().square().sum().backward()
        return workload.nrmse(image), radians.grad.flatten()

    ours = partial(workload.trajectory_gradient, CG_STEPS, precondition=False)
    cosine = float(torch.cosine_similarity(ours()[1], peer()[1], dim=0))
    seconds, peer_s = median_seconds(ours, peer)
    note = f"{CG_STEPS} steps each, and the gradients' cosine is {cosine:.3f}"
    return Result("trajectory step", PEER, seconds, peer_s, target=2, note=note)


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU: timing the CPU.")
    with tempfile.TemporaryDirectory() as folder:
        print(triage.training_step(Path(folder), epochs=17))
        print(triage.mask_search(Path(folder)))
    print(cg_sense())
    print(trajectory_step())
