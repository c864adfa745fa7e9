"""Gives verdicts on files, folders and cohorts. This is `scantrial quality score`."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Unpack

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import PathLike, check_output
from scantrial.base.progress import Progress
from scantrial.data.cohort import Cohort, printable
from scantrial.data.formats import SUFFIXES, read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan
from scantrial.quality.model import QualityModel
from scantrial.report.quality import QualityReport, ScoredFile, UnreadableFile


class ScanSource(NamedTuple):
    """A scan that has not been read yet: its name in a report, and the function that reads it."""

    name: str
    read: Callable[[], Scan]
    is_scan: bool = True  # and not a file that was passed over


def score_quality(
    sources: PathLike | Sequence[PathLike],
    *,
    model: PathLike | None = None,
    ruler: PathLike | None = None,
    out: PathLike | None = None,
    pictures: bool = True,
    force: bool = False,
    progress: bool = False,
    **options: Unpack[ReadOptions],
) -> QualityReport:
    """Assess every scan in some files, folders or cohorts. One that cannot be read is listed.

    Args:
        sources: one path or several.
        model: a folder from `train_quality`. By default, the shipped model is used.
        ruler: a folder from `make_ruler`. By default, the model uses its own ruler.
        out: a `.html` page to write or, for one scan, a `.png` of its two plots.
        pictures: whether the page shows each scan's worst slice.
        force: whether to replace `out` if it exists.
        progress: whether to show a progress bar.
        options: how to read the files, as for `read_scan`.

    Example:
        >>> report = score_quality("scan.nii.gz", out="quality.html")
        >>> [(scan.file, scan.verdict) for scan in report.scans]
        [('scan.nii.gz', 'pass')]
    """
    check_output(out, force, (".html", ".png"))
    gate = QualityModel.load(model, ruler)
    paths = [sources] if isinstance(sources, str | os.PathLike) else sources
    scans = list(_find_sources(paths, options))
    if not scans:
        raise InputError("There is nothing to score. Give a scan's file, a folder or a cohort.")
    writes_png = str(out).lower().endswith(".png")
    scan_count = sum(source.is_scan for source in scans)
    if writes_png and scan_count > 1:
        raise InputError(
            f"{out} can show only one scan, and there are {scan_count}. Give a name that ends in "
            ".html to get a page of them all."
        )

    if out is not None:
        from scantrial.report import quality_page  # Importing matplotlib takes longer than scoring.

    worst_slices = {}
    report = QualityReport(scans=[], unread=[], basis=_describe_basis(gate))
    with Progress(len(scans), progress).showing() as bar:
        for source in scans:
            try:
                scan = source.read()
                with prefix_errors(source.name):
                    report.scans.append(ScoredFile(file=source.name, **dict(gate.assess(scan))))
                if out is not None and pictures and not writes_png:
                    scored = report.scans[-1]
                    worst_slices[scored.file] = quality_page.draw_worst_slice(scan, scored)
            except InputError as error:
                report.unread.append(UnreadableFile(file=source.name, error=printable(str(error))))
            bar.advance()
    if not report.scans:
        raise InputError(report.unread[0].error)

    if out is not None:
        if writes_png:
            quality_page.write_quality_plots(Path(out), report.scans[0])
        else:
            quality_page.write_quality_page(Path(out), report, worst_slices)
    return report


def find_scans(paths: Sequence[PathLike], options: ReadOptions) -> Iterator[ScanSource]:
    """List the scans in some files, folders or cohorts, without reading them.

    In a folder, masks and other files are passed over, and a DICOM series is one scan.

    Args:
        paths: the files, folders or cohorts.
        options: how to read the files, as for `read_scan`.
    """
    return (source for source in _find_sources(paths, options) if source.is_scan)


def _find_sources(paths: Sequence[PathLike], options: ReadOptions) -> Iterator[ScanSource]:
    """List the scans, and then each folder's other files, which raise the reason when read."""
    for path in map(Path, paths):
        if Cohort.is_at(path):
            cohort = Cohort(path)
            for index, member in enumerate(cohort.members):
                visit = f", visit {member.visit}" if member.visit else ""
                yield ScanSource(
                    printable(f"{path}, {member.patient}{visit}"), partial(cohort.scan, index)
                )
        elif path.is_dir() and not options.get("part"):
            yield from _find_scans_in_folder(path, options)
        else:
            yield ScanSource(printable(str(path)), partial(read_scan, path, **options))


def _find_scans_in_folder(folder: Path, options: ReadOptions) -> Iterator[ScanSource]:
    from scantrial.data.layouts.folder import list_each_scan  # It imports pandas, which is slow.

    def refuse(name: str, reason: str) -> Scan:
        raise InputError(f"{name}: {reason}")

    def load_scan_only(load: Callable[[], tuple[Scan, object]]) -> Scan:
        return load()[0]

    listing = list_each_scan(folder, options)
    if not listing.entries and not listing.skipped:
        raise InputError(
            f"{folder} holds no scan. Give a folder with files that end in {', '.join(SUFFIXES)}."
        )

    def name_of(source: str) -> str:
        # The folder itself may be the scan, as a DICOM series is.
        is_folder = source.startswith(".,")
        return printable(f"{folder}{source[1:]}" if is_folder else str(folder / source))

    for entry in listing.entries:
        yield ScanSource(name_of(entry.source), partial(load_scan_only, entry.load))
    for file in listing.skipped:
        name = name_of(file.source)
        yield ScanSource(name, partial(refuse, name, file.reason), is_scan=False)


def _describe_basis(gate: QualityModel) -> str:
    origin = "chosen by a person" if gate.ruler.chosen else "a default that nobody chose"
    return f"{gate.card.basis} The least acceptable level, {gate.ruler.pass_level}, is {origin}."
