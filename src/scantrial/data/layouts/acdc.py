"""ACDC: a folder for each patient, with a cine, `Info.cfg` and masks of two frames."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from scantrial.base.errors import InputError
from scantrial.base.files import read_text
from scantrial.data.entries import Entry, Listing, file_identity
from scantrial.data.formats import naming_file_in_errors, nifti, read_image, read_scan
from scantrial.data.layouts.walk import FolderFiles
from scantrial.data.mask_placement import place_mask
from scantrial.data.masks import to_labels
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation, Value

_LEFT_VENTRICLE = 3


def find_entry(
    folder: Path, files: FolderFiles, paths: list[Path], listing: Listing
) -> Entry | None:
    """Return the patient in this folder, if it is laid out as ACDC's are."""
    cine = next((file for file in paths if "_4d.nii" in file.name), None)
    if cine is None or folder / "Info.cfg" not in paths:
        return None
    with naming_file_in_errors(folder / "Info.cfg"):
        pairs = (line.partition(":") for line in read_text(folder / "Info.cfg", 1).splitlines())
        info = {key.strip(): value.strip() for key, _, value in pairs}
        frames = {phase: int(info[phase]) - 1 for phase in ("ED", "ES")}
        values: dict[str, Value] = {"group": info.get("Group")}
        for key, name in (("Height", "height_cm"), ("Weight", "weight_kg")):
            values[name] = float(info[key]) if key in info else None
    values |= {f"{phase.lower()}_frame": float(frame) for phase, frame in frames.items()}
    masks = {
        frame: file
        for frame in frames.values()
        for file in paths
        if f"_frame{frame + 1:02d}_gt.nii" in file.name
    }
    if len(masks) == 2:
        diastolic_ml, systolic_ml = (
            _measure_ventricle_ml(masks[frame]) for frame in frames.values()
        )
        values |= {"lv_edv_ml": diastolic_ml, "lv_esv_ml": systolic_ml}
        values["lv_ef_percent"] = 100 * (1 - systolic_ml / diastolic_ml) if diastolic_ml else None
    identity = file_identity(cine, *masks.values())
    load = partial(_load, cine, masks)
    return Entry(folder.name, folder.name, identity, load, values, files=paths)


def _measure_ventricle_ml(path: Path) -> float:
    volume = read_image(path)
    with naming_file_in_errors(path):
        labels = to_labels(volume.voxels[:, :, :, 0])
        if labels.any() and volume.voxels.max() < 1:
            raise InputError("its values are below 1. Save it with ACDC's labels, 0 to 3.")
    return float((labels == _LEFT_VENTRICLE).sum() * abs(np.linalg.det(volume.affine)) / 1000)


def _load(cine: Path, masks: dict[int, Path]) -> tuple[Scan, Segmentation | None]:
    scan = read_scan(cine)
    if not masks:
        return scan, None
    segmentation = np.full((scan.slices, scan.kspace.shape[2], *scan.matrix), -1, np.int16)
    for frame, path in masks.items():
        # ACDC's affines are nominal and need not agree; its voxels always do.
        mask = replace(read_image(path), affine=nifti.read_affine(cine))
        with naming_file_in_errors(path):
            if not 0 <= frame < segmentation.shape[1]:
                raise InputError(f"the cine has only {segmentation.shape[1]} frames.")
            labels = place_mask(mask, scan)
        segmentation[:, frame] = labels[:, 0]
    return scan, segmentation
