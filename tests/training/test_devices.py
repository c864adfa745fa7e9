"""The GPU's path. Torch's `meta` device stands in for one where only the order of work matters:
its tensors hold no values, so anything that would make the host wait for a GPU raises."""

import sys
import traceback
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import scantrial
from scantrial.data.loader import load_source
from scantrial.device import best_device
from scantrial.physics.coils import simulated_sensitivities
from scantrial.physics.encoding import Encoding
from scantrial.physics.sparse import Sparse
from scantrial.protocol.trajectories import spokes
from scantrial.recon import solvers
from scantrial.simulation.forward import simulate
from scantrial.simulation.preparation import prepare
from scantrial.training import loop
from scantrial.trial.fit import plan_fit
from scantrial.trial.plan import make_plan
from scantrial.trial.step import StepContext

META = torch.device("meta")
LINES = {"kind": "searched", "rate": 0.25}
FLAWS = {"off_resonance_hz": 30, "gradient_delay_us": 2, "t2_star_ms": 50, "shift_mm": 2}
COILS = {"kind": "simulated", "count": 2}
PAPER = {"kind": "kspace-net-paper", "backbone": "resnet-small"}
ARMS = {
    "full": {"sampling": "full"},
    "kspace-net": {"sampling": LINES, "reader": "kspace-net", "scanner": {"snr": 20}},
    "paper": {"sampling": LINES, "reader": PAPER},
    "flawed coils": {"sampling": LINES, "imperfections": FLAWS, "coils": COILS},
    "flawed spiral": {"sampling": {"kind": "spiral", "shots": 4}, "imperfections": FLAWS},
    "unet": {"sampling": LINES, "reader": "unet"},
    "varnet": {
        "sampling": {"kind": "centre", "rate": 0.4},
        "reconstruction": {"kind": "varnet-small", "steps": 4},
    },
}


def plan_of(cohort, arm):
    study = scantrial.Study(
        targets=["lesion"],
        reference="arm",
        folds=2,
        reader={"backbone": "resnet-small"},
        training={"epochs": 1, "batch_size": 8},
        arms={"arm": arm},
    )
    return make_plan(study, cohort)


def second_step(plan, folder, watching):
    """Run a training until its second step is over, and that step within `watching`."""

    class Over(Exception):
        pass

    def advance(_):
        steps.append(None)
        if len(steps) == 2:  # the first call only says where it starts
            watching.__enter__()
        elif len(steps) == 3:
            raise Over

    steps = []
    try:
        with pytest.raises(Over):
            plan_fit(plan, "arm").steps[0].compute(StepContext(folder, loop.Monitor(advance)))
    finally:
        if len(steps) >= 2:
            watching.__exit__(None, None, None)


@contextmanager
def no_blocking_copies():
    """Copies to a GPU wait for it too, unless they are asked not to."""
    found = []

    def note(function):
        ours = [frame for frame in traceback.extract_stack() if "src/scantrial" in frame.filename]
        found.append(f"{function} at {ours[-1:]}")

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result, name = function(*args, **(kwargs or {})), function.__name__.split(".")[0]
            if name == "_to_copy" and args[0].is_cpu and result.is_meta:
                blocks = not kwargs.get("non_blocking")
            elif name in ("index", "index_put_") and args[0].is_meta:
                blocks = any(own is not None and own.is_cpu for own in args[1])
            else:
                blocks = name == "copy_" and args[0].is_meta and args[1].is_cpu and args[1].ndim
            if blocks:
                note(function)
            return result

    class Lists(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            made = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
            if made and result.is_meta and not torch.is_tensor(args[-1]):
                note(function)
            return result

    with Copies(), Lists():
        yield
    assert found == []


@pytest.fixture
def on_meta(monkeypatch):
    for name, module in sys.modules.items():
        ours = name.startswith("scantrial.") and name != "scantrial.device"
        if ours and hasattr(module, "best_device"):
            monkeypatch.setattr(module, "best_device", lambda: META)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it has none
    # The fused update, which keeps its count of steps on the device, refuses this one by name.
    monkeypatch.setattr(
        sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda _: 0
    )


def test_the_stand_in_notices_a_wait():
    with pytest.raises(RuntimeError):
        torch.ones(1, device=META).item()
    for wait in (lambda: torch.ones(2).to(META), lambda: torch.tensor([1], device=META)):
        with pytest.raises(AssertionError), no_blocking_copies():
            wait()


@pytest.mark.parametrize("arm", ARMS)
def test_a_training_step_never_waits_for_the_device(arm, cohort, tmp_path, on_meta):
    second_step(plan_of(cohort, ARMS[arm]), tmp_path, no_blocking_copies())


def test_a_sparse_matrix_is_transposed_alike_by_sorting(rng):
    matrix = sparse.random_array((30, 50), density=0.05, format="csr", rng=rng)
    dense = torch.randn(30, 2, dtype=torch.complex64)
    found = Sparse.of(matrix, torch.device("cpu")).transpose_by_sorting(50) @ dense
    np.testing.assert_allclose(found, matrix.T @ dense.numpy(), atol=1e-5)


@contextmanager
def cuda_never_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("arm", ARMS)
def test_nor_does_it_wait_for_a_real_gpu(arm, cohort, tmp_path):
    second_step(plan_of(cohort, ARMS[arm]), tmp_path, cuda_never_waits())


@pytest.mark.gpu
@pytest.mark.parametrize("arm", ARMS)
def test_a_gpu_measures_what_the_cpu_does(arm, cohort, apart):
    protocol = plan_fit(plan_of(cohort, ARMS[arm]), "arm").card.protocol
    source = load_source(prepare(cohort.scan(0), protocol).slices(), protocol.matrix)
    here, there = (
        simulate(source.to(torch.device(name)), protocol).select(0, 0) for name in ("cpu", "cuda")
    )
    assert apart(there.zero_filled().cpu(), here.zero_filled()) < 1e-3


@pytest.mark.gpu
def test_a_gpu_reconstructs_and_moves_a_trajectory_as_the_cpu_does(apart):
    def solved(device):
        path = torch.from_numpy(spokes(np.arange(12) * np.pi / 12, 64) * 16).float().to(device)
        maps = simulated_sensitivities(4, 32, 32)[None].to(device)
        operator = Encoding.of(maps, trajectory=path.requires_grad_())
        truth = torch.linspace(0, 1, 1024, device=device).view(1, 32, 32).cfloat()
        image = solvers.cg_sense(operator, operator.forward(truth), 0.01, 8)
        (image - truth).abs().square().sum().backward()
        return image.cpu(), path.grad.cpu()

    assert max(map(apart, solved("cuda"), solved("cpu"))) < 1e-2


@pytest.mark.gpu
def test_a_study_finds_the_lesions_on_a_gpu(study, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", 1)
    run = scantrial.run(study, cohort, tmp_path, jobs=1)
    assert run.results.device == best_device().type == "cuda"
    assert all(outcomes["lesion"].auc > 0.8 for outcomes in run.results.arms.values())
