"""Compare every DICOM series under some folders with what dcm2niix makes of it.

    python tests/data/formats/against_dcm2niix.py dcm_qa/In dcm_qa_uih/In ...

A series matches if each of its images is a different one of dcm2niix's volumes, to 1e-5 of the
peak, and no voxel lies over 0.1 mm from its place there. Frames must also be in the same order.
"""

import subprocess
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import nibabel
import numpy as np

from scantrial import InputError
from scantrial.data.formats.dicom import read_files
from scantrial.data.formats.dicom_files import open_dataset
from scantrial.data.formats.dicom_series import index_files, list_dicom_files


def convert(files, folder):
    """Return dcm2niix's images of a series, with Philips' values scaled as displayed."""
    (folder / "in").mkdir()
    for number, file in enumerate(files):
        (folder / "in" / f"{number}.dcm").symlink_to(file.resolve())
    command = ["dcm2niix", "-p", "n", "-b", "n", "-f", "out", "-o", folder, folder / "in"]
    subprocess.run(command, capture_output=True)
    return [nibabel.as_closest_canonical(nibabel.load(file)) for file in folder.glob("*.nii")]


def compare(volume, references):
    """Return what differs between a volume and dcm2niix's images, or "matches"."""
    if not references:
        return "opens, and dcm2niix could not convert it"
    volume = volume.in_slices()
    shape = volume.grid.shape
    image = nibabel.Nifti1Image(volume.voxels.reshape(*shape, -1), volume.affine)
    image = nibabel.as_closest_canonical(image)
    corners = np.array([(*corner, 1) for corner in product(*((0, n - 1) for n in image.shape[:3]))])
    unmatched = {}
    for number, reference in enumerate(references):
        if (*reference.shape, 1)[:3] != image.shape[:3]:
            return f"differs in shape: {image.shape} and {reference.shape}"
        if (offset_mm := np.abs((reference.affine - image.affine) @ corners.T).max()) > 0.1:
            return f"lies {offset_mm:.2f} mm away"
        values = reference.get_fdata(dtype=np.float32).reshape(*image.shape[:3], -1)
        unmatched |= {(number, index): values[..., index] for index in range(values.shape[3])}
    order = []
    for values in np.moveaxis(np.asarray(image.dataobj), 3, 0):
        tolerance = 1e-5 * np.abs(values).max()
        same = (
            key for key, other in unmatched.items() if np.abs(values - other).max() <= tolerance
        )
        if (key := next(same, None)) is None:
            return f"differs in the pixels of image {len(order)}"
        order.append(key)
        del unmatched[key]
    if any(frames != sorted(frames) for frames in in_runs(order, volume.voxels.shape[4])):
        return "differs in the order of its frames"
    return "matches"


def in_runs(items, length):
    return [items[start : start + length] for start in range(0, len(items), length)]


def main(folders):
    outcomes = Counter()
    for folder in map(Path, folders):
        for series in index_files(list_dicom_files(folder)).series:
            maker = open_dataset(series.files[0]).get("Manufacturer", "?").split()[0].upper()
            try:
                volume = read_files(series.files)
                with tempfile.TemporaryDirectory() as scratch:
                    outcome = compare(volume, convert(series.files, Path(scratch)))
                details = f"{volume.voxels.shape} {' '.join(volume.contrasts[:3])}"
            except InputError as error:
                outcome, details = "refused", str(error)
            print(maker, series.description, f"[{series.weighting}]", outcome, details, flush=True)
            outcomes[maker, outcome] += 1
    for (maker, outcome), count in sorted(outcomes.items()):
        print(f"{maker}: {count} {outcome}")


if __name__ == "__main__":
    main(sys.argv[1:])
