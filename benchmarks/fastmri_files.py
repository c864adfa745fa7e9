"""Writing files in fastMRI's layout, whose real scans may not be shared. The tests use it too."""

import h5py
import numpy as np


def fft2(image):
    shifted = np.fft.ifftshift(image, axes=(-2, -1))
    return np.fft.fftshift(np.fft.fft2(shifted, norm="ortho"), axes=(-2, -1))


def ifft2(kspace):
    return fft2(kspace.conj()).conj()


def rss(images):
    return np.linalg.norm(images, axis=-3)


def middle(image, rows, columns):
    top, left = (image.shape[-2] - rows) // 2, (image.shape[-1] - columns) // 2
    return image[..., top : top + rows, left : left + columns]


def header_xml(
    encoded, shown, *, pixel_mm=2.0, shown_mm=None, limits=None, trajectory="cartesian", extra=""
):
    """An ISMRMRD header. Sizes are (x, y, z); `limits` are the centre and the last line."""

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
    """`kspace` is (slice, [coil,] readout, phase); `padding` columns on each side are zeroed."""
    readout, width = kspace.shape[-2:]
    held = (np.arange(width) >= padding) & (np.arange(width) < width - padding)
    kspace = (kspace * held).astype(np.complex64)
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
