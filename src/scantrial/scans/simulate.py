"""`simulate`: a file or a cohort as another scanner would have shown it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

import numpy as np
import torch

from scantrial.base.errors import InputError, about
from scantrial.base.files import PathLike, check_output
from scantrial.base.settings import validated
from scantrial.data.building import build_cohort
from scantrial.data.cohort import Cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.data.formats import format_of, nifti, read_scan, read_segmentation, reading
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.writing import write_nifti, write_npy
from scantrial.data.identity import identities
from scantrial.data.scan import Scan, lines_with_signal
from scantrial.data.targets import Segmentation
from scantrial.physics.noise import tissue_level
from scantrial.protocol.compatibility import is_full_scan
from scantrial.protocol.protocol import Protocol, full_protocol, on_scanner, with_shortest_times
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.sequence import PulseSequence
from scantrial.report.images import IMAGE_SUFFIXES, write_image
from scantrial.scans.label_resampling import carried_boxes, carried_outlines, carried_values
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.image_formation import typical_geometry
from scantrial.simulation.low_field import scanner_stack
from scantrial.simulation.preparation import prepare

_BATCH = 16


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
    """A full scan, or a whole cohort, on a scanner's voxels and with its contrast and noise.

    Args:
        scanner: a preset's name, a scanner's file, or a `Scanner`.
        out: for a scan, a `.nii`, `.nii.gz`, `.npy` or `.png` file; for a cohort, a folder.
        mask: a file's outlines. They are written beside `out`, with `_mask.nii.gz` as the ending.
        seed: the noise comes from this and from the scan's content.
    """
    scanner = (scanner if isinstance(scanner, Scanner) else Scanner(preset=str(scanner))).resolved()
    if seed < 0:
        raise InputError("The seed is negative. Give 0 or more.")
    draws = seed if noise else None
    if isinstance(source, Cohort) or (not isinstance(source, Scan) and Cohort.is_at(Path(source))):
        cohort = source if isinstance(source, Cohort) else Cohort(source)
        if out is None or mask is not None or Path(out).resolve() == cohort.folder.resolve():
            raise InputError("A cohort brings its own masks, and needs another folder as --out.")
        entries = [_entry(cohort, index, scanner, draws) for index in range(len(cohort))]
        note = f"The scans are simulated on the scanner '{scanner.name or 'unnamed'}'."
        found = Listing(entries, notes=[*cohort.notes, note], conflicts=cohort.conflicts)
        found.inputs = [cohort.folder / "scans" / member.folder for member in cohort.members]
        return build_cohort(found, Path(out), force=force, progress=progress)

    inputs = [mask] if isinstance(source, Scan) or Path(source).is_dir() else [source, mask]
    check_output(out, force, IMAGE_SUFFIXES, inputs)
    mask_out = None
    if mask is not None:
        if out is None:
            raise InputError("A mask is written beside the image. Give --out too.")
        stem = Path(Path(out).name.removesuffix(".gz")).stem
        mask_out = Path(out).with_name(f"{stem}_mask.nii.gz")
        check_output(mask_out, force, inputs=inputs)
    if isinstance(source, Scan):
        scan = source
    elif out is None:
        scan = _read(Path(source), scanner, options)
    else:  # the file will record its source's fingerprint, which needs the source's k-space
        scan = read_scan(source, **options)
    outlines = None if mask is None else read_segmentation(mask, scan)
    with about("The scan" if isinstance(source, Scan) else source):
        made, outlines = _simulated(scan, outlines, scanner, draws)
    if out is not None and Path(out).suffix.lower() == ".npy":
        write_npy(Path(out), made.image(), made.origins)
    elif out is not None:
        write_image(Path(out), made.image(), made)
    if mask_out is not None and outlines is not None:
        write_nifti(mask_out, outlines.clip(0)[:, None], replace(made, origins=()))
    return made


@dataclass(frozen=True, eq=False)
class _Picture(Scan):
    """An image file that a scanner will remake. Its k-space would never be read, so it is blank."""

    magnitudes: np.ndarray = field(kw_only=True)

    def image(self, slices: Sequence[int] | None = None) -> np.ndarray:
        return self.magnitudes if slices is None else self.magnitudes[list(slices)]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.magnitudes[self.slices // 2].tobytes()).hexdigest()[:24]


def _read(path: Path, scanner: Scanner, options: ReadOptions) -> Scan:
    if not (scanner.remakes_images and path.is_file() and format_of(path) == "nifti"):
        return read_scan(path, **options)
    with reading(path):
        volume, affine, _ = nifti.read_volume(path)
        single = np.complex64 if np.iscomplexobj(volume) else np.float32
        images = torch.from_numpy(
            np.array(volume.transpose(2, 3, 0, 1)[:, None], single, order="C")
        )
        blank = np.broadcast_to(np.complex64(0), images[:, :, :, None].shape)
        lines, magnitudes = lines_with_signal(images), images.abs().numpy()
        origins = nifti.read_origins(path)
        return _Picture(
            blank,
            lines,
            affine,
            simulated=True,
            format="nifti",
            origins=origins,
            magnitudes=magnitudes,
        )


def _protocol(scan: Scan, scanner: Scanner) -> Protocol:
    """Return the full protocol of the scan's own geometry on a scanner."""
    protocol = full_protocol([scan])
    if not is_full_scan(protocol, scan):
        raise InputError("it is undersampled, and a scanner is simulated from a full scan.")
    timing = PulseSequence().under(scanner.sequence)
    sequence = validated(PulseSequence, typical_geometry([scan]) | timing, "it")
    protocol = on_scanner(protocol, scanner, sequence)
    return with_shortest_times(protocol, protocol.timing())


def _simulated(
    scan: Scan, outlines: Segmentation | None, scanner: Scanner, seed: int | None
) -> tuple[Scan, Segmentation | None]:
    whole = _protocol(scan, scanner)
    if scanner.empirical:  # Its images are finished: nothing more is cut from them.
        whole = whole.with_masks([np.arange(whole.matrix[1]) - whole.matrix[1] // 2])
    stack = scanner_stack(whole, scan)
    firsts = np.unique(stack.covering, return_index=True)[1].tolist()
    columns, volumes = whole.masks[0] + whole.matrix[1] // 2, []
    for number, (contrast, frame) in enumerate(np.ndindex(scan.kspace.shape[1:3])):
        protocol = whole.model_copy(update={"contrasts": (contrast,), "frame": frame})
        prepared = prepare(scan, protocol, seed=None if seed is None else seed + number)
        made = prepared.scan
        kspace = np.zeros((len(firsts), made.coils, *whole.matrix), np.complex64)
        for start in range(0, len(firsts), _BATCH):
            measurement, _ = measure_slices(
                prepared.slices(firsts[start : start + _BATCH]), protocol
            )
            kspace[start : start + _BATCH, :, :, columns] = measurement.samples[:, 0, 0].cpu()
        if scanner.remakes_images:  # This brings it back to the source's units.
            indices = np.unique(np.linspace(0, scan.slices - 1, 5).round().astype(int)).tolist()
            kspace *= tissue_level(scan.image(indices)[:, contrast, frame])
        volumes.append(kspace)

    affine = made.affine
    if affine is not None:
        along = np.diag([1, 1, stack.spacing_mm / stack.source_mm, 1])
        along[2, 3] = stack.centres[0]
        affine = affine @ along
    result = replace(
        made,
        kspace=np.stack(volumes, axis=1).reshape(
            len(firsts), *scan.kspace.shape[1:3], *kspace.shape[1:]
        ),
        acquired=np.isin(np.arange(whole.matrix[1]), columns),
        affine=affine,
        contrasts=scan.contrasts,
        tissues={name: share[firsts] for name, share in made.tissues.items()},
        simulated=True,
        origins=tuple(identities(scan)),
    )
    return result, None if outlines is None else carried_outlines(
        outlines, stack, result.image_shape
    )


def _entry(cohort: Cohort, index: int, scanner: Scanner, seed: int | None) -> Entry:
    member, scan = cohort.members[index], cohort.scan(index)
    with about(f"{cohort.folder}: the scan from {member.source}"):
        protocol = _protocol(scan, scanner)
    stack = scanner_stack(protocol, scan)
    shape = protocol.matrix if scanner.remakes_images else scan.image_shape
    lists = {name: own for name, own in member.labels.items() if isinstance(own, list)}
    return Entry(
        member.patient,
        member.source,
        ["simulated", member.folder, member.scan.fingerprint, scanner.model_dump(), seed],
        lambda: _simulated(cohort.scan(index), cohort.segmentation(index), scanner, seed),
        {name: own for name, own in member.labels.items() if not isinstance(own, list)},
        {name: SliceLabels(carried_values(own, stack)) for name, own in lists.items()},
        boxes=lambda _: carried_boxes(member, stack, shape),
    )
