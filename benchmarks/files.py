"""Reading raw data and estimating coil maps, beside the field's usual tools."""

import shutil
import subprocess
from functools import partial

import h5py
import numpy as np
import scipy.fft
import torch
from torch.utils.data import DataLoader

import scantrial
from benchmarks.coil_arrays import with_simulated_coils
from benchmarks.fastmri_files import fft2, header_xml, ifft2, rss, write_fastmri
from benchmarks.timing import Result, median_seconds
from scantrial.data.virtual import virtual_patient
from scantrial.physics.espirit import espirit
from scantrial.protocol.protocol import full_protocol
from scantrial.protocol.sampling import Random
from scantrial.simulation.forward import lines_needed, simulate
from scantrial.simulation.preparation import PreparedCohort
from scantrial.training.batches import SliceDataset
from scantrial.training.samplings import RandomMasks, Sampling

KNEE_KSPACE, KNEE_IMAGE, KNEE_PADDING = (15, 640, 368), (320, 320), 18  # as in fastMRI


def complex_noise(rng, *shape):
    """Return complex64 noise whose real and imaginary parts have an SD of 1."""
    return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


def write_knee_files(folder, files, slices):
    """Write noise in the shape of fastMRI's knees. An import would refuse copies of one file."""
    rng = np.random.default_rng(0)
    for number in range(files):
        path, kspace = folder / f"file{number}.h5", complex_noise(rng, slices, *KNEE_KSPACE)
        write_fastmri(path, kspace, KNEE_IMAGE, padding=KNEE_PADDING, patient=str(number))
    return folder


def training_batches(folder, files=6, slices=8, batch_size=8):
    """One epoch of loading and undersampling, against the faster of the peer's two loaders."""
    from fastmri import data as fastmri_data
    from fastmri.data.subsample import RandomMaskFunc
    from fastmri.data.transforms import VarNetDataTransform

    source = write_knee_files(folder / "knee", files, slices)
    cohort = scantrial.import_cohort(source, folder / "knee-cohort")
    full, rng = full_protocol([cohort.scan(0)]), np.random.default_rng(0)
    labels = {index: np.zeros((slices, 1), np.float32) for index in range(files)}
    dataset = SliceDataset(PreparedCohort(cohort, full, folder / "prepared"), labels)
    # This is the lightest of fastmri's transforms: it masks, and leaves every FFT to the network.
    transform = VarNetDataTransform(RandomMaskFunc([0.04], [12.5]), use_seed=False)
    peer_dataset = fastmri_data.SliceDataset(source, "multicoil", transform)
    loaders = [
        DataLoader(peer_dataset, batch_size, shuffle=True),
        DataLoader(peer_dataset, batch_size, shuffle=True, num_workers=2, persistent_workers=True),
    ]

    def our_epoch(sampling):
        for rows in np.split(rng.permutation(len(dataset)), len(dataset) // batch_size):
            protocol = sampling.draw(rng)
            simulate(dataset.load(rows, lines_needed(protocol)), protocol, rng)

    def peer_epoch(loader):
        for _ in loader:
            pass

    short_s, full_s, *loaders_s = median_seconds(
        partial(our_epoch, RandomMasks(full, Random(kind="random", rate=0.08))),
        partial(our_epoch, Sampling(full)),
        *(partial(peer_epoch, loader) for loader in loaders),
        repeats=3,
    )
    peer_s = min(loaders_s)
    note = f"15 coils of 640 x 368 at 8% of the lines; with every line, {peer_s / full_s:.1f}x"
    return Result("training batches", "fastmri", short_s, peer_s, target=10, note=note)


def ismrmrd_loading(folder, slices=12, coils=8, lines=256):
    """Both sides sort the readouts into k-space, and remove their oversampling."""
    import ismrmrd

    path, rng, readouts = folder / "scan.h5", np.random.default_rng(0), []
    for index, line in np.ndindex(slices, lines):
        samples = complex_noise(rng, coils, 2 * lines)
        readout = ismrmrd.Acquisition.from_array(samples, center_sample=lines)
        readout.idx.slice, readout.idx.kspace_encode_step_1 = index, line
        readouts.append(readout)
    with ismrmrd.Dataset(path) as dataset:
        dataset.write_xml_header(header_xml((2 * lines, lines, 1), (lines, lines, 1)))
        for readout in readouts:
            dataset.append_acquisition(readout)

    def read_in_bulk():
        with ismrmrd.File(path, "r") as file:
            acquisitions = file["dataset"].acquisitions[:]
        kspace = np.zeros((slices, coils, lines, 2 * lines), np.complex64)
        for readout in acquisitions:
            kspace[readout.idx.slice, :, readout.idx.kspace_encode_step_1] = readout.data
        return kspace

    def load_without_oversampling():
        hybrid = scipy.fft.ifft(read_in_bulk(), norm="ortho", overwrite_x=True)
        halves = hybrid[..., : lines // 2], hybrid[..., -lines // 2 :]
        return scipy.fft.fft(np.concatenate(halves, axis=-1), norm="ortho", overwrite_x=True)

    expected = rss(ifft2(load_without_oversampling()[0].swapaxes(1, 2)))
    difference = np.abs(scantrial.read_scan(path).image([0]) - expected).max() / expected.max()

    def read_rows():
        with h5py.File(path) as file:
            return file["dataset/data"][:]

    *seconds, bulk_s, rows_s = median_seconds(
        lambda: scantrial.read_scan(path), load_without_oversampling, read_in_bulk, read_rows
    )
    size_mb = path.stat().st_size / 1e6
    note = (
        f"{size_mb:.0f} MB, {len(readouts)} readouts; images {difference:.0e} apart; "
        f"with the oversampling left in it takes {bulk_s:.3g} s, and HDF5's read alone {rows_s:.3g}"
    )
    return Result("ISMRMRD loading", "ismrmrd, in bulk", *seconds, target=2, note=note)


def espirit_maps(folder, size=320, coils=8):
    import sigpy.mri

    rng = np.random.default_rng(0)
    brain, _ = virtual_patient(rng, matrix=size, slices=3)
    images = with_simulated_coils(brain, coils).coil_images(1)[0, 0].numpy()
    kspace = fft2(images + 0.01 * np.abs(images).max() * complex_noise(rng, *images.shape))
    (folder / "k.hdr").write_text(f"# Dimensions\n{size} {size} 1 {coils}\n")
    kspace.swapaxes(1, 2).tofile(folder / "k.cfl")

    def run_bart():
        command = ["bart", "ecalib", "-m1", "k", "m"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return np.fromfile(folder / "m.cfl", np.complex64).reshape(kspace.shape).swapaxes(1, 2)

    def projection_error(maps):
        """Return the fraction of the true coil images that the maps cannot express."""
        projected = maps * (maps.conj() * images).sum(0)
        return np.linalg.norm(images - projected) / np.linalg.norm(images)

    peers = {"SigPy": lambda: sigpy.mri.app.EspiritCalib(kspace, show_pbar=False).run()}
    if shutil.which("bart"):
        peers["BART"] = run_bart
    methods = {"scantrial": lambda: espirit(torch.from_numpy(kspace)).numpy()} | peers
    seconds = dict(zip(methods, median_seconds(*methods.values()), strict=True))
    peer = min(peers, key=seconds.get)
    errors = ", ".join(f"{name} {projection_error(run()):.4f}" for name, run in methods.items())
    note = f"{coils} coils of {size} x {size}; error {errors}"
    return Result("ESPIRiT", peer, seconds["scantrial"], seconds[peer], target=4, note=note)
