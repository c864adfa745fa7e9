"""Judges each pair, and the whole fit, as good, doubtful or poor.

Spectra and histograms cannot do this alone: noise can be tuned to match them even when the pairs
are of different people, and regression then finds a flat contrast curve that erases lesions.
"""

from collections.abc import Iterable, Sequence

from scantrial.base.errors import format_list
from scantrial.protocol.scanner import CONTRAST_KNOTS, Scanner
from scantrial.report.scanner_fit import FIT_VERDICTS, FitCheck, FitVerdict, PairVerdict
from scantrial.scanner_fit.estimation import FitKind

# The correlation of fine detail. In four patients' FLAIR scans at 55 mT and 3 T, it is at least
# 0.45 within a patient, and at most 0.20 between patients.
_POOR_MATCH, _GOOD_MATCH = 0.25, 0.35
# The mirror image's correlation as a fraction of that. Different virtual patients, whose brains are
# much alike, give 0.88 or more, and true pairs at most 0.83.
_POOR_MIRROR, _GOOD_MIRROR = 0.9, 0.85
_CERTAIN_MATCH = 0.8  # needs no control, so that a symmetric phantom can pass
_POOR_SPECTRUM_DB, _GOOD_SPECTRUM_DB = 6, 3  # a factor of four in power, and of two
_LESION_INTENSITY = 1.5  # times the tissue level, at high field
_POOR_CONTRAST, _GOOD_CONTRAST = 0.1, 0.25  # the fraction of that lesion's contrast that is kept
_MAX_FAULTY_FRACTION = 0.2  # of the pairs


def worst_verdict(checks: Iterable[FitCheck]) -> FitVerdict:
    return min((check.verdict for check in checks), key=FIT_VERDICTS.index)


def judge_pair(
    row: int, detail_match: float, mirror_match: float, spectrum_db: float, kind: FitKind
) -> PairVerdict:
    """Return a pair's verdict. The figures are those of `PairVerdict`."""
    checks = [  # The figures are judged as they are shown, so that none contradicts its rule.
        _check_anatomy(round(detail_match, 2), round(mirror_match, 2)),
        _check_spectrum(round(spectrum_db, 1), kind),
    ]
    return PairVerdict(
        row=row,
        verdict=worst_verdict(checks),
        detail_match=detail_match,
        mirror_match=mirror_match,
        spectrum_db=spectrum_db,
        checks=checks,
    )


def check_fit(scanner: Scanner, pairs: Sequence[PairVerdict], left_out: bool) -> list[FitCheck]:
    """Return the checks of the whole fit, whose verdict is the worst of theirs.

    Args:
        left_out: whether each pair was judged by a fit that had not seen its patient.
    """
    checks = [_check_pairs(pairs)]
    if scanner.contrast:
        checks.append(_check_contrast(scanner.contrast))
    verdict: FitVerdict = "good"
    reason = "Each pair was compared with a fit that had not seen its patient."
    if not left_out:
        verdict = "doubtful"
        reason = "There is only one patient, so the fit was not checked on anyone else. Add more."
    return [*checks, FitCheck(name="Other patients", verdict=verdict, reason=reason)]


def _check_anatomy(match: float, mirror_match: float) -> FitCheck:
    verdict: FitVerdict
    figure = f"The two scans' fine detail correlates by {match:.2f}"
    advice = "Check that they are of one patient, have one weighting, and line up"
    needs_control = match < _CERTAIN_MATCH
    if match < _POOR_MATCH:
        verdict, reason = "poor", f"{figure}, which is under {_POOR_MATCH}. {advice}."
    elif needs_control and mirror_match > _GOOD_MIRROR * match:
        verdict, limit = "doubtful", _GOOD_MIRROR
        if mirror_match > _POOR_MIRROR * match:
            verdict, limit = "poor", _POOR_MIRROR
        reason = (
            f"{figure}, and by {mirror_match:.2f} with one of them mirrored. That is over "
            f"{limit:.0%} as much, as between strangers. {advice}. Left and right may be "
            "swapped."
        )
    elif match < _GOOD_MATCH:
        verdict, reason = "doubtful", f"{figure}, which is under {_GOOD_MATCH}. {advice}."
    else:
        verdict, reason = "good", f"{figure}, and by {mirror_match:.2f} with one of them mirrored."
    return FitCheck(name="Same anatomy", verdict=verdict, reason=reason)


def _check_spectrum(distance_db: float, kind: FitKind) -> FitCheck:
    verdict: FitVerdict = "doubtful"
    limit = f"over {_GOOD_SPECTRUM_DB} dB"
    advice = " Check that all low-field scans have one protocol."
    if distance_db <= _GOOD_SPECTRUM_DB:
        verdict, limit, advice = "good", f"within {_GOOD_SPECTRUM_DB} dB", ""
    elif kind == "paper":
        advice = " The kind 'paper' does not aim to match it, and 'empirical' does."
    elif distance_db > _POOR_SPECTRUM_DB:
        verdict, limit = "poor", f"over {_POOR_SPECTRUM_DB} dB"
    reason = (
        f"The simulation's power spectrum is {distance_db:.1f} dB from the real one, which is "
        f"{limit}.{advice}"
    )
    return FitCheck(name="Noise and sharpness", verdict=verdict, reason=reason)


def _check_pairs(pairs: Sequence[PairVerdict]) -> FitCheck:
    rows = {name: [pair.row for pair in pairs if pair.verdict == name] for name in FIT_VERDICTS}
    max_faulty = _MAX_FAULTY_FRACTION * len(pairs)
    verdict: FitVerdict = "good"
    if len(rows["poor"]) > max_faulty:
        verdict = "poor"
    elif rows["poor"] or len(rows["doubtful"]) > max_faulty:
        verdict = "doubtful"
    counts = [
        f"{len(rows[name])} {name}" + (f" ({_name_rows(rows[name])})" if name != "good" else "")
        for name in FIT_VERDICTS
        if rows[name]
    ]
    rule = {
        "poor": f" Over {_MAX_FAULTY_FRACTION:.0%} are poor. Correct or remove those rows.",
        "doubtful": (
            f" A good fit has no poor pair, and at most {_MAX_FAULTY_FRACTION:.0%} doubtful ones."
        ),
    }
    noun = "pair" if len(pairs) == 1 else "pairs"
    reason = f"Of {len(pairs)} {noun}: {', '.join(counts)}.{rule.get(verdict, '')}"
    return FitCheck(name="Pairs", verdict=verdict, reason=reason)


def _name_rows(rows: Sequence[int]) -> str:
    return f"{'row' if len(rows) == 1 else 'rows'} {format_list([str(row) for row in rows])}"


def _check_contrast(curve: Sequence[float]) -> FitCheck:
    tissue, lesion = (curve[CONTRAST_KNOTS.index(level)] for level in (1, _LESION_INTENSITY))
    kept = round((lesion / tissue - 1) / (_LESION_INTENSITY - 1), 2) if tissue else 0
    reason = (
        f"A lesion that is {_LESION_INTENSITY - 1:.0%} brighter than tissue at high field keeps "
        f"{kept:.0%} of its contrast."
    )
    verdict: FitVerdict = "good"
    if kept < _POOR_CONTRAST:
        verdict = "poor"
        reason += f" Under {_POOR_CONTRAST:.0%}, the simulation erases lesions."
    elif kept < _GOOD_CONTRAST:
        verdict = "doubtful"
        reason += f" That is under {_GOOD_CONTRAST:.0%}."
    if verdict != "good":
        reason += " Mismatched pairs cause this. Check whether the real scans show their lesions."
    return FitCheck(name="Lesion contrast", verdict=verdict, reason=reason)
