"""Reading raw data and estimating coil maps, beside the field's usual tools."""

import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import torch
from scantrial.learning.examples import Examples

import scantrial
from benchmarks.fastmri_files import fft2, header_xml, ifft2, middle, rss, write_fastmri
from benchmarks.timing import Result, median_seconds
from scantrial.data.coil_arrays import with_simulated_coils
from scantrial.data.virtual import virtual_patient
from scantrial.physics.espirit import espirit
from scantrial.protocol import masks
from scantrial.protocol.protocol import Acquisition


def _noise(rng, *shape):
    return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


def _knee_files(folder, files, slices):
    """Files with the shape of fastMRI's knees: 15 coils of 640 x 368."""
    first = folder / "file0.h5"
    write_fastmri(
        first, _noise(np.random.default_rng(0), slices, 15, 640, 368), (320, 320), padding=18
    )
    for number in range(1, files):
        with h5py.File(shutil.copy(first, folder / f"file{number}.h5"), "r+") as file:
            file["kspace"][0, 0, :, 184] = number  # so that no two are copies
            file.attrs["patient_id"] = str(number)
    return folder


def training_batches(folder, batch=8):
    from fastmri.data import SliceDataset
    from fastmri.data.subsample import RandomMaskFunc
    from fastmri.data.transforms import VarNetDataTransform

    files = _knee_files(folder / "knee", files=6, slices=8)
    cohort = scantrial.import_cohort(files, folder / "knee-cohort")
    examples = Examples.of(cohort, {index: np.zeros((8, 1)) for index in range(len(cohort))})
    full, rng = Acquisition.full_scan([cohort.scan(0)]), np.random.default_rng(0)
    # The lightest of fastmri's transforms: it masks, and leaves every FFT to the network.
    transform = VarNetDataTransform(RandomMaskFunc([0.04], [12.5]), use_seed=False)
    dataset = SliceDataset(files, "multicoil", transform)
    loaders = [
        torch.utils.data.DataLoader(dataset, batch, shuffle=True),
        torch.utils.data.DataLoader(dataset, batch, True, num_workers=2, persistent_workers=True),
    ]

    def epoch(lines):
        for rows in np.split(rng.permutation(len(examples)), len(examples) // batch):
            examples.measure(
                rows, full.with_lines(masks.random(full.available_lines, lines, 0.5, rng))
            )

    short, whole, *peers = median_seconds(
        lambda: epoch(masks.line_budget(0.08, full.available_lines)),
        lambda: epoch(len(full.lines)),
        *(lambda loader=loader: sum(1 for _ in loader) for loader in loaders),
        repeats=3,
    )
    note = f"15 coils of 640 x 368 at 8% of the lines; with every line, {min(peers) / whole:.1f}x"
    return Result("training batches", "fastmri", short, min(peers), target=10, note=note)


def ismrmrd_loading(folder, slices=12, coils=8, lines=256):
    import ismrmrd

    path, rng = folder / "scan.h5", np.random.default_rng(0)
    with ismrmrd.Dataset(path) as dataset:
        dataset.write_xml_header(header_xml((2 * lines, lines, 1), (lines, lines, 1)))
        for index, line in np.ndindex(slices, lines):
            one = ismrmrd.Acquisition.from_array(_noise(rng, coils, 2 * lines), center_sample=lines)
            one.idx.slice, one.idx.kspace_encode_step_1 = index, line
            dataset.append_acquisition(one)

    def loop():  # it leaves the readout's oversampling in, which ours also takes time to remove
        kspace = np.zeros((slices, coils, lines, 2 * lines), np.complex64)
        with ismrmrd.Dataset(path, mode="r") as dataset:
            for number in range(dataset.number_of_acquisitions()):
                one = dataset.read_acquisition(number)
                kspace[one.idx.slice, :, one.idx.kspace_encode_step_1] = one.data
        return kspace

    expected = middle(rss(ifft2(loop()[0].swapaxes(1, 2))), lines, lines)
    apart = np.abs(scantrial.read_scan(path).image([0]) - expected).max() / expected.max()
    seconds = median_seconds(lambda: scantrial.read_scan(path), loop, repeats=3)
    note = (
        f"{path.stat().st_size / 1e6:.0f} MB, {slices * lines} readouts; images {apart:.0e} apart"
    )
    return Result("ISMRMRD loading", "ismrmrd, per readout", *seconds, target=20, note=note)


def espirit_maps(folder, size=320, coils=8):
    import sigpy.mri

    rng = np.random.default_rng(0)
    brain = virtual_patient(rng, matrix=size, slices=3)[0]
    images = with_simulated_coils(brain, coils).coil_images(1)[0, 0].numpy()
    kspace = fft2(images + 0.01 * np.abs(images).max() * _noise(rng, *images.shape))
    (folder / "k.hdr").write_text(f"# Dimensions\n{size} {size} 1 {coils}\n")
    kspace.swapaxes(1, 2).tofile(folder / "k.cfl")

    def bart():
        subprocess.run(
            ["bart", "ecalib", "-m1", "k", "m"], cwd=folder, check=True, capture_output=True
        )
        return np.fromfile(folder / "m.cfl", np.complex64).reshape(kspace.shape).swapaxes(1, 2)

    methods = {
        "scantrial": lambda: espirit(torch.from_numpy(kspace)).numpy(),
        "SigPy": lambda: sigpy.mri.app.EspiritCalib(kspace, show_pbar=False).run(),
    } | ({"BART": bart} if shutil.which("bart") else {})
    seconds = dict(zip(methods, median_seconds(*methods.values()), strict=True))

    def missed(maps):
        """The share of the true coil images that the maps cannot express."""
        return np.linalg.norm(images - maps * (maps.conj() * images).sum(0)) / np.linalg.norm(
            images
        )

    note = ", ".join(f"{name} {missed(method()):.4f}" for name, method in methods.items())
    peer = min(list(methods)[1:], key=seconds.get)
    note = f"{coils} coils of {size} x {size}; error {note}"
    return Result("ESPIRiT", peer, seconds["scantrial"], seconds[peer], target=4, note=note)


_IMPORT = """
import json, pathlib, re, sys, time
from scantrial import import_cohort
import scantrial.data.formats.hdf5
start = time.perf_counter()
import_cohort(*sys.argv[1:])
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(json.dumps([time.perf_counter() - start, int(peak) / 1000]))
"""


def import_scaling(folder, files=6):
    def measured(count):
        source = _knee_files(folder / f"knee-{count}", count, slices=2)
        command = [sys.executable, "-c", _IMPORT, source, source / "cohort"]
        result = json.loads(subprocess.check_output(command))
        shutil.rmtree(source)
        return result

    (few_s, few_mb), (many_s, many_mb) = measured(files), measured(10 * files)
    note = f"{10 * files} files against {files}; peak memory {many_mb:.0f} MB against {few_mb:.0f}"
    return Result("import scaling", "ten times a tenth", many_s, 10 * few_s, target=1, note=note)
