"""Two processes against one. Run as a script, this file is the second process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import scantrial
from scantrial.device import thread_limit
from scantrial.models.readers.base import Reader
from scantrial.training.distributed import process_group
from scantrial.trial.fit import plan_fit
from scantrial.trial.plan import make_plan
from scantrial.trial.step import StepContext

LINES = {"kind": "centre", "rate": 0.3}
ARMS = {
    "batch-norm": {"sampling": {"kind": "searched", "rate": 0.25}, "reader": "kspace-net"},
    "noise": {"sampling": LINES, "scanner": {"snr": 10}, "reader": {"kind": "image", "context": 1}},
    "dropout": {"sampling": LINES, "reader": {"kind": "image", "hidden": [8]}},
    "learned-mask": {"sampling": {"kind": "learned", "rate": 0.25}},
    "outlines": {"sampling": "full", "reader": "unet", "training": {"optimiser": "adamw"}},
}


class Enough(Exception):
    pass


def first_updates(cohort, folder):
    """By arm: the first step's gradient, and how that step changed the network and its norms."""
    found = {}
    for name, arm in ARMS.items():
        outlines = [{"column": "lesion", "kind": "mask", "name": "outline"}] * (name == "outlines")
        study = scantrial.Study(
            targets=["lesion", *outlines],
            reference=name,
            folds=2,
            reader={"backbone": "resnet-small"},
            training={"epochs": 1, "batch_size": 8},
            arms={name: arm},
        )
        step = plan_fit(make_plan(study, cohort), name).steps[0]
        readers, gradients, states = [], [], []

        def note_reader(module, _, readers=readers):
            if isinstance(module, Reader):
                readers.append(module)

        def record(optimiser, *_, readers=readers, gradients=gradients, states=states):
            learning = [own for group in optimiser.param_groups for own in group["params"]]
            gradients.append(flat(own.grad for own in learning if own.grad is not None))
            states.append(flat(learning))
            if len(states) == 1:
                states.append(flat(own for own in readers[0].buffers() if own.is_floating_point()))
            else:
                raise Enough

        with (
            register_optimizer_step_pre_hook(record),
            register_module_forward_pre_hook(note_reader),
            pytest.raises(Enough),
        ):
            step.compute(StepContext(folder))
        found[name] = gradients[0], states[1], states[2] - states[0]
    return found


def flat(tensors):
    return torch.cat([own.detach().cpu().flatten() for own in tensors])


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is a test of the CPU's path")
def test_two_processes_make_the_update_that_one_makes(cohort, tmp_path, apart, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    command = [sys.executable, __file__, cohort.folder, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as other, thread_limit(1):
        try:
            alone = first_updates(cohort, tmp_path)
            assert other.stdout.readline()
            with process_group(0, 2, tmp_path / "meeting"):
                shared = first_updates(cohort, tmp_path)
        finally:
            other.kill()
    for name in ARMS:
        gradient, norms, update = map(apart, shared[name], alone[name])
        print(f"{name}: gradient {gradient:.1e}, norms {norms:.1e}, update {update:.1e}")
        # Rounding may flip a ReLU, and decides Adam's first step where a gradient is near zero.
        assert gradient < 1e-2 and norms < 1e-5 and update < 0.2, name


if __name__ == "__main__":
    print("ready", flush=True)
    with thread_limit(1), process_group(1, 2, Path(sys.argv[2]) / "meeting"):
        first_updates(sys.argv[1], Path(sys.argv[2]))
    os._exit(0)
