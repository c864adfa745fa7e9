"""`python -m benchmarks.gpu`: the GPU's path, beside plain PyTorch and torchkbnufft on that GPU.

Without a GPU it times the same on the CPU, which only shows that it runs.
"""

import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks import triage
from benchmarks.reconstruction import TIKHONOV, Workload, _cg
from benchmarks.timing import Result, median_seconds
from scantrial.device import best_device
from scantrial.recon import solvers
from scantrial.recon.krylov import solve

PEER = "torchkbnufft"


def _on_device(size):
    work, device = Workload(size), best_device()
    work.truth, work.maps, work.path, work.samples = (
        own.to(device) for own in (work.truth, work.maps, work.path, work.samples)
    )
    return work


def _peer(work):
    """Its operator, adjoint and Toeplitz form. Its scale is half of an orthonormal one's."""
    with warnings.catch_warnings(action="ignore"):
        import torchkbnufft as kb

    shape, device = (work.size, work.size), work.maps.device
    pair = kb.KbNufft(shape).to(device), kb.KbNufftAdjoint(shape).to(device)
    options = {"smaps": work.maps, "norm": "ortho"}

    def toeplitz():
        kernel = kb.calc_toeplitz_kernel(work.radians[0], shape, norm="ortho")
        return lambda image: kb.ToepNufft()(image, kernel, **options)

    return *(lambda data, own=own: own(data, work.radians[0], **options) for own in pair), toeplitz


def _fewest(error_at, goal):
    return next(steps for steps in range(2, 60) if error_at(steps) <= 1.001 * goal)


def cg_sense(size=320):
    work = _on_device(size)
    forward, adjoint, toeplitz = _peer(work)
    samples = forward(work.truth[None])

    def gridding():
        return _cg(lambda image: adjoint(forward(image)), adjoint(samples), TIKHONOV / 4)

    def convolving():
        return _cg(toeplitz(), adjoint(samples), TIKHONOV / 4)

    def ours(steps):
        return solvers.cg_sense(work.operator(), work.samples, TIKHONOV, steps)

    goal = work.error(gridding())
    steps = _fewest(lambda count: work.error(ours(count)), goal)
    seconds, *theirs = median_seconds(lambda: ours(steps), gridding, convolving)
    note = f"{steps} steps against 20, for an NRMSE of {goal:.4f}; the faster of its two forms"
    return Result("CG-SENSE", PEER, seconds, min(theirs), target=2, note=note)


def trajectory_step(size=320):
    """torchkbnufft has no gradient for positions, so it gets Wang and Fessler's: the transforms of
    the image times each coordinate."""
    work = _on_device(size)
    forward, adjoint, _ = _peer(work)
    places = torch.arange(size, device=work.maps.device) - size // 2

    def slope(image, samples):
        """(2, points) of Re <samples, A image>."""
        moved = (forward(-1j * image * along) for along in (places[:, None], places))
        return torch.stack([(samples.conj() * own).real.sum(dim=(0, 1)) for own in moved])

    class Gram(torch.autograd.Function):
        @staticmethod
        def forward(ctx, image, radians):
            ctx.save_for_backward(image, samples := forward(image))
            return adjoint(samples)

        @staticmethod
        def backward(ctx, gradient):
            (image, samples), sampled = ctx.saved_tensors, forward(gradient)
            return adjoint(sampled), slope(image, sampled) + slope(gradient, samples)

    def theirs():
        truth, radians = work.truth[None], work.radians[0].clone().requires_grad_()

        def gram(image):
            return Gram.apply(image, radians)

        image = _cg(gram, gram(truth), TIKHONOV / 4, orthogonal=True)
        (image - truth).abs().square().sum().backward()
        return work.error(image), radians.grad.flatten()

    def ours(steps, precondition=True):
        operator = work.operator(path := work.path.clone().requires_grad_())
        image = solve(operator, operator.normal(work.truth), steps, TIKHONOV, None, precondition)
        (image - work.truth).abs().square().sum().backward()
        return work.error(image), path.grad.permute(2, 1, 0).flatten()

    goal, gradient = theirs()
    steps = _fewest(lambda count: ours(count)[0], goal)
    alike = float(torch.cosine_similarity(ours(20, False)[1], gradient, dim=0))
    note = f"{steps} steps against 20; with the same 20, the gradients' cosine is {alike:.3f}"
    return Result("trajectory step", PEER, *median_seconds(lambda: ours(steps), theirs), 2, note)


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU: timing the CPU.")
    with tempfile.TemporaryDirectory() as folder:
        for case in (
            lambda: triage.training_step(Path(folder), steps=100),
            lambda: triage.mask_search(Path(folder)),
            cg_sense,
            trajectory_step,
        ):
            own = case()
            print(f"{own.case}: {own.ratio:.1f}x {own.peer}; {own.seconds:.3g} s; {own.note}")
