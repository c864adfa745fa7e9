"""Reorienting a scan's k-space so that its axes run as those of a model's training scans did."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.geometry import is_turned_view
from scantrial.data.scan import Scan

_PLANES = {"L": "sagittal", "R": "sagittal", "A": "coronal", "P": "coronal"}
_MIN_FRACTION = 0.1  # of the training scans, for a model to have learned an orientation


def axis_codes(scan: Scan) -> str | None:
    """Return where rows, columns and slices run to, such as "PLS", if the scan says so."""
    if scan.affine is None or not scan.oriented:
        return None
    codes = orientations.aff2axcodes(scan.affine)
    return "".join(codes) if all(codes) else None


def plane_of(codes: str) -> str:
    """Return "sagittal", "coronal" or "axial"."""
    return _PLANES.get(codes[2], "axial")


def common_orientations(scans: Iterable[Scan]) -> list[str]:
    """Return the scans' usual `axis_codes`, the commonest first, for each of their planes."""
    counts = Counter(filter(None, map(axis_codes, scans)))
    common: list[str] = []
    for codes, count in counts.most_common():
        if count >= _MIN_FRACTION * counts.total() or plane_of(codes) not in map(plane_of, common):
            common.append(codes)
    return common


@dataclass(frozen=True)
class Reorientation:
    """A swap of rows and columns, and then a reversal of any of the three axes."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False
    flip_slices: bool = False

    @classmethod
    def to_match(cls, scan: Scan, targets: Sequence[str]) -> Self:
        """Find the way to the first of these `axis_codes` that has the scan's plane.

        Nothing changes if the scan has one of them already, or does not say how it lies. With no
        codes to go by, an image is read as radiologists view it, whatever its phase encoding.
        """
        codes = axis_codes(scan)
        if codes and not targets and scan.simulated and is_turned_view(codes):
            return cls(transpose=True, flip_columns=True)
        if codes is None or codes in targets:
            return cls()
        for target in targets:
            if plane_of(target) == plane_of(codes):
                transform = orientations.ornt_transform(
                    orientations.axcodes2ornt(codes), orientations.axcodes2ornt(target)
                )
                new_axes, signs = transform.T
                flips = signs[new_axes.argsort()] < 0
                return cls(bool(new_axes[0] == 1), *flips.tolist())
        return cls()

    def apply(self, scan: Scan, *, keep_lines: bool = False) -> Scan:
        """Return the reoriented scan, with an affine that keeps every voxel in its place.

        A trajectory turns with the image. If both its axes are reversed, the samples are conjugated
        instead, which gives the same magnitude image along the trajectory as it was.

        Args:
            scan: the scan that this reorientation was found for.
            keep_lines: whether the scan is undersampled, so that its lines must stay where they
                are in k-space. Its columns are then reversed by complex conjugation, and it cannot
                be transposed.
        """
        if self == Reorientation():
            return scan
        assert scan.affine is not None
        if keep_lines and self.transpose and scan.trajectory is None:
            raise InputError(
                "its readout or phase encoding runs in another direction than the model's. "
                "Plan the scan as the training scans were planned."
            )
        affine, (rows, columns) = scan.affine, scan.image_shape
        if self.transpose:
            affine, rows, columns = affine[:, [1, 0, 2, 3]], columns, rows
        order = slice(None, None, -1 if self.flip_slices else 1)
        acquired, trajectory, calibration = scan.acquired, scan.trajectory, scan.calibration
        if trajectory is not None:
            kspace, trajectory = self._turn_samples(scan.kspace, trajectory, (rows, columns))
            trajectory = np.ascontiguousarray(trajectory[order])
        else:
            kspace = self._turn_grid(scan.kspace, (rows, columns), keep_lines)
            if self.transpose:  # An image has every line, even those that hold no signal.
                every_line = np.ones(kspace.shape[-1], bool)
                acquired = every_line if scan.simulated else Scan.from_kspace(kspace).acquired
            elif self.flip_columns and not keep_lines:
                acquired = _negate_frequencies(acquired)
            if calibration is not None:
                calibration = self._turn_grid(calibration, (rows, columns), keep_lines)[
                    order
                ].copy()
        is_conjugated = self.flip_columns and (keep_lines if trajectory is None else self.flip_rows)

        flips = np.array([self.flip_rows, self.flip_columns, self.flip_slices])
        change = np.diag([*np.where(flips, -1.0, 1.0), 1])
        change[:3, 3] = np.where(flips, np.array([rows, columns, scan.slices]) - 1, 0)
        return replace(
            scan,
            kspace=np.ascontiguousarray(kspace[order]),
            acquired=acquired,
            affine=affine @ change,
            image_matrix=scan.image_matrix and (rows, columns),
            tissues={
                name: self._reorient_images(fraction) for name, fraction in scan.tissues.items()
            },
            noise=scan.noise.conj() if is_conjugated and scan.noise is not None else scan.noise,
            trajectory=trajectory,
            calibration=calibration,
            across_readout=None,  # no model reads it
        )

    def _turn_grid(
        self, kspace: NDArray[np.complex64], shape: tuple[int, int], keep_lines: bool
    ) -> NDArray[np.complex64]:
        """Return Cartesian k-space (..., readout, lines) for a reoriented image of this shape."""
        rows, columns = shape
        kspace = kspace.mT if self.transpose else kspace
        conjugate = self.flip_columns and keep_lines
        if conjugate:
            kspace = _recentre(_recentre(kspace.conj(), columns).mT, rows).swapaxes(-1, -2)
        elif self.flip_columns:
            kspace = _recentre(_negate_frequencies(kspace), columns)
        if self.flip_rows != conjugate:  # conjugation has reversed the rows as well
            kspace = _recentre(_negate_frequencies(kspace.mT), rows).mT
        return kspace

    def _turn_samples(
        self,
        samples: NDArray[np.complex64],
        trajectory: NDArray[np.float32],
        shape: tuple[int, int],
    ) -> tuple[NDArray[np.complex64], NDArray[np.float32]]:
        """Return the samples and the trajectory of a reoriented image of this shape."""
        flips = np.array([self.flip_rows, self.flip_columns])
        trajectory = trajectory[..., ::-1] if self.transpose else trajectory
        if flips.all():
            samples = samples.conj()
        else:
            trajectory = np.where(flips, -trajectory, trajectory)
        # Mirrored about its centre pixel, an axis of even length is one pixel out.
        shift_fov = np.where(flips & (np.remainder(shape, 2) == 0), 1 / np.array(shape), 0)
        phase = np.exp(2j * np.pi * (trajectory @ shift_fov)).astype(np.complex64)
        return samples * phase[:, :, :, None], trajectory

    def restore_order(self, values: NDArray[Any]) -> NDArray[Any]:
        """Put values (slices, ...) of the reoriented scan in the original's order."""
        return values[::-1] if self.flip_slices else values

    def restore_images(self, images: NDArray[Any]) -> NDArray[Any]:
        """Put images (slices, ..., rows, columns) of the reoriented scan on the original's grid."""
        flipped = np.flip(images, self._flipped_axes)
        return np.ascontiguousarray(flipped.mT if self.transpose else flipped)

    def _reorient_images(self, images: NDArray[Any]) -> NDArray[Any]:
        return np.flip(images.mT if self.transpose else images, self._flipped_axes).copy()

    @property
    def _flipped_axes(self) -> tuple[int, ...]:
        flips = {-2: self.flip_rows, -1: self.flip_columns, 0: self.flip_slices}
        return tuple(axis for axis, is_flipped in flips.items() if is_flipped)


def _negate_frequencies(array: NDArray[Any]) -> NDArray[Any]:
    """Move the sample at each frequency k of the last axis to -k."""
    length = array.shape[-1]
    return array[..., (2 * (length // 2) - np.arange(length)) % length]


def _recentre(kspace: NDArray[np.complex64], size: int) -> NDArray[np.complex64]:
    """Shift an image that was mirrored about its centre pixel, so that its crop is mirrored.

    By the Fourier shift theorem, this multiplies sample k of the last axis by
    exp(-2 pi i k shift / length).

    Args:
        size: the number of pixels that the image is cropped to along that axis.
    """
    length = kspace.shape[-1]
    shift = 2 * ((length - size) // 2 - length // 2) + size - 1
    frequencies = np.arange(length) - length // 2
    return kspace * np.exp(-2j * np.pi * frequencies * shift / length).astype(np.complex64)
