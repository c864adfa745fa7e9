"""One examination's k-space, in the axis order that the whole package uses.

Only the methods that transform k-space import torch, so that describing a scan starts quickly.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scantrial.base.errors import InputError
from scantrial.physics.zero_padding import signal_extent

if TYPE_CHECKING:
    from torch import Tensor

AXES = ("slices", "contrasts", "frames", "coils", "readout", "lines")
MAX_SAMPLES = 2**30
MAX_AXIS_LENGTH = 32768
_MIN_LINE_FRACTION = 0.7  # of its samples, for a line to count as acquired
_MAX_REFERENCE_DIFFERENCE = 0.1  # relative, which allows for other numbers of averages


def check_size(shape: Sequence[int]) -> None:
    """Refuse an absurd shape before any memory is spent on it."""
    size = " x ".join(str(length) for length in shape)
    if min(shape) < 1:
        raise InputError(f"it holds no data (its size is {size}). Export it again.")
    if math.prod(int(n) for n in shape) > MAX_SAMPLES or max(shape) > MAX_AXIS_LENGTH:
        raise InputError(
            f"its size, {size}, is over the limit of {MAX_SAMPLES:,} samples and "
            f"{MAX_AXIS_LENGTH:,} along an axis. If the header is right, split the scan."
        )


def check_finite(array: NDArray[Any]) -> None:
    """Refuse NaN and infinity, which would spread through every transform."""
    if not all(np.isfinite(part).all() for part in np.atleast_2d(array)):
        raise InputError("it holds NaN or infinite values. Replace them, or export it again.")


def find_acquired_lines(sampled: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return (lines,) whether each line is acquired in every plane that holds any sample.

    Args:
        sampled: (planes, readout, lines) which samples are not zero.
    """
    planes = sampled[sampled.any(axis=(1, 2))]
    # A partial echo leaves the same part of every line empty; a 2-D pattern does not.
    echo_length = np.sum(planes.any(axis=2), axis=1, keepdims=True)
    is_acquired = planes.sum(axis=1) / echo_length > _MIN_LINE_FRACTION
    return np.asarray(is_acquired.all(axis=0)) & (len(planes) > 0)


@dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """Complex k-space and what is known of it. Nothing here identifies the patient.

    Attributes:
        kspace: complex64 (slices, contrasts, frames, coils, readout, lines), DC at n // 2. Its
            image has the readout down the rows and the phase encoding across the columns.
        acquired: (lines,) which lines hold signal: not those skipped, nor zero padding.
        affine: (4, 4) from (row, column, slice) of `image()` to RAS in mm; None if unknown.
        file_affine: its NIfTI file's affine, so that masks can be written in that file's order.
        oriented: whether the affine places the scan in the patient, or only gives voxel sizes.
        simulated: whether the k-space was made from images, not measured.
        resliced: whether its slices lie in another plane than those of its file.
        format: the kind of file that it came from.
        image_matrix: (rows, columns) to crop images to, where the field of view is oversampled.
        contrasts: the contrasts' names, if there are several.
        tissues: by name, the fraction (slices, rows, columns) of each voxel that a tissue fills.
        noise: (coils, coils) covariance from a noise scan, until the coils are whitened.
        trajectory: (slices, contrasts, frames, samples, shots, 2) in cycles/FOV, down and across
            the image. If given, k-space's last axes are samples and shots, and no line is acquired.
        calibration: (slices, coils, readout, lines) an accelerated scan's reference lines.
        origins: the identities of the scans that `simulate` made this one from.
        across_readout: if a 3-D scan skips partitions, its data with each position along the
            readout as a slice, and kz as the readout. It can be unfolded only in those planes.
        played_settings: if it was read by its Pulseq sequence, the TR, TE and TI that this states.

    Example:
        >>> scan = Scan.from_image(np.random.default_rng(0).random((3, 32, 48)))
        >>> scan.kspace.shape
        (3, 1, 1, 1, 32, 48)
    """

    kspace: NDArray[np.complex64]
    acquired: NDArray[np.bool_]
    affine: NDArray[np.float64] | None = None
    oriented: bool = True
    simulated: bool = False
    resliced: bool = False
    format: str = "array"
    image_matrix: tuple[int, int] | None = None
    contrasts: tuple[str, ...] = ()
    tissues: Mapping[str, NDArray[np.float16]] = field(default_factory=dict)
    noise: NDArray[np.complex128] | None = None
    trajectory: NDArray[np.float32] | None = None
    calibration: NDArray[np.complex64] | None = None
    file_affine: NDArray[np.float64] | None = None
    origins: tuple[str, ...] = ()
    across_readout: Scan | None = None
    played_settings: Mapping[str, Sequence[float]] | None = None

    def __post_init__(self) -> None:
        if self.kspace.ndim != len(AXES) or self.acquired.shape != self.kspace.shape[-1:]:
            raise ValueError(f"kspace needs the axes {AXES}, and `acquired` one flag for each line")

    def __repr__(self) -> str:
        _, contrasts, frames, coils, *_ = self.kspace.shape
        counts = {"slice": self.slices, "contrast": contrasts, "frame": frames, "coil": coils}
        parts = [f"{n} {name}s" for name, n in counts.items() if n > 1]
        parts.append("{} x {} pixels".format(*self.image_shape))
        if self.voxel_mm:
            parts.append("voxels of {:.2g} x {:.2g} x {:.2g} mm".format(*self.voxel_mm))
        is_cartesian = self.trajectory is None
        lines = f"{len(self.lines)} of {len(self.acquired)} lines"
        parts.append(lines if is_cartesian else f"{self.kspace.shape[-1]} shots")
        return f"Scan({', '.join(parts)})"

    @classmethod
    def from_kspace(cls, kspace: ArrayLike) -> Self:
        """Wrap measured k-space.

        Args:
            kspace: complex (slices, contrasts, frames, coils, readout, lines), with DC at n // 2
                and zeros where nothing was acquired.
        """
        samples = np.asarray(kspace, dtype=np.complex64)
        check_finite(samples)
        sampled = np.asarray(samples.any(axis=-3)).reshape(-1, *samples.shape[-2:])
        return cls(samples, find_acquired_lines(sampled))

    @classmethod
    def from_image(cls, image: ArrayLike, affine: NDArray[np.float64] | None = None) -> Self:
        """Simulate one coil's k-space from images.

        Magnitude images get a smooth random phase, seeded by the content of each slice.

        Args:
            image: (slices, rows, columns) or (slices, contrasts, frames, rows, columns).
            affine: (4, 4) from (row, column, slice) to RAS in mm.
        """
        from scantrial.physics.simulation import simulate_kspace

        images = as_planes(image)
        acquired = lines_with_signal(images)
        return cls(simulate_kspace(images)[:, :, :, None], acquired, affine, simulated=True)

    @property
    def slices(self) -> int:
        return self.kspace.shape[0]

    @property
    def frames(self) -> int:
        return self.kspace.shape[2]

    @property
    def coils(self) -> int:
        return self.kspace.shape[3]

    @property
    def matrix(self) -> tuple[int, int]:
        """Samples along the readout, and lines. For a trajectory, the image's shape."""
        if self.trajectory is not None and self.image_matrix:
            return self.image_matrix
        return self.kspace.shape[-2], self.kspace.shape[-1]

    @property
    def image_shape(self) -> tuple[int, int]:
        """Rows and columns of `image()`."""
        return self.image_matrix or self.matrix

    @property
    def lines(self) -> NDArray[np.int64]:
        """The acquired lines, as offsets from DC."""
        return np.flatnonzero(self.acquired) - len(self.acquired) // 2

    def lines_in(self, contrast: int, frame: int) -> NDArray[np.int64]:
        """Return the `lines` of one contrast and frame. In a short scan, each may have others."""
        if self.simulated or self.trajectory is not None or self.kspace.shape[1:3] == (1, 1):
            return self.lines
        sampled = np.asarray(self.kspace[:, contrast, frame].any(axis=1))
        return np.flatnonzero(find_acquired_lines(sampled)) - len(self.acquired) // 2

    @property
    def voxel_mm(self) -> tuple[float, ...] | None:
        """Spacing of rows, columns and slices."""
        if self.affine is None:
            return None
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def plane(self) -> str | None:
        """Sagittal, coronal or axial, if the scan says how it lies in the patient."""
        if self.affine is None or not self.oriented:
            return None
        return ("sagittal", "coronal", "axial")[int(np.abs(self.affine[:3, 2]).argmax())]

    @property
    def pixel_aspect(self) -> float:
        """A pixel's height over its width."""
        return self.voxel_mm[0] / self.voxel_mm[1] if self.voxel_mm else 1

    @property
    def slice_positions(self) -> NDArray[np.float64]:
        """(slices,) positions in the stack, 0 to 1, towards the patient's right, front or top."""
        positions = (np.arange(self.slices) + 0.5) / self.slices
        is_reversed = self.affine is not None and max(self.affine[:3, 2], key=abs) < 0
        return positions[::-1] if is_reversed else positions

    def with_reference_lines(self) -> Self:
        """Return the scan with its reference lines in its k-space, if they are of the same image.

        Integrated reference lines equal the image's own where both are measured. Those of a
        separate reference scan have another contrast, and are left out.
        """
        if self.calibration is None or self.kspace.shape[1:3] != (1, 1):
            return self
        reference = self.calibration[:, None, None]
        is_reference = find_acquired_lines(np.asarray(self.calibration.any(axis=1)))
        in_both, is_missing = is_reference & self.acquired, is_reference & ~self.acquired
        if not is_missing.any():
            return self
        difference = np.abs(reference[..., in_both] - self.kspace[..., in_both]).sum()
        if difference >= _MAX_REFERENCE_DIFFERENCE * np.abs(reference[..., in_both]).sum():
            return self
        kspace = np.where(is_missing, reference, self.kspace)
        return replace(self, kspace=kspace, acquired=self.acquired | is_reference)

    def cropped(self, images: Tensor) -> Tensor:
        """Crop images (..., *matrix) to `image_shape`, removing any oversampling."""
        from scantrial.physics.fourier import crop_image

        rows, columns = self.image_shape
        return crop_image(crop_image(images, rows, -2), columns, -1)

    def coil_images(self, index: int) -> Tensor:
        """Return a slice's zero-filled images (contrasts, frames, coils, rows, columns)."""
        import torch

        from scantrial.physics.fourier import to_image
        from scantrial.physics.gridding import adjoint_nufft, density_weights

        kspace = torch.from_numpy(self.kspace[index].copy())
        if self.trajectory is None:
            return self.cropped(to_image(kspace))
        trajectories = torch.from_numpy(self.trajectory[index].copy()).flatten(0, 1).flatten(1, 2)
        images = [
            adjoint_nufft(samples * density_weights(points), points, self.matrix)
            for samples, points in zip(kspace.flatten(0, 1).flatten(2), trajectories, strict=True)
        ]
        return torch.stack(images).unflatten(0, kspace.shape[:2])

    def image(self, slices: Sequence[int] | None = None) -> NDArray[np.float32]:
        """Return the root-sum-of-squares image (slices, contrasts, frames, rows, columns).

        Args:
            slices: the indices of the slices to reconstruct. By default all are.
        """
        import torch

        from scantrial.physics.coils import root_sum_of_squares

        images = []
        for index in range(self.slices) if slices is None else slices:
            coils = self.coil_images(index)
            peak = torch.view_as_real(coils).abs().max().clamp_min(1e-30)
            images.append(peak * root_sum_of_squares(coils / peak))  # squares must fit in float32
        return torch.stack(images).numpy()

    def fingerprint(self) -> str:
        """Return a hash of the centre of k-space, which reveals neither patient nor file."""
        content = hashlib.sha256(str(self.kspace.shape).encode())
        rows, columns = self.kspace.shape[-2:]
        centre = self.kspace[..., max(rows // 2 - 16, 0) : rows // 2 + 16, :]
        content.update(np.ascontiguousarray(centre).data)
        content.update(np.ascontiguousarray(self.kspace[..., columns // 2]).data)
        return content.hexdigest()[:24]


def as_planes(image: ArrayLike) -> NDArray[np.float32 | np.complex64]:
    """Copy images to (slices, contrasts, frames, rows, columns), in single precision."""
    array = np.asarray(image)
    array = array[:, None, None] if array.ndim == 3 else array
    if array.ndim != 5:
        raise ValueError("images need the axes (slices, [contrasts, frames,] rows, columns)")
    return np.array(array, np.complex64 if np.iscomplexobj(array) else np.float32, order="C")


def lines_with_signal(images: NDArray[np.float32 | np.complex64]) -> NDArray[np.bool_]:
    """Return (columns,) which lines of the images' k-space hold signal, and not zero padding.

    Args:
        images: (..., rows, columns). They are refused if they cannot be MR images.
    """
    magnitudes, columns = np.abs(images), images.shape[-1]
    peak = float(magnitudes.max())
    check_finite(np.array(peak))
    if np.isrealobj(images) and images.sum(dtype=float) < 0.6 * magnitudes.sum(dtype=float):
        raise InputError(
            "much of it is negative, so it is not a magnitude image (z-scored, or a phase map?). "
            "Give the image as the scanner made it."
        )
    magnitudes /= peak or 1
    max_offset = signal_extent(magnitudes)
    return np.abs(np.arange(columns) - columns // 2) <= max_offset
