"""Writing files in fastMRI's layout, whose real scans may not be shared. The tests use it too."""

import h5py
import numpy as np


def fft2(image):
    """Return the centred orthonormal transform of the last two axes."""
    shifted = np.fft.ifftshift(image, axes=(-2, -1))
    return np.fft.fftshift(np.fft.fft2(shifted, norm="ortho"), axes=(-2, -1))


def ifft2(kspace):
    return fft2(kspace.conj()).conj()


def rss(images):
    """Return the root sum of squares of (..., coils, rows, columns)."""
    return np.linalg.norm(images, axis=-3)


def middle(image, rows, columns):
    """Crop the last two axes about their centre."""
    top, left = (image.shape[-2] - rows) // 2, (image.shape[-1] - columns) // 2
    return image[..., top : top + rows, left : left + columns]


def header_xml(
    encoded, shown, *, pixel_mm=2.0, shown_mm=None, limits=None, trajectory="cartesian", extra=""
):
    """Return an ISMRMRD header.

    Args:
        encoded, shown: the (x, y, z) matrices of k-space and of the image.
        shown_mm: the image's field of view, if its pixels are not `pixel_mm` wide.
        limits: the counters of the central line and of the last line.
        extra: XML to put before the encoding.
    """

    def space(name, size, extent):
        cells = [
            "".join(f"<{axis}>{value}</{axis}>" for axis, value in zip("xyz", triple, strict=True))
            for triple in (size, extent or (size[0] * pixel_mm, size[1] * pixel_mm, size[2] * 5))
        ]
        return (
            f"<{name}><matrixSize>{cells[0]}</matrixSize>"
            f"<fieldOfView_mm>{cells[1]}</fieldOfView_mm></{name}>"
        )

    centre, last = limits or (encoded[1] // 2, encoded[1] - 1)
    return (
        f'<?xml version="1.0"?><ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">{extra}<encoding>'
        f"{space('encodedSpace', encoded, None)}{space('reconSpace', shown, shown_mm)}"
        f"<encodingLimits><kspace_encoding_step_1><minimum>0</minimum><maximum>{last}</maximum>"
        f"<center>{centre}</center></kspace_encoding_step_1></encodingLimits>"
        f"<trajectory>{trajectory}</trajectory></encoding></ismrmrdHeader>"
    ).encode()


def write_fastmri(path, kspace, shown, *, padding=0, patient="anonymous", mask=None):
    """Write one scan, and return its path.

    Args:
        kspace: (slices, [coils,] readout, lines).
        shown: the rows and columns of the image.
        padding: how many lines on each side are zero.
        mask: (lines,) makes it a file of the test set, which is undersampled and has no image.
    """
    readout, width = kspace.shape[-2:]
    is_acquired = (np.arange(width) >= padding) & (np.arange(width) < width - padding)
    kspace = np.where(is_acquired, kspace, 0).astype(np.complex64)
    limits = (width // 2 - padding, width - 2 * padding - 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["ismrmrd_header"] = header_xml((readout, width, 1), (*shown, 1), limits=limits)
        file.attrs.update(patient_id=patient, acquisition="CORPD_FBK")
        if mask is not None:
            file["kspace"], file["mask"] = kspace * mask, mask
            return path
        multicoil = kspace.ndim == 4
        image = middle((rss if multicoil else np.abs)(ifft2(kspace)), *shown).astype(np.float32)
        file["kspace"] = kspace
        file["reconstruction_rss" if multicoil else "reconstruction_esc"] = image
        file.attrs.update(max=image.max(), norm=np.linalg.norm(image))
    return path
