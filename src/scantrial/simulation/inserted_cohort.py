"""A cohort of lesion-free scans with inserted lesions, which a study reads like any other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.base.errors import InputError, format_list
from scantrial.base.files import PathLike, digest, expand_home, refuse_replacing_foreign
from scantrial.base.settings import validate_settings
from scantrial.base.tables import write_table
from scantrial.data.cohort import Cohort, Member
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.data.geometry import reorient_like
from scantrial.data.identity import identities
from scantrial.data.scan import Scan
from scantrial.data.targets import LESION, SHAM, Box, Segmentation, Value
from scantrial.data.virtual import LesionShape, read_lesion_shapes
from scantrial.protocol.compatibility import is_full_scan
from scantrial.protocol.protocol import full_protocol
from scantrial.simulation.insertion import Insertion, Lesion, insert_into_scan
from scantrial.simulation.lesion_sites import HostTissue, central_box, draw_sites

LESIONS_FILE = "insertions.csv"
_COLUMNS = ["patient", "scan", "slice", "row", "column", "diameter_mm", "contrast", "sham"]
_DISEASE = "disease"
_PATIENT_LESION_TARGETS = (_DISEASE, LESION, f"patient_{LESION}")
_MIN_SLICES = 3  # of a lesion-free part of a scan that has lesions elsewhere
_MARGIN_MM = 5  # of slices beside a real lesion, which may show it unmarked
_MAX_SCALING = 3  # of a real shape, up or down


def insert_lesions(
    cohort: Cohort | PathLike,
    out: PathLike,
    *,
    seed: int = 0,
    force: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Cohort:
    """Write a cohort with lesions inserted into another's lesion-free scans and slices.

    It has masks, the slice target `lesion` and the patient target `disease`. Its `insertions.csv`
    lists each lesion and sham. All that comes from one patient stays that patient's.

    Args:
        cohort: the scans, which need no labels.
        out: the new cohort's folder.
        seed: the same seed gives the same lesions.
        force: allow scans to be replaced, or a folder that holds other files.
        progress: show a progress bar.
        settings: the keys of a study's `[insertion]` table, such as `diameter_mm=(3, 10)`.

    Example:
        >>> insert_lesions("cohorts/healthy", "cohorts/small", contrast=0.5)  # doctest: +SKIP
    """
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    if settings.get("shapes") is not None:
        settings["shapes"] = str(settings["shapes"])
    insertion = validate_settings(Insertion, settings, "The lesions")
    cohort, folder = cohort if isinstance(cohort, Cohort) else Cohort(cohort), Path(out)
    if folder.resolve() == cohort.folder.resolve():
        raise InputError(f"{folder} is the cohort that is read. Give another folder as --out.")
    refuse_replacing_foreign(folder / LESIONS_FILE, ",".join(_COLUMNS) + "\n")
    listing, stacks = _list_scans(cohort, insertion, seed)
    inserted = build_cohort(listing, folder, force=force, progress=progress)
    rows = [row for member in inserted.members for row in stacks[member.source].rows(member)]
    write_table(folder / LESIONS_FILE, pd.DataFrame(rows, columns=_COLUMNS))
    return inserted


@dataclass(frozen=True)
class _Stack:
    """Some adjacent slices of a member, and what is inserted into them.

    Attributes:
        has_room: (slices,) where a lesion could have been put. The others are left unlabelled, as
            their anatomy alone would show that they have none.
    """

    member: int
    slices: slice
    has_room: NDArray[np.bool_]
    lesions: list[Lesion]

    @property
    def shams(self) -> list[Box]:
        return [central_box(site.mask, site.box) for site, _, is_sham in self.lesions if is_sham]

    def load(self, cohort: Cohort, contrast_scales: Sequence[float]) -> tuple[Scan, Segmentation]:
        scan = _crop(cohort.scan(self.member), self.slices)
        segmentation = np.zeros((scan.slices, 1, *scan.image_shape), np.int16)
        segmentation[~self.has_room] = -1
        for site in (lesion.site for lesion in self.lesions if not lesion.is_sham):
            segmentation[:, 0][site.box][site.mask] = 1
        scan = insert_into_scan(scan, self.lesions, contrast_scales)
        return replace(scan, origins=tuple(identities(cohort.members[self.member]))), segmentation

    def rows(self, member: Member) -> Iterator[tuple[object, ...]]:
        for site, contrast, is_sham in self.lesions:
            centre = np.add(ndimage.center_of_mass(site.fraction), [p.start for p in site.box])
            numbers = np.round([*centre, site.diameter_mm, contrast], 3).tolist()
            yield member.patient, member.visit, *numbers, int(is_sham)


def _list_scans(
    cohort: Cohort, insertion: Insertion, seed: int
) -> tuple[Listing, dict[str, _Stack]]:
    """Return the new cohort's scans, each of which is made when it is loaded, and their lesions."""
    shapes, stacks, host_count = _read_shapes(insertion), {}, 0
    listing = Listing(
        notes=[*cohort.notes, _describe(insertion)],
        conflicts=cohort.conflicts,
        inputs=[cohort.folder / "scans" / member.folder for member in cohort.members],
    )
    # Two copies with shams alone would be the same scan, so only the first copy can be healthy.
    healthy_share = min(insertion.healthy_share * insertion.copies, 1)
    for index, member in enumerate(cohort.members):
        try:
            hosts = _find_hosts(cohort, index, insertion)
        except InputError as error:
            listing.skip(member.source, str(error))
            continue
        for slices, host in hosts:
            host_count += 1
            is_healthy = int(host_count * healthy_share) > int((host_count - 1) * healthy_share)
            for copy in range(insertion.copies):
                key = digest(seed, member.scan.fingerprint, slices.start, copy)
                rng = np.random.default_rng(int(key, 16))
                lesions = _draw_lesions(host, insertion, shapes, is_healthy and not copy, rng)
                source = f"{member.source}, slices {slices.start} to {slices.stop - 1}"
                source += f", copy {copy + 1}" if copy else ""
                if not lesions:
                    listing.skip(source, "no lesion of this size fits. Give a smaller diameter.")
                    continue
                stacks[source] = _Stack(index, slices, host.has_room, lesions)
                listing.entries.append(_make_entry(cohort, source, stacks[source], insertion))
    return listing, stacks


def _read_shapes(insertion: Insertion) -> list[LesionShape]:
    if insertion.shapes is None:
        return []
    smallest, largest = insertion.diameter_mm
    diameters_mm = (smallest / _MAX_SCALING, largest * _MAX_SCALING)
    return read_lesion_shapes(expand_home(insertion.shapes), diameters_mm)


def _describe(insertion: Insertion) -> str:
    def span(low: float, high: float) -> str:
        return f"{low:g}" if low == high else f"{low:g} to {high:g}"

    return (
        f"The lesions are inserted, and not real. They are {span(*insertion.diameter_mm)} mm "
        f"across, have {'real' if insertion.shapes else 'generated'} shapes, and differ from their "
        f"tissue by {span(*np.multiply(insertion.contrast, 100))}% before partial volume. Slices "
        "with no room for one are not scored. Any real lesion that the source's labels do not mark "
        "counts as healthy tissue."
    )


def _find_hosts(cohort: Cohort, index: int, insertion: Insertion) -> list[tuple[slice, HostTissue]]:
    """Return each lesion-free run of a member's slices that has room, or raise if none has."""
    scan = cohort.scan(index)
    _check_scan(scan, insertion)
    assert scan.voxel_mm is not None
    spacing_mm = np.roll(scan.voxel_mm, 1)
    is_clear = _clear_slices(cohort, index, spacing_mm[0], bool(insertion.within))
    runs = [run for (run,) in ndimage.find_objects(ndimage.label(is_clear)[0])]
    runs = [run for run in runs if run.stop - run.start >= min(_MIN_SLICES, scan.slices)]
    if not runs:
        raise InputError(f"it has no {_MIN_SLICES} adjacent slices known to be free of lesions.")
    if insertion.within:
        segmentation = cohort.segmentation(index)
        if segmentation is None or not (tissue := np.isin(segmentation, insertion.within)).any():
            labels = format_list([str(label) for label in insertion.within])
            raise InputError(f"it has no mask with the label {labels} to insert into.")
        host = HostTissue(tissue[:, 0], tissue[:, 0], spacing_mm)
    elif "white" in scan.tissues:
        white = np.array(scan.tissues["white"], np.float32)
        host = HostTissue(white + scan.tissues.get("grey", 0) > 0.5, white > 0.9, spacing_mm)
    else:
        host = HostTissue.find(scan.image()[:, 0, 0], spacing_mm)
    if hosts := [(run, host.of_slices(run)) for run in runs if host.has_room[run].any()]:
        return hosts
    raise InputError(
        "its lesion-free slices have no deep, even tissue. Outline the tissue, and give `within`."
    )


def _check_scan(scan: Scan, insertion: Insertion) -> None:
    if scan.voxel_mm is None:
        raise InputError("it has no voxel size, so no lesion can be sized. Import it with one.")
    if scan.frames > 1:
        raise InputError("it is a cine, and an inserted lesion would not move. Give one frame.")
    if not is_full_scan(full_protocol([scan]), scan):
        raise InputError("it is undersampled. Give a fully sampled scan.")
    if (contrasts := scan.kspace.shape[1]) != len(insertion.contrast_scales):
        raise InputError(
            f"it has {contrasts} contrasts. Say how strongly each shows a lesion, with as many "
            "numbers in contrast_scales."
        )


def _clear_slices(
    cohort: Cohort, index: int, slice_mm: float, masks_are_tissue: bool
) -> NDArray[np.bool_]:
    """Return (slices,) which have no finding in or beside them. Without labels, all are clear."""
    member = cohort.members[index]
    slice_count = member.scan.shape[0]
    findings = [
        name
        for name, target in cohort.targets.items()
        if (target.kind, target.level) == ("binary", "slice")
        and not (masks_are_tissue and name == LESION)
    ]
    if not findings:
        labels = [member.labels.get(name) for name in _PATIENT_LESION_TARGETS]
        return np.full(slice_count, 1 not in labels)
    values = np.array([member.labels.get(name) or [None] * slice_count for name in findings], float)
    width = 1 + 2 * int(np.ceil(_MARGIN_MM / slice_mm))
    is_near_finding = ndimage.maximum_filter1d((values == 1).any(axis=0), width)
    return (values == 0).any(axis=0) & ~is_near_finding


def _draw_lesions(
    host: HostTissue,
    insertion: Insertion,
    shapes: Sequence[LesionShape],
    is_healthy: bool,
    rng: np.random.Generator,
) -> list[Lesion]:
    """Draw as many shams as lesions. Which site is which is decided last, so they are alike."""
    expected_count = insertion.lesions_per_cm * host.has_room.sum() * host.spacing_mm[0] / 10
    count = max(int(expected_count + rng.random()), 1)
    sites = draw_sites(host, rng.uniform(*insertion.diameter_mm, 2 * count).tolist(), shapes, rng)
    are_shams = (is_healthy | (rng.permutation(len(sites)) >= len(sites) / 2)).tolist()
    return [
        Lesion(site, 0 if is_sham else rng.uniform(*insertion.contrast), is_sham)
        for site, is_sham in zip(sites, are_shams, strict=True)
    ]


def _make_entry(cohort: Cohort, source: str, stack: _Stack, insertion: Insertion) -> Entry:
    member = cohort.members[stack.member]
    values: dict[str, Value] = {
        name: value
        for name, value in member.labels.items()
        if not isinstance(value, list) and name not in _PATIENT_LESION_TARGETS
    }
    lesions = [
        [str(site.box), site.fraction.tobytes().hex(), contrast, is_sham]
        for site, contrast, is_sham in stack.lesions
    ]
    content = [member.scan.model_dump(), str(stack.slices), stack.has_room.tolist(), lesions]
    return Entry(
        patient=member.patient,
        source=source,
        identity=["inserted", digest(content, insertion.contrast_scales)],
        load=partial(stack.load, cohort, insertion.contrast_scales),
        values=values | {_DISEASE: float(len(stack.shams) < len(stack.lesions))},
        slice_labels={LESION: SliceLabels()},
        boxes=lambda _: {SHAM: stack.shams},
    )


def _crop(scan: Scan, slices: slice) -> Scan:
    """Return some adjacent slices as a scan, in their place in the patient."""
    assert scan.affine is not None
    affine = scan.affine.copy()
    affine[:, 3] = scan.affine @ [0, 0, slices.start, 1]
    cropped = replace(
        scan,
        kspace=scan.kspace[slices],
        affine=affine,
        tissues={name: fractions[slices] for name, fractions in scan.tissues.items()},
    )
    if scan.file_affine is None or cropped.slices == scan.slices:
        return cropped
    one_value = np.broadcast_to(0, (*scan.image_shape, cropped.slices))
    return replace(cropped, file_affine=reorient_like(one_value, affine, scan.file_affine)[1])
