"""One MONAI U-Net as a trial's reader, in four forms that must agree.

    python -m benchmarks.own_readers FLAIR_COHORT OUT

It is trained here for a few minutes on most of the patients, and the others are tested. Its forms
are a bundle, that bundle run by MONAI's own transforms as a command, an ONNX file and a module.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

import scantrial
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.simulation.volumes import to_volumes

NETWORK = {"spatial_dims": 2, "in_channels": 1, "out_channels": 1, "norm": "batch"}
NETWORK |= {"channels": [8, 16, 32, 64], "strides": [2, 2, 2], "num_res_units": 1}
STEPS, BATCH_SIZE, PATCH, TESTED_EVERY = 700, 12, 128, 5
CONFIG = {
    "network_def": {"_target_": "UNet", **NETWORK},
    "preprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
            {"_target_": "NormalizeIntensityd", "keys": "image"},
        ],
    },
    "inferer": {"_target_": "SliceInferer", "roi_size": [256, 256], "spatial_dim": 2},
    "postprocessing": {"_target_": "Activationsd", "keys": "pred", "sigmoid": True},
}
COMMAND = """
import pathlib, sys, torch
from monai.bundle import ConfigParser
from monai.transforms import SaveImage
parser = ConfigParser()
parser.read_config("bundle/configs/inference.json")
parts = ["network_def", "preprocessing", "inferer"]
network, prepare, infer = map(parser.get_parsed_content, parts)
network.load_state_dict(torch.load("bundle/models/model.pt"))
save = SaveImage(sys.argv[2], output_postfix="", separate_folder=False)
for path in pathlib.Path(sys.argv[1]).iterdir():
    with torch.no_grad():
        save(infer(prepare({"image": path})["image"][None], network.eval())[0].sigmoid())
"""


class BySlice(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, volume):
        return self.network(volume[0].movedim(-1, 0)).movedim(0, -1)[None]


def train(cohort, members):
    images, masks = [], []
    for index in members:
        scan = cohort.scan(index)
        image = to_volumes(scan.image(), scan)[0].voxels
        mask = to_volumes(cohort.segmentation(index)[:, None] > 0, scan)[0].voxels
        images += list(np.moveaxis((image - image.mean()) / image.std(), -1, 0))
        masks += list(np.moveaxis(mask, -1, 0))
    torch.manual_seed(0)
    network, rng = UNet(**NETWORK), np.random.default_rng(0)
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, STEPS)
    for _ in range(STEPS):
        rows, columns = (slice(start, start + PATCH) for start in rng.integers(0, 257 - PATCH, 2))
        chosen = rng.integers(len(images), size=BATCH_SIZE)
        batch, truth = (
            torch.tensor(np.stack([slices[index][:, rows, columns] for index in chosen])).float()
            for slices in (images, masks)
        )
        optimiser.zero_grad()
        DiceCELoss(sigmoid=True, batch=True)(network(batch), truth).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def export(network, out):
    for folder in ("configs", "models"):
        (out / "bundle" / folder).mkdir(parents=True, exist_ok=True)
    (out / "bundle/configs/inference.json").write_text(json.dumps(CONFIG))
    torch.save(network.state_dict(), out / "bundle/models/model.pt")
    (out / "segment.py").write_text(COMMAND)
    torch.onnx.export(network, (torch.zeros(1, 1, 256, 256),), out / "unet.onnx", dynamo=False)


def subset(cohort, members, out):
    def entry(index):
        member, labels = cohort.members[index], {"lesion": SliceLabels()}
        arrays = cohort.scan(index), cohort.segmentation(index)
        return Entry(member.patient, member.source, member.folder, lambda: arrays, {}, labels)

    return build_cohort(Listing([entry(index) for index in members]), out)


if __name__ == "__main__":
    cohort, out = scantrial.Cohort(sys.argv[1]), Path(sys.argv[2]).absolute()
    tested = range(0, len(cohort), TESTED_EVERY)
    network = train(cohort, [index for index in range(len(cohort)) if index not in tested])
    export(network, out)
    scantrial.register_function("module", BySlice(network))
    readers = {
        "bundle": {"bundle": "bundle"},
        "command": {"command": ["{python}", "segment.py", "{input}", "{output}"]},
        "onnx": {"onnx": "unet.onnx", "normalise": "z-score"},
        "module": {"function": "module", "normalise": "z-score"},
    }
    samplings = {"full": "full", "16": {"kind": "centre", "readouts": 16}}
    arms = {
        f"{form}-{lines}": {"sampling": sampling, "reader": {"kind": "external", **reader}}
        for lines, sampling in samplings.items()
        for form, reader in readers.items()
    }
    study = {"targets": ["lesion"], "reference": "bundle-full", "arms": arms}
    (out / "study.toml").write_text(tomli_w.dumps(study))
    run = scantrial.run(
        out / "study.toml", subset(cohort, tested, out / "tested"), out / "run", jobs=1
    )
    scores = pd.read_csv(run.predictions).groupby("arm")["score"].apply(np.array)
    print(f"{run.results.cohort.test_patients} patients")
    for arm, outcomes in run.results.arms.items():
        outcome, apart = (
            outcomes["lesion"],
            np.abs(scores[arm] - scores[f"command-{arm.split('-')[1]}"]),
        )
        print(
            f"{arm}: AUROC {outcome.auc:.4f}, {outcome.lesions.sensitivity:.3f} of the lesions, "
            f"{outcome.lesions.false_positives_per_scan:.2f} false; "
            f"{apart.max():.1e} from the command"
        )
