"""Turns a table of paired scans into a scanner's file and a page that checks it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from scantrial.base.errors import InputError, suggest
from scantrial.base.files import PathLike, check_output, refuse_replacing_foreign, write_text
from scantrial.base.progress import Progress
from scantrial.protocol.scanner import Scanner
from scantrial.report.scanner_fit import FitVerdict, PairComparison, ScannerFit
from scantrial.report.scanner_page import PAGE_MARK, render_scanner_page
from scantrial.scanner_fit.estimation import FitKind, estimate_scanner
from scantrial.scanner_fit.features import PairFeatures
from scantrial.scanner_fit.pairs import list_pairs, read_pair, refuse_shared_scans
from scantrial.scanner_fit.registration import import_simpleitk
from scantrial.scanner_fit.validation import compare_pair, summarise_agreement
from scantrial.scanner_fit.verdicts import check_fit, judge_pair, worst_verdict

_KINDS: dict[str, FitKind] = {kind: kind for kind in get_args(FitKind)}
_MAX_FOLDS = 5
_WORK_PER_FIT = 2  # on the progress bar, where registering a pair counts as 1
_FIRST_VALIDATION_SEED = 1000  # beyond the seeds of the noise that the fit itself sees


class PoorFit(InputError):
    """The fit was poor, so only its page was written. The result is its `fit`."""

    def __init__(self, fit: ScannerFit, out: Path) -> None:
        reasons = " ".join(check.reason for check in fit.checks if check.verdict == "poor")
        fate = "still holds an earlier fit" if out.exists() else "was not written"
        super().__init__(
            f"The fit is poor, so {out} {fate}. {reasons} {fit.page} shows each pair. To save "
            "the fit as it is, pass --keep-poor."
        )
        self.fit = fit


def fit_scanner(
    pairs: PathLike,
    out: PathLike | None = None,
    *,
    kind: str = "empirical",
    base: str | None = None,
    keep_poor: bool = False,
    force: bool = False,
    progress: bool = False,
) -> ScannerFit:
    """Fit a scanner to all the pairs, and check the method by cross-validation over patients.

    This needs the extra `scanner-fit`.

    Args:
        pairs: a table of `patient`, `high_field`, `low_field`, and perhaps a `mask` of the brain.
        out: the `.toml` file to write. The page of checks goes beside it, as `.html`.
        kind: "empirical" adds noise to images, and "physical" adds it to k-space. "paper" is
            Arnold et al.'s fit, which keeps the high-field contrast.
        base: a preset or file whose gradient limits and sequence the scanner takes.
        keep_poor: whether to write `out` even if the verdict is "poor".
        force: whether to replace the files of an earlier fit.
        progress: whether to show a progress bar.

    Raises:
        PoorFit: if the fit is poor, and so `out` was not written.

    Example:
        >>> fit = fit_scanner("pairs.csv", "mine.toml", base="64mT")  # doctest: +SKIP
        >>> fit.verdict, fit.scanner.blur_mm, fit.agreement.correlation  # doctest: +SKIP
    """
    import_simpleitk()  # A missing extra is reported before any scan is read.
    fit_kind = _KINDS.get(kind.lower())
    if fit_kind is None:
        raise InputError(f"There is no kind of scanner '{kind}'. {suggest(kind, _KINDS)}")
    page = None if out is None else Path(out).with_suffix(".html")
    check_output(out, force, (".toml",), inputs=[pairs, base])
    # A page with no scanner beside it is that of a poor fit, which the next try may replace.
    check_output(page, force=True, inputs=[pairs, base])
    if page is not None:
        refuse_replacing_foreign(page, PAGE_MARK)
    hardware = Scanner(preset=base).resolved()
    rows = list_pairs(Path(pairs))
    patients = list(dict.fromkeys(row.patient for row in rows))
    fold_count = min(len(patients), _MAX_FOLDS)
    folds = [set(patients[fold::fold_count]) for fold in range(fold_count)]

    with Progress(len(rows) + _WORK_PER_FIT * (fold_count + 1), progress).showing() as bar:
        bar.begin(f"Registering {len(rows)} pairs")
        pair_features = []
        for row in rows:
            pair_features.append(PairFeatures(read_pair(row)))
            bar.advance()
        refuse_shared_scans(rows, [features.pair for features in pair_features])
        bar.begin("Fitting the scanner and cross-validating it")
        scanner = estimate_scanner(pair_features, fit_kind)
        bar.advance(_WORK_PER_FIT)
        comparisons = _cross_validate(pair_features, folds, fit_kind, scanner, bar)

    verdicts = []
    for row, features, comparison in zip(rows, pair_features, comparisons, strict=True):
        pair, (_, spectrum_db) = features.pair, comparison.distances_db
        verdicts.append(
            judge_pair(row.row, pair.detail_match, pair.mirror_match, spectrum_db, fit_kind)
        )
    checks = check_fit(scanner, verdicts, left_out=fold_count > 1)
    verdict = worst_verdict(checks)
    fit = ScannerFit(
        scanner=_complete_scanner(scanner, fit_kind, hardware, pair_features, verdict),
        agreement=summarise_agreement(comparisons, [row.patient for row in rows]),
        left_out=fold_count > 1,
        verdict=verdict,
        checks=checks,
        pairs=verdicts,
        saved=out is not None and (keep_poor or verdict != "poor"),
        page=page,
    )
    if out is not None and page is not None:
        write_text(page, render_scanner_page(fit, comparisons))
        if not fit.saved:
            raise PoorFit(fit, Path(out))
        fit.scanner.write(Path(out))
    return fit


def _cross_validate(
    pairs: Sequence[PairFeatures],
    folds: Sequence[set[str]],
    kind: FitKind,
    full_fit: Scanner,
    bar: Progress,
) -> list[PairComparison]:
    """Compare each pair with a scanner that was fitted without its fold of patients.

    A single patient leaves nobody else to fit to, and is compared with `full_fit`.
    """
    comparisons = {}
    for held_out in folds:
        training = [features for features in pairs if features.pair.patient not in held_out]
        scanner = estimate_scanner(training, kind) if training else full_fit
        for index, features in enumerate(pairs):
            if features.pair.patient in held_out:
                comparisons[index] = compare_pair(features, scanner, _FIRST_VALIDATION_SEED + index)
        bar.advance(_WORK_PER_FIT)
    return [comparisons[index] for index in range(len(pairs))]


def _complete_scanner(
    scanner: Scanner,
    kind: FitKind,
    hardware: Scanner,
    pairs: Sequence[PairFeatures],
    verdict: FitVerdict,
) -> Scanner:
    """Add what images cannot tell: the gradient limits, the sequence and the scans' identities."""
    keys = _physical_keys(scanner) if kind == "physical" else scanner.model_dump(exclude_unset=True)
    keys |= hardware.model_dump(
        include={"gradient_mt_m", "slew_t_m_s", "sequence"}, exclude_unset=True
    )
    keys["seen"] = sorted({name for features in pairs for name in features.pair.identities})
    if scanner.contrast:
        keys["contrast_from"] = f"{len(pairs)} pairs of scans"
    if verdict != "good":  # A study's report quotes this, so the doubt stays with the scanner.
        keys["sources"] = f"Its fit to paired scans was judged {verdict}."
    return Scanner.model_validate(keys)


def _physical_keys(scanner: Scanner) -> dict[str, object]:
    """Restate an empirical scanner with white noise by its acquired voxel and its SNR.

    White noise up to a cut-off is complex noise on the samples of a smaller matrix. Its SD there is
    that before the cut-off, times sqrt(image's pixel area / acquired pixel area).
    """
    noise, voxel_mm = scanner.empirical, scanner.voxel_mm
    assert noise is not None and voxel_mm is not None
    acquired_mm = noise.resolution_mm or voxel_mm[:2]
    noise_sd = noise.second_noise * math.sqrt(math.prod(voxel_mm[:2]) / math.prod(acquired_mm))
    if noise.resolution_mm is None:  # With no cut-off between them, grain is more of the same.
        noise_sd = math.hypot(noise_sd, noise.grain)
    return scanner.model_dump(include={"blur_mm", "contrast", "shading"}) | {
        "voxel_mm": (*acquired_mm, voxel_mm[2]),
        "snr": round(1 / max(noise_sd, 1e-4), 2),
    }
