"""fastMRI's HDF5 files (knee, brain and prostate T2), and M4Raw, which shares the layout."""

from dataclasses import replace

import h5py
import numpy as np
import torch

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.scan import Scan, check_finite, check_size, find_acquired_lines
from scantrial.physics.fourier import (
    crop_field_of_view,
    crop_image,
    resize_centred,
    to_image,
    to_kspace,
)
from scantrial.physics.grappa import grappa

_PROSTATE_CROP = 320


def read(file: h5py.File) -> Scan:
    stored = file["kspace"]
    check_size(stored.shape)
    if stored.dtype.kind != "c" or stored.ndim not in (3, 4, 5):
        raise InputError(
            f"its 'kspace' is {stored.dtype} of shape {stored.shape}, where fastMRI's is complex "
            "(slice, coil, readout, phase). Save it as .npy, and name the axes with --axes."
        )
    encoding = None
    if "ismrmrd_header" in file:
        encoding = EncodingSpace.from_xml(file["ismrmrd_header"][()])
    images = [file[name] for name in ("reconstruction_rss", "reconstruction_esc") if name in file]
    crop = images[0].shape[-2:] if images else None
    if stored.ndim == 5:
        return _read_prostate(file, encoding, crop or (_PROSTATE_CROP, _PROSTATE_CROP))
    readout, width = stored.shape[-2:]
    if crop is None and encoding:  # some brain headers ask for a crop wider than the image
        crop = (width, width) if encoding.recon[1] > width else encoding.recon[:2]
    rows, columns = np.minimum(crop or (readout, width), (readout, width)).tolist()

    coils = stored.shape[1] if stored.ndim == 4 else 1
    by_line = torch.empty(len(stored), width, coils, rows, dtype=torch.complex64)
    sampled = np.zeros((len(stored), readout, width), bool)
    for index, destination in enumerate(by_line):
        planes = stored[index].astype(np.complex64, copy=False).reshape(coils, readout, width)
        sampled[index] = planes.any(axis=0)
        for coil, plane in enumerate(torch.from_numpy(planes)):  # one at a time stays in cache
            destination[:, coil] = crop_field_of_view(plane.T.contiguous(), rows, -1)
    kspace = by_line.permute(0, 2, 3, 1)[:, None, None].numpy()
    check_finite(kspace)
    acquired = find_acquired_lines(sampled) & _find_unpadded_lines(encoding, width)
    if "mask" in file:
        acquired &= file["mask"][()].reshape(width) > 0
    affine = _voxel_size_affine(encoding, readout, width)
    return Scan(
        kspace, acquired, affine, oriented=False, format="fastmri", image_matrix=(rows, columns)
    )


def _find_unpadded_lines(encoding: EncodingSpace | None, width: int) -> np.ndarray:
    """Return (width,) which lines lie within the header's encoding limits."""
    if encoding is None or not encoding.last_line or encoding.centre[0] is None:
        return np.ones(width, bool)
    first = encoding.encoded[1] // 2 - encoding.centre[0]
    return (np.arange(width) >= first) & (np.arange(width) <= first + encoding.last_line)


def _voxel_size_affine(
    encoding: EncodingSpace | None, readout: int, width: int
) -> np.ndarray | None:
    """Return a diagonal affine. These files give a voxel's size, but not where it lies."""
    if encoding is None or not all(encoding.encoded_mm[:2]):
        return None
    read_mm, phase_mm, slice_mm = *encoding.encoded_mm[:2], encoding.recon_mm[2]
    return np.diag([read_mm / readout, phase_mm / width, slice_mm or 1, 1])


def _read_prostate(file: h5py.File, encoding: EncodingSpace | None, crop: tuple[int, ...]) -> Scan:
    """Fill each average by GRAPPA, average them, pad to square pixels and turn upright."""
    if "coil_sens_maps" in file:
        raise InputError("it is a prostate diffusion scan (EPI), and only the T2 ones can be read.")
    if "calibration_data" not in file:
        raise InputError("it has averages but no 'calibration_data' for GRAPPA. Download it again.")
    _, slices, coils, readout, _ = file["kspace"].shape
    width = max(readout, file["kspace"].shape[-1])
    check_size(file["calibration_data"].shape)
    check_size((slices, coils, readout, width))
    rows, columns = min(crop[0], readout), min(crop[1], width)
    kspace = torch.empty(slices, 1, 1, coils, rows, width, dtype=torch.complex64)
    for index, destination in enumerate(kspace):
        averages, calibration = (
            torch.from_numpy(planes.astype(np.complex64, copy=False))
            for planes in (file["kspace"][:, index], file["calibration_data"][index])
        )
        if calibration.any():
            averages = grappa(averages, calibration)
        # The reference averages magnitudes. In k-space, averages must first agree in phase.
        normalised = averages.flatten(1) / averages.abs().max().clamp_min(1e-30)
        phase_corrections = (normalised.conj() @ normalised[0]).sgn()
        mean = (averages * phase_corrections.view(-1, 1, 1, 1)).mean(dim=0)
        upright = crop_image(to_image(mean, (1,)).flip(1), rows, 1)
        destination[0, 0] = resize_centred(to_kspace(upright, (1,)), width, 2)
    return replace(
        Scan.from_kspace(kspace.numpy()),
        affine=_voxel_size_affine(encoding, readout, width),
        oriented=False,
        format="fastmri-prostate",
        image_matrix=(rows, columns),
    )
