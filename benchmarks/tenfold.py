"""Commands on an input, and on ten times as much. That should take at most ten times as long."""

import sys
import time
from contextlib import suppress
from subprocess import DEVNULL

import nibabel
import numpy as np
import pandas as pd
import psutil

from benchmarks.coil_arrays import with_simulated_coils
from benchmarks.fastmri_files import fft2, header_xml
from benchmarks.files import write_knee_files
from benchmarks.raw_files import make_readout, write_stream
from benchmarks.timing import Result
from scantrial.data.virtual import virtual_patient
from tests.data.dicom_exports import Stack, examination, write_series

COILS = 32


def _raw_import(folder, scale):
    return "import", write_knee_files(folder / "knee", 6 * scale, slices=2), "--out", "cohort"


def _pacs_import(folder, scale):
    """Each patient has four series of 12 slices of 64 x 64."""
    stack, rng = Stack.of((12, 64, 64), (10, 3, 3)), np.random.default_rng(0)
    for patient in range(25 * scale):
        visit = examination(f"P{patient}")
        for number, name in enumerate(("flair", "t1", "t2", "pd"), start=1):
            volume = stack.head(rng.uniform(-30, 30, 3), rng) * rng.uniform(0.5, 1.5, stack.shape)
            tags = visit | {"SeriesNumber": number, "SeriesDescription": name}
            write_series(folder / "pacs" / str(patient), stack, volume, **tags)
    return "import", "pacs", "--out", "cohort"


def _coil_kspace(size, slices):
    scan = virtual_patient(np.random.default_rng(0), matrix=size, slices=slices)[0]
    return with_simulated_coils(scan, COILS).kspace[:, 0, 0]


def _accelerated_recon(folder, scale, size=192):
    kspace, offsets = _coil_kspace(size, 2 * scale), np.arange(size) - size // 2
    lines = np.flatnonzero((offsets % 2 == 0) | (np.abs(offsets) <= 12))
    readouts = [
        make_readout(plane[..., line], line=line, slice=index)
        for index, plane in enumerate(kspace)
        for line in lines
    ]
    write_stream(folder / "scan.mrd", header_xml((size, size, 1), (size, size, 1)), readouts)
    return "recon", "scan.mrd", "--out", "image.npy"


def _slab_recon(folder, scale, size=128):
    partitions = 8 * scale
    by_partition = fft2(np.moveaxis(_coil_kspace(size, partitions), 0, -1)[..., None, :])[..., 0, :]
    readouts = [
        make_readout(by_partition[..., line, partition], line=line, partition=partition)
        for partition, line in np.ndindex(partitions, size)
    ]
    shape = size, size, partitions
    write_stream(folder / "scan.mrd", header_xml(shape, shape), readouts)
    return "recon", "scan.mrd", "--out", "image.npy"


def _rating(folder, scale):
    rng, rows = np.random.default_rng(0), []
    images = virtual_patient(rng, matrix=192, slices=12)[0].image()[:, 0, 0].T
    for patient, arm in np.ndindex(5 * scale, 2):
        rows.append((f"p{patient}", f"arm{arm}", f"{patient}-{arm}.nii"))
        volume = images * rng.uniform(0.9, 1.1, images.shape).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(volume, np.diag([1, 1, 5, 1])), folder / rows[-1][2])
    pd.DataFrame(rows, columns=["patient", "arm", "image"]).to_csv(
        folder / "scans.csv", index=False
    )
    return "rate", "prepare", "scans.csv", "--out", "ratings"


INPUTS = {
    "import, 60 raw knees": _raw_import,
    "import, 1,000 PACS series": _pacs_import,
    f"recon, 20 accelerated slices with {COILS} coils": _accelerated_recon,
    f"recon, a slab of 80 partitions with {COILS} coils": _slab_recon,
    "rate prepare, 100 scans": _rating,
}


def _time_command(write_input, folder, scale):
    """Return a command's seconds, and the most memory in MB that it was seen to hold."""
    folder.mkdir()
    command = [sys.executable, "-m", "scantrial", *map(str, write_input(folder, scale))]
    start, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(command, cwd=folder, stdout=DEVNULL, stderr=DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.01)
    assert process.returncode == 0
    return time.perf_counter() - start, peak_bytes / 1e6


def tenfold_inputs(folder):
    for number, (case, write_input) in enumerate(INPUTS.items()):
        (few_s, few_mb), (many_s, many_mb) = (
            _time_command(write_input, folder / f"{number}-{scale}", scale) for scale in (1, 10)
        )
        note = f"a tenth takes {few_s:.1f} s; {many_mb:.0f} MB against {few_mb:.0f}"
        yield Result(case, "ten times a tenth", many_s, 10 * few_s, target=1, note=note)
