"""`quality score`: verdicts on files and folders."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from scantrial.base.errors import InputError, about
from scantrial.base.files import PathLike, check_output
from scantrial.base.progress import Progress
from scantrial.data.formats.options import ReadOptions
from scantrial.quality.model import QualityModel
from scantrial.quality.sources import scans_in
from scantrial.report.quality import QualityReport, ScoredFile, Unread


def score_quality(
    sources: PathLike | Sequence[PathLike],
    *,
    model: PathLike | None = None,
    ruler: PathLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    progress: bool = False,
    **options: Unpack[ReadOptions],
) -> QualityReport:
    """Assess every scan in these files, folders or cohorts. One that cannot be read is listed.

    Args:
        model, ruler: their folders. By default, the shipped model, and the model's own ruler.
        out: a `.html` page to write, or for one scan a `.png` of its two plots.
    """
    check_output(out, force, (".html", ".png"))
    gate = QualityModel.load(model, ruler)
    found = list(
        scans_in([sources] if isinstance(sources, str | os.PathLike) else sources, options)
    )
    as_picture = str(out).lower().endswith(".png")
    if as_picture and len(found) > 1:
        raise InputError(f"{out} can show one scan, and there are {len(found)}. End it in .html.")
    mark = "chosen by a person" if gate.ruler.chosen else "a default that nobody chose"
    basis = f"{gate.card.basis} The least acceptable level, {gate.ruler.pass_level}, is {mark}."
    report = QualityReport(scans=[], unread=[], basis=basis)
    with Progress(len(found), progress).showing() as bar:
        for source in found:
            try:
                scan = source.read()
                with about(source.name):
                    report.scans.append(ScoredFile(file=source.name, **dict(gate.assess(scan))))
            except InputError as error:
                report.unread.append(Unread(file=source.name, error=str(error)))
            bar.advance()
    if not report.scans:
        raise InputError(report.unread[0].error if found else "Give a scan's file, or a folder.")
    if out is not None:
        from scantrial.report import quality_page  # matplotlib takes longer than scoring does

        if as_picture:
            quality_page.write_quality_plots(Path(out), report.scans[0])
        else:
            quality_page.write_quality_page(Path(out), report)
    return report
