"""Images as their files hold them, and their way into a `Scan`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from nibabel.volumeutils import shape_zoom_affine
from numpy.typing import NDArray

from scantrial.base.errors import InputError, prefix_errors
from scantrial.data.geometry import (
    Affine,
    Grid,
    find_slice_axis,
    lie_on_one_grid,
    reorient_like,
    resample,
    to_radiological_view,
)
from scantrial.data.scan import Scan, as_planes, check_size, lines_with_signal

# One contrast's `tr_ms`, `te_ms`, `ti_ms`, `flip_deg` and `field_t`, as far as its header says.
ContrastSettings = Mapping[str, float]
_MIN_SIDE = 4  # pixels
_MIN_OVERLAP = 0.5  # of the first contrast's signal, which every other contrast must cover


@dataclass(frozen=True, eq=False)
class Provenance:
    """What an image's files say beyond its voxels.

    Attributes:
        header_settings: for each contrast, its timing and field. Empty if the format states none.
        dicom_uids: those of its series and frames of reference, by which a segmentation is checked
            to be this scan's. They are never stored.
        grids: those of the files of a scan that was put together from several.
        numbering_doubt: why a table's slice numbers cannot be trusted, as the end of a sentence.
    """

    header_settings: tuple[ContrastSettings, ...] = ()
    dicom_uids: frozenset[str] = frozenset()
    grids: tuple[Grid, ...] = ()
    numbering_doubt: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class ImageScan(Scan):
    """A scan that was just simulated from image files, with what an import needs of them."""

    provenance: Provenance = field(default_factory=Provenance)


def provenance_of(scan: Scan) -> Provenance:
    """Return what a scan's image files said, which is nothing for raw data or a stored scan."""
    return scan.provenance if isinstance(scan, ImageScan) else Provenance()


@dataclass(frozen=True, eq=False)
class Volume:
    """An image or mask with its geometry. Attributes that are not listed are as in `Scan`.

    Attributes:
        voxels: (x, y, z, contrasts, frames).
        affine: (4, 4) from (x, y, z) to RAS in mm. It is a `nominal_affine` unless `oriented`.
        slice_axis: the axis along which slices were acquired, if the header says.
        phase_axis: likewise, the axis of in-plane phase encoding.
        acquired_lines: likewise, how many lines of its k-space were encoded, and not padded.
    """

    voxels: NDArray[Any]
    affine: Affine
    format: str
    oriented: bool = True
    slice_axis: int | None = None
    phase_axis: int | None = None
    acquired_lines: int | None = None
    file_affine: Affine | None = None
    resliced: bool = False
    contrasts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def grid(self) -> Grid:
        return Grid(self.affine, self.voxels.shape[:3])

    def frames_as_contrasts(self, names: Sequence[str] = ()) -> Self:
        """Return the volume with its file's fourth axis taken for contrasts of these names."""
        return replace(self, voxels=self.voxels.swapaxes(3, 4), contrasts=tuple(names))

    def in_slices(self) -> Self:
        """Return the volume as (rows, columns, slices, ...), with phase encoding across columns.

        An oriented volume is viewed as radiologists view it, and turned by a quarter if its phase
        encoding would then run down the image. Any other keeps the directions of its axes.
        """
        slice_axis, is_evident = find_slice_axis(self.grid, self.slice_axis, self.oriented)
        if self.oriented:
            voxels, affine = to_radiological_view(self.voxels, self.affine, slice_axis)
        else:
            order = [*(axis for axis in range(3) if axis != slice_axis), slice_axis]
            voxels, affine = self.voxels.transpose(*order, 3, 4), self.affine[:, [*order, 3]]
        if self.phase_axis not in (None, slice_axis):
            phase_step = np.linalg.solve(affine[:3, :3], self.affine[:3, self.phase_axis])
            if abs(phase_step[0]) > abs(phase_step[1]):
                voxels, affine = _turn_by_a_quarter(voxels, affine)
        if min(voxels.shape[:2]) < _MIN_SIDE:
            raise InputError(f"its slices are only {voxels.shape[:2]} pixels. Is it an image?")
        resliced = self.resliced or (slice_axis != 2 and not is_evident)
        return replace(
            self, voxels=voxels, affine=affine, slice_axis=2, phase_axis=1, resliced=resliced
        )

    def to_scan(self, with_kspace: bool = True) -> ImageScan:
        """Simulate one coil's k-space from the image.

        Args:
            with_kspace: if false, k-space has its shape but only zeros, which is far quicker.
        """
        volume = self.in_slices()
        images = as_planes(volume.voxels.transpose(2, 3, 4, 0, 1))
        acquired, width = lines_with_signal(images), images.shape[-1]
        if (count := self.acquired_lines) and count < width:
            offsets = np.arange(width) - width // 2
            acquired = (offsets >= -(count // 2)) & (offsets < count - count // 2)
        kspace = np.broadcast_to(np.complex64(0), images.shape)
        if with_kspace:
            from scantrial.physics.simulation import simulate_kspace  # torch is slow to load

            kspace = simulate_kspace(images)
        return ImageScan(
            kspace[:, :, :, None],
            acquired,
            volume.affine,
            simulated=True,
            oriented=self.oriented,
            resliced=volume.resliced,
            format=self.format,
            contrasts=self.contrasts,
            file_affine=self.file_affine,
            origins=self.origins,
            provenance=self.provenance,
        )


def nominal_affine(shape: Sequence[int], voxel_mm: Sequence[float]) -> Affine:
    """Return the affine that viewers assume for a file that states voxel sizes and no more."""
    return shape_zoom_affine(shape[:3], voxel_mm[:3])


def with_five_axes(array: NDArray[Any]) -> NDArray[Any]:
    """Return a file's array (x, y, [z, [frames]]) as `Volume.voxels`, with NaN as background."""
    voxels = array.reshape(*(*array.shape, 1)[:3], 1, -1)
    return np.where(np.isnan(voxels), 0, voxels) if voxels.dtype.kind == "f" else voxels


def combine_contrasts(volumes: Mapping[str, Volume]) -> Volume:
    """Return one examination's images as the named contrasts of one volume, on the first's grid."""
    first = next(iter(volumes.values())).in_slices()
    check_size((len(volumes), *first.voxels.shape))
    parts: list[NDArray[Any]] = []
    names: list[str] = []
    settings: list[ContrastSettings] = []
    for name, volume in volumes.items():
        with prefix_errors(f"its {name}"):
            parts.append(_bring_onto(first, volume) if parts else first.voxels)
        count = volume.voxels.shape[3]
        if count == 1:
            names.append(name)
        else:
            names += [f"{name}_{part}" for part in volume.contrasts or range(count)]
        settings += volume.provenance.header_settings or [{}] * count
    provenance = Provenance(
        header_settings=tuple(settings) if any(settings) else (),
        dicom_uids=frozenset().union(*(part.provenance.dicom_uids for part in volumes.values())),
        grids=tuple(volume.grid for volume in volumes.values()),
        numbering_doubt=first.provenance.numbering_doubt,
    )
    return replace(
        first,
        voxels=np.concatenate(parts, axis=3),
        contrasts=tuple(names),
        origins=tuple(origin for volume in volumes.values() for origin in volume.origins),
        provenance=provenance,
    )


def _bring_onto(first: Volume, other: Volume) -> NDArray[Any]:
    """Return another contrast's voxels on the grid of the first, interpolated if need be."""
    remedy = "Import the two apart."
    if other.voxels.shape[4] != first.voxels.shape[4]:
        raise InputError(f"it has another number of frames than the first contrast. {remedy}")
    if lie_on_one_grid(other.grid, first.grid):
        return reorient_like(other.voxels, other.affine, first.affine)[0]
    uids, first_uids = other.provenance.dicom_uids, first.provenance.dicom_uids
    # A series with no frame of reference has only its own UID, and is given the benefit of doubt.
    is_in_another_frame = min(len(uids), len(first_uids)) > 1 and uids.isdisjoint(first_uids)
    if is_in_another_frame or not (first.oriented and other.oriented):
        raise InputError(f"it shares no frame of reference with the first contrast. {remedy}")
    is_covered = resample(np.ones(other.grid.shape, np.uint8), other.affine, first.grid) > 0
    signal = np.abs(first.voxels[..., 0, 0]).astype(np.float32)
    if signal[is_covered].sum() < _MIN_OVERLAP * signal.sum():
        raise InputError(f"it covers less than half of the first contrast. {remedy}")
    voxels = np.empty((*first.grid.shape, *other.voxels.shape[3:]), np.float32)
    for image in np.ndindex(voxels.shape[3:]):
        magnitudes = np.abs(other.voxels[..., *image]).astype(np.float32)
        voxels[..., *image] = is_covered * resample(magnitudes, other.affine, first.grid, order=1)
    return voxels


def _turn_by_a_quarter(voxels: NDArray[Any], affine: Affine) -> tuple[NDArray[Any], Affine]:
    """Turn each slice anticlockwise. Unlike a transposition, that does not mirror it."""
    last_column = voxels.shape[1] - 1
    to_old_index = np.array([[0, 1, 0, 0], [-1, 0, 0, last_column], [0, 0, 1, 0], [0, 0, 0, 1]])
    return np.rot90(voxels), affine @ to_old_index
