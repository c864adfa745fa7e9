"""Shows a scan or a cohort as another scanner would have. This is `scantrial simulate`."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import PathLike, check_output
from scantrial.base.settings import validate_settings
from scantrial.data.cohort import Cohort
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.data.formats import (
    format_of,
    naming_file_in_errors,
    nifti,
    read_scan,
    read_segmentation,
)
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.writers import write_nifti, write_npy
from scantrial.data.identity import identities
from scantrial.data.loader import PreparedScan
from scantrial.data.scan import Scan, as_planes, lines_with_signal
from scantrial.data.targets import Segmentation
from scantrial.physics.noise import tissue_level
from scantrial.protocol.compatibility import is_full_scan
from scantrial.protocol.protocol import Protocol, full_protocol, on_scanner, with_shortest_times
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.sequence import PulseSequence
from scantrial.report.images import IMAGE_SUFFIXES, write_image
from scantrial.scans.label_resampling import (
    resample_boxes,
    resample_segmentation,
    resample_slice_labels,
)
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.image_formation import typical_geometry
from scantrial.simulation.low_field import scanner_stack
from scantrial.simulation.preparation import prepare

_SLICES_PER_BATCH = 16
_LEVEL_SLICES = 5  # from which the source's tissue level is measured


def simulate(
    source: Scan | Cohort | PathLike,
    scanner: Scanner | PathLike,
    out: PathLike | None = None,
    *,
    mask: PathLike | None = None,
    seed: int = 0,
    noise: bool = True,
    force: bool = False,
    progress: bool = False,
    **options: Unpack[ReadOptions],
) -> Scan | Cohort:
    """Return a full scan or a cohort on a scanner's voxels, with its contrast and noise.

    Args:
        source: a scan, a cohort, or the path of either.
        scanner: a preset's name, a scanner's file, or a `Scanner`.
        out: for a scan, a `.nii`, `.nii.gz`, `.npy` or `.png` file. A cohort needs a folder.
        mask: the file of a scan's segmentation. It is resampled and written beside `out`, with
            the ending `_mask.nii.gz`.
        seed: together with the scan's content, it decides the noise.
        noise: whether to add the scanner's noise.
        force: whether to replace existing files.
        progress: whether to show a progress bar for a cohort.
        options: how to read the file, as for `read_scan`.

    Example:
        >>> low_field = simulate("flair.nii.gz", "64mT", "low.nii.gz")  # doctest: +SKIP
        >>> low_field.voxel_mm  # doctest: +SKIP
        (1.6, 1.6, 5.0)
    """
    scanner = (scanner if isinstance(scanner, Scanner) else Scanner(preset=str(scanner))).resolved()
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    noise_seed = seed if noise else None
    if not isinstance(source, Scan | Cohort) and Cohort.is_at(Path(source)):
        source = Cohort(source)
    if isinstance(source, Cohort):
        if mask is not None:
            raise InputError("A cohort brings its own segmentations. Leave out --mask.")
        if out is None or Path(out).resolve() == source.folder.resolve():
            raise InputError(f"{source.folder} is a cohort, so give another folder as --out.")
        listing = _list_simulated_scans(source, scanner, noise_seed)
        return build_cohort(listing, Path(out), force=force, progress=progress)

    inputs = [mask] if isinstance(source, Scan) or Path(source).is_dir() else [source, mask]
    check_output(out, force, IMAGE_SUFFIXES, inputs)
    mask_out = None if mask is None else _mask_path(out)
    check_output(mask_out, force, inputs=inputs)
    if isinstance(source, Scan):
        scan = source
    elif out is None and scanner.simulates_low_field and _is_nifti(Path(source)):
        scan = _read_magnitudes(Path(source))
    else:  # A written file records its source's fingerprint, which needs the source's k-space.
        scan = read_scan(source, **options)
    segmentation = None if mask is None else read_segmentation(mask, scan)
    with prefix_errors("The scan" if isinstance(source, Scan) else source):
        simulated, segmentation = _simulate_scan(scan, segmentation, scanner, noise_seed)

    if out is not None and Path(out).suffix.lower() == ".npy":
        write_npy(Path(out), simulated.image(), simulated.origins)
    elif out is not None:
        write_image(Path(out), simulated.image(), simulated)
    if mask_out is not None and segmentation is not None:
        write_nifti(mask_out, segmentation.clip(0)[:, None], replace(simulated, origins=()))
    return simulated


def _mask_path(out: PathLike | None) -> Path:
    if out is None:
        raise InputError("A mask is written beside the image. Give --out too.")
    stem = Path(Path(out).name.removesuffix(".gz")).stem
    return Path(out).with_name(f"{stem}_mask.nii.gz")


@dataclass(frozen=True, eq=False, repr=False)
class _MagnitudeScan(Scan):
    """A scan with blank k-space, for scanners that start from images. It saves two FFTs."""

    magnitudes: NDArray[np.float32] = field(kw_only=True)

    def image(self, slices: Sequence[int] | None = None) -> NDArray[np.float32]:
        return self.magnitudes if slices is None else self.magnitudes[list(slices)]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.magnitudes[self.slices // 2].tobytes()).hexdigest()[:24]


def _is_nifti(path: Path) -> bool:
    return path.is_file() and format_of(path) == "nifti"


def _read_magnitudes(path: Path) -> _MagnitudeScan:
    with naming_file_in_errors(path):
        volume = nifti.read_image(path, {}).in_slices()
        # From (rows, columns, slices, ...) to (slices, contrasts, frames, rows, columns).
        images = as_planes(volume.voxels.transpose(2, 3, 4, 0, 1))
        return _MagnitudeScan(
            kspace=np.broadcast_to(np.complex64(0), images[:, :, :, None].shape),
            acquired=lines_with_signal(images),
            affine=volume.affine,
            oriented=volume.oriented,
            simulated=True,
            format="nifti",
            origins=nifti.read_origins(path),
            magnitudes=np.abs(images),
        )


def _scanner_protocol(scan: Scan, scanner: Scanner) -> Protocol:
    """Return the full protocol that covers the scan's field of view on a scanner."""
    protocol = full_protocol([scan])
    if not is_full_scan(protocol, scan):
        raise InputError("it is undersampled. Give a fully sampled scan to simulate a scanner.")
    timing = PulseSequence().under(scanner.sequence)
    sequence = validate_settings(PulseSequence, typical_geometry([scan]) | timing, "its sequence")
    protocol = on_scanner(protocol, scanner, sequence)
    return with_shortest_times(protocol, protocol.timing())


def _simulate_scan(
    scan: Scan, segmentation: Segmentation | None, scanner: Scanner, seed: int | None
) -> tuple[Scan, Segmentation | None]:
    """Simulate every contrast and frame on the scanner's slices. A seed of None adds no noise."""
    protocol = _scanner_protocol(scan, scanner)
    all_lines = np.arange(protocol.matrix[1]) - protocol.matrix[1] // 2
    if scanner.empirical:  # Its images are finished, so nothing more is cut from their k-space.
        protocol = protocol.with_masks([all_lines])
    stack = scanner_stack(protocol, scan)
    # A prepared scan repeats a thick slice for each source slice in it, and one copy is enough.
    slice_indices = np.unique(stack.covering, return_index=True)[1].tolist()

    volumes = []
    for number, (contrast, frame) in enumerate(np.ndindex(scan.kspace.shape[1:3])):
        volume_protocol = protocol.model_copy(update={"contrasts": (contrast,), "frame": frame})
        prepared = prepare(scan, volume_protocol, seed=None if seed is None else seed + number)
        sampled_under = volume_protocol.without_noise() if seed is None else volume_protocol
        volume = _measure_kspace(prepared, slice_indices, sampled_under)
        if scanner.simulates_low_field:  # This brings it back to the source's units.
            volume *= _source_level(scan, contrast, frame)
        volumes.append(volume)
    kspace = np.stack(volumes, axis=1)

    affine = prepared.scan.affine
    if affine is not None:
        to_source_slices = np.diag([1, 1, stack.spacing_mm / stack.source_mm, 1])
        to_source_slices[2, 3] = stack.centres[0]
        affine = affine @ to_source_slices
    simulated = replace(
        prepared.scan,
        kspace=kspace.reshape(len(kspace), *scan.kspace.shape[1:3], *kspace.shape[2:]),
        acquired=np.isin(all_lines, protocol.masks[0]),
        affine=affine,
        contrasts=scan.contrasts,
        tissues={name: maps[slice_indices] for name, maps in prepared.scan.tissues.items()},
        simulated=True,
        origins=tuple(identities(scan)),
    )
    if segmentation is not None:
        segmentation = resample_segmentation(segmentation, stack, simulated.image_shape)
    return simulated, segmentation


def _measure_kspace(
    prepared: PreparedScan, indices: list[int], protocol: Protocol
) -> NDArray[np.complex64]:
    """Return zero-filled k-space (slices, coils, readout, lines) of one contrast and frame."""
    kspace = np.zeros((len(indices), prepared.scan.coils, *protocol.matrix), np.complex64)
    columns = protocol.masks[0] + protocol.matrix[1] // 2
    for start in range(0, len(indices), _SLICES_PER_BATCH):
        batch = slice(start, start + _SLICES_PER_BATCH)
        measurement, _ = measure_slices(prepared.slices(indices[batch]), protocol)
        kspace[batch, :, :, columns] = measurement.samples[:, 0, 0].cpu()
    return kspace


def _source_level(scan: Scan, contrast: int, frame: int) -> float:
    indices = np.unique(np.linspace(0, scan.slices - 1, _LEVEL_SLICES).round().astype(int))
    return tissue_level(scan.image(indices.tolist())[:, contrast, frame])


def _list_simulated_scans(cohort: Cohort, scanner: Scanner, seed: int | None) -> Listing:
    """List a cohort's scans for import. Each is simulated only when it is loaded."""
    note = f"The scans are simulated on the scanner '{scanner.name or 'unnamed'}'."
    return Listing(
        entries=[_make_entry(cohort, index, scanner, seed) for index in range(len(cohort))],
        notes=[*cohort.notes, note],
        conflicts=cohort.conflicts,
        inputs=[cohort.folder / "scans" / member.folder for member in cohort.members],
    )


def _make_entry(cohort: Cohort, index: int, scanner: Scanner, seed: int | None) -> Entry:
    member, scan = cohort.members[index], cohort.scan(index)
    with prefix_errors(f"{cohort.folder}: the scan from {member.source}"):
        protocol = _scanner_protocol(scan, scanner)
    stack = scanner_stack(protocol, scan)
    shape = protocol.matrix if scanner.simulates_low_field else scan.image_shape
    patient_labels, slice_labels = {}, {}
    for target, label in member.labels.items():
        if isinstance(label, list):
            slice_labels[target] = SliceLabels(resample_slice_labels(label, stack))
        else:
            patient_labels[target] = label
    return Entry(
        patient=member.patient,
        source=member.source,
        identity=["simulated", member.folder, member.scan.fingerprint, scanner.model_dump(), seed],
        load=lambda: _simulate_scan(cohort.scan(index), cohort.segmentation(index), scanner, seed),
        values=patient_labels,
        slice_labels=slice_labels,
        boxes=lambda _: resample_boxes(member, stack, shape),
    )
