"""fastMRI's HDF5 files (knee, brain and prostate T2), and M4Raw, which shares the layout."""

from dataclasses import replace

import h5py
import numpy as np
import torch

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.scan import Scan, check_finite, check_size, whole_lines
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
    encoding = (
        EncodingSpace.from_xml(file["ismrmrd_header"][()]) if "ismrmrd_header" in file else None
    )
    target = next(
        (file[k] for k in ("reconstruction_rss", "reconstruction_esc") if k in file), None
    )
    shown = None if target is None else target.shape[-2:]
    if stored.ndim == 5:
        return _prostate(file, encoding, shown or (_PROSTATE_CROP, _PROSTATE_CROP))
    readout, width = stored.shape[-2:]
    if shown is None and encoding:  # some brain headers ask for a crop wider than the image
        shown = (width, width) if encoding.shown[1] > width else encoding.shown[:2]
    rows, columns = np.minimum(shown or (readout, width), (readout, width)).tolist()

    coils = stored.shape[1] if stored.ndim == 4 else 1
    by_line = torch.empty(len(stored), width, coils, rows, dtype=torch.complex64)
    sampled = np.zeros((len(stored), readout, width), bool)
    for index, into in enumerate(by_line):
        planes = stored[index].astype(np.complex64, copy=False).reshape(coils, readout, width)
        sampled[index] = planes.any(axis=0)
        for coil, plane in enumerate(torch.from_numpy(planes)):  # one at a time stays in cache
            into[:, coil] = crop_field_of_view(plane.T.contiguous(), rows, -1)
    kspace = by_line.permute(0, 2, 3, 1)[:, None, None].numpy()
    check_finite(kspace)
    acquired = whole_lines(sampled) & _unpadded(encoding, width)
    if "mask" in file:
        acquired &= file["mask"][()].reshape(width) > 0
    affine = _voxel_sizes(encoding, readout, width)
    return Scan(
        kspace, acquired, affine, oriented=False, format="fastmri", image_matrix=(rows, columns)
    )


def _unpadded(encoding: EncodingSpace | None, width: int) -> np.ndarray:
    if encoding is None or not encoding.last_line or encoding.centre[0] is None:
        return np.ones(width, bool)
    first = encoding.encoded[1] // 2 - encoding.centre[0]
    return (np.arange(width) >= first) & (np.arange(width) <= first + encoding.last_line)


def _voxel_sizes(encoding: EncodingSpace | None, readout: int, width: int) -> np.ndarray | None:
    """These files say how large a voxel is, but not where it lies in the patient."""
    if encoding is None or not all(encoding.encoded_mm[:2]):
        return None
    read_mm, phase_mm, slice_mm = *encoding.encoded_mm[:2], encoding.shown_mm[2]
    return np.diag([read_mm / readout, phase_mm / width, slice_mm or 1, 1])


def _prostate(file: h5py.File, encoding: EncodingSpace | None, shown: tuple[int, ...]) -> Scan:
    """Fill each average by GRAPPA, average them, pad to square pixels and turn upright."""
    if "coil_sens_maps" in file:
        raise InputError("it is a prostate diffusion scan (EPI), and only the T2 ones can be read.")
    if "calibration_data" not in file:
        raise InputError("it has averages but no 'calibration_data' for GRAPPA. Download it again.")
    _, slices, coils, readout, _ = file["kspace"].shape
    width = max(readout, file["kspace"].shape[-1])
    check_size(file["calibration_data"].shape)
    check_size((slices, coils, readout, width))
    rows, columns = min(shown[0], readout), min(shown[1], width)
    kspace = torch.empty(slices, 1, 1, coils, rows, width, dtype=torch.complex64)
    for index, into in enumerate(kspace):
        averages, calibration = (
            torch.from_numpy(planes.astype(np.complex64, copy=False))
            for planes in (file["kspace"][:, index], file["calibration_data"][index])
        )
        if calibration.any():
            averages = grappa(averages, calibration)
        # The reference averages magnitudes. In k-space, averages must first agree in phase.
        unit = averages.flatten(1) / averages.abs().max().clamp_min(1e-30)
        mean = (averages * (unit.conj() @ unit[0]).sgn().view(-1, 1, 1, 1)).mean(dim=0)
        upright = crop_image(to_image(mean, (1,)).flip(1), rows, 1)
        into[0, 0] = resize_centred(to_kspace(upright, (1,)), width, 2)
    return replace(
        Scan.from_kspace(kspace.numpy()),
        affine=_voxel_sizes(encoding, readout, width),
        oriented=False,
        format="fastmri-prostate",
        image_matrix=(rows, columns),
    )
