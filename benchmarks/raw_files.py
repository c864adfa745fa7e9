"""Writing small raw files of a known object, and the Pulseq files that play them. Tests use it."""

import warnings

import h5py
import numpy as np
import pypulseq as pp

from scantrial.data.formats import mrd

FOV_M = 0.24
SIEMENS = (
    "<acquisitionSystemInformation><systemVendor>SIEMENS</systemVendor>"
    "</acquisitionSystemInformation>"
)
_BLOBS = [(1.0, 0.09, (0.02, -0.03)), (0.8, 0.045, (-0.2, 0.14))]  # height, width, centre in FOVs


def blob_spectrum(k):
    """Return the exact spectrum of two unequal Gaussians, at (..., 2) cycles/FOV."""
    return sum(
        height
        * 2
        * np.pi
        * width**2
        * np.exp(-2 * (np.pi * width) ** 2 * (k**2).sum(axis=-1) - 2j * np.pi * k @ centre)
        for height, width, centre in _BLOBS
    )


def blob_image(size):
    """Return the orthonormal inverse transform (size, size) of `blob_spectrum`."""
    positions = np.moveaxis(np.mgrid[:size, :size] - size // 2, 0, -1) / size
    blobs = (
        height * np.exp(-((positions - centre) ** 2).sum(axis=-1) / (2 * width**2))
        for height, width, centre in _BLOBS
    )
    return sum(blobs) / size


def make_readout(samples, *flags, trajectory=None, **fields):
    """Return an MRD readout of (coils, samples), with these flags and fields of its header."""
    samples = np.ascontiguousarray(np.atleast_2d(samples), np.complex64)
    head = np.zeros((), mrd.READOUT_HEAD)
    defaults = {
        "flags": sum(1 << (flag - 1) for flag in flags),
        "active_channels": len(samples),
        "number_of_samples": samples.shape[1],
        "center_sample": samples.shape[1] // 2,
        "trajectory_dimensions": 0 if trajectory is None else trajectory.shape[1],
    }
    for name, value in (defaults | fields).items():
        name = {"line": "kspace_encode_step_1", "partition": "kspace_encode_step_2"}.get(name, name)
        (head["idx"] if name in head["idx"].dtype.names else head)[name] = value
    coordinates = b"" if trajectory is None else np.float32(trajectory).tobytes()
    return mrd.ReadoutMessage(head.tobytes(), coordinates, samples.tobytes())


def write_stream(path, xml, messages):
    """Write an MRD file in the stream format."""
    path.write_bytes(b"".join(map(bytes, [mrd.Text(mrd.HEADER, xml), *messages, mrd.CLOSING])))
    return path


def write_hdf5(path, xml, readouts, group="dataset"):
    """Add a scan to an MRD file in HDF5."""
    floats = h5py.vlen_dtype(np.float32)
    rows = np.zeros(len(readouts), [("head", mrd.READOUT_HEAD), ("traj", floats), ("data", floats)])
    for index, (head, *arrays) in enumerate(readouts):
        buffers = (np.frombuffer(array, np.float32) for array in arrays)
        rows[index] = (np.frombuffer(head, mrd.READOUT_HEAD)[0], *buffers)
    with h5py.File(path, "a") as file:
        file.create_dataset(f"{group}/xml", data=[xml], dtype=h5py.vlen_dtype(bytes))
        file[f"{group}/data"] = rows
    return path


def save_sequence(sequence, path, depth_m=0.005):
    """Write a sequence, and return each ADC's (samples, 3) k-space in cycles/FOV by pypulseq."""
    sequence.set_definition("FOV", [FOV_M, FOV_M, depth_m])
    with warnings.catch_warnings(action="ignore"):
        sequence.write(str(path), check_timing=False)
    return kspace_by_pypulseq(sequence)


def kspace_by_pypulseq(sequence):
    """Return each ADC's (samples, 3) k-space in cycles/FOV, for a sequence or its file."""
    with warnings.catch_warnings(action="ignore"):
        if not isinstance(sequence, pp.Sequence):
            path, sequence = sequence, pp.Sequence()
            sequence.read(str(path))
        kspace = sequence.calculate_kspace()[0].T * sequence.get_definition("FOV")
    adc_ids = [events[5] for events in sequence.block_events.values() if events[5]]
    lengths = [int(sequence.adc_library.data[number][0]) for number in adc_ids]
    return np.split(kspace, np.cumsum(lengths)[:-1])
