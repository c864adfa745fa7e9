"""`scanner fit`: from a table of pairs to a scanner's file and a page that checks it."""

import math
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from scantrial.base.errors import InputError, suggest
from scantrial.base.files import PathLike, check_output, refuse_replacing_foreign, write_text
from scantrial.base.progress import Progress
from scantrial.protocol.scanner import Scanner
from scantrial.report.scanner_page import PAGE_MARK, Agreement, scanner_page
from scantrial.scanner_fit.estimation import Kind, fitted
from scantrial.scanner_fit.features import Features
from scantrial.scanner_fit.pairs import list_pairs, read_pair, refuse_shared_scans
from scantrial.scanner_fit.validation import agreement, compared

_MOST_FOLDS = 5


class ScannerFit(BaseModel):
    """`left_out` is false for a single patient, whose agreement is then with its own fit."""

    scanner: Scanner
    agreement: Agreement
    left_out: bool
    page: Path | None


def fit_scanner(
    pairs: PathLike,
    out: PathLike | None = None,
    *,
    kind: str = "empirical",
    base: str | None = None,
    force: bool = False,
    progress: bool = False,
) -> ScannerFit:
    """Fit a scanner to all the pairs, and check the method with each patient left out in turn.

    Args:
        pairs: a table of `patient`, `high_field`, `low_field`, and perhaps a `mask` of the brain.
        out: the `.toml` file to write. The page goes beside it, as `.html`.
        kind: "empirical", "physical", or "paper" for Arnold et al.'s fit, which keeps the contrast.
        base: a preset or file whose gradient limits and sequence the scanner takes.
    """
    known: dict[str, Kind] = {name: name for name in get_args(Kind)}
    if kind.lower() not in known:
        raise InputError(f"There is no kind of scanner '{kind}'. {suggest(kind, known)}")
    method, page = known[kind.lower()], None if out is None else Path(out).with_suffix(".html")
    check_output(out, force, (".toml",), inputs=[pairs, base])
    check_output(page, force, inputs=[pairs, base])
    if page is not None:
        refuse_replacing_foreign(page, PAGE_MARK)
    hardware = Scanner(preset=base).resolved()
    rows = list_pairs(Path(pairs))
    patients = list(dict.fromkeys(row.patient for row in rows))
    folds = min(len(patients), _MOST_FOLDS)
    exhibits = {}
    with Progress(len(rows) + 2 * (folds + 1), progress).showing() as bar:
        bar.begin(f"Registering {len(rows)} pairs")
        measured = []
        for row in rows:
            measured.append(Features(read_pair(row)))
            bar.advance()
        refuse_shared_scans(rows, [features.pair for features in measured])
        bar.begin("Fitting, with all patients and then with some left out")
        scanner = fitted(measured, method)
        for fold in range(folds):
            bar.advance(2)
            held = set(patients[fold::folds])
            others = [own for own in measured if own.pair.patient not in held]
            blind = fitted(others, method) if others else scanner
            for number, own in enumerate(measured):
                if own.pair.patient in held:
                    exhibits[number] = compared(own, blind, seed=1000 + number)
    shown = [exhibits[number] for number in range(len(rows))]
    facts = hardware.model_dump(
        include={"gradient_mt_m", "slew_t_m_s", "sequence"}, exclude_unset=True
    )
    facts |= {"seen": sorted({name for features in measured for name in features.pair.seen})}
    if scanner.contrast:
        facts["contrast_from"] = f"{len(rows)} pairs of scans"
    own_keys = (
        _as_physical(scanner) if method == "physical" else scanner.model_dump(exclude_unset=True)
    )
    found = ScannerFit(
        scanner=Scanner.model_validate(own_keys | facts),
        agreement=agreement(shown, [row.patient for row in rows]),
        left_out=folds > 1,
        page=page,
    )
    if out is not None and page is not None:
        write_text(page, scanner_page(found.scanner, found.agreement, found.left_out, shown))
        found.scanner.write(Path(out))
    return found


def _as_physical(scanner: Scanner) -> dict[str, object]:
    """White noise up to a cut-off is complex noise on the samples of a smaller matrix."""
    noise, voxel = scanner.empirical, scanner.voxel_mm
    assert noise is not None and voxel is not None
    pixel = noise.resolution_mm or voxel[:2]
    sd = noise.second_noise * math.sqrt(math.prod(voxel[:2]) / math.prod(pixel))
    sd = math.hypot(sd, 0 if noise.resolution_mm else noise.grain)
    kept = scanner.model_dump(include={"blur_mm", "contrast", "shading"})
    return kept | {"voxel_mm": (*pixel, voxel[2]), "snr": round(1 / max(sd, 1e-4), 2)}
