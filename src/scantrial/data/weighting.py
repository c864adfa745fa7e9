"""Telling a series' contrast, such as FLAIR or T1, from its description and its timing."""

import re
from collections.abc import Mapping, Sequence

LOCALISER = "localiser"
STRUCTURAL = ("flair", "t2", "t1ce", "t1", "pd", "stir")  # in the order in which they are preferred
# The first pattern that fits a description names it. Words are in lower case, between spaces.
_PATTERNS = {
    LOCALISER: r"locali[sz]er|scout|survey|smartbrain|\b(loc|cal|calibration|3 ?pl(ane)?)\b",
    "adc": r"\b[de]?adc\b|apparent diff",
    "dwi": r"dwi|dti|diff|\btrace",
    "fieldmap": r"field ?ma[pg]|b[01] ?map",
    "bold": r"bold|fmri",
    "perfusion": r"perf|asl\b|\b(dsc|dce|pwi)\b",
    "angio": r"\b(tof|mra|mrv)\b|angio",
    "cine": r"cine",
    "lge": r"\b(lge|psir|mde)\b",
    "t2star": r"swi|swan|t2 ?(\*|star)|\bhemo\b",
    "t1": r"t1|mp ?2?rage|bravo|spgr",
    "flair": r"flair|dark ?fluid",
    "stir": r"stir|tirm",
    "t2": r"t2",
    "pd": r"\bpdw?\b|proton",
}
WEIGHTINGS = (*_PATTERNS, "t1ce")
_BEFORE_CONTRAST = re.compile(r"\b(pre(?!p)|(non?|wo|w o|without|ohne|nativ\w*)\b)|\s-c\b")
_AFTER_CONTRAST = re.compile(r"post|gad|contrast|\+ ?c\b|c ?\+|t1 ?w?(c|ce|gd)\b|\b(gd|ce|km)\b")


def name_weighting(
    description: str, settings: Mapping[str, float], has_contrast_agent: bool = False
) -> str:
    """Return one of `WEIGHTINGS`, or nothing if neither description nor timing tells.

    Args:
        description: the series' name, as the operator's protocol has it.
        settings: `tr_ms`, `te_ms` and `ti_ms`, as far as they are known.
        has_contrast_agent: whether the header names one.
    """
    words = re.sub(r"[^a-z0-9+*-]+|(?<=\w)-(?=\w)", " ", description.casefold())
    named = next((name for name, pattern in _PATTERNS.items() if re.search(pattern, words)), "")
    timed = _name_timing(*(settings.get(key, 0) for key in ("tr_ms", "te_ms", "ti_ms")))
    # Siemens calls its FLAIR "t2_tirm".
    weighting = timed if not named or (timed == "flair" and named in ("t2", "stir")) else named
    is_enhanced = has_contrast_agent or _AFTER_CONTRAST.search(words)
    if weighting == "t1" and is_enhanced and not _BEFORE_CONTRAST.search(words):
        return "t1ce"
    return weighting


def matches_choice(choice: str, weighting: str, number: str, texts: Sequence[str]) -> bool:
    """Return whether a user means this series by a contrast's name, a number or some words.

    Args:
        choice: what the user typed. "t2" means that contrast, and so not "T2 FLAIR".
        weighting: the series' own, if it is known.
        number: its series number.
        texts: its description, and the names of its protocol and sequence.
    """
    typed = _normalise(choice)
    if typed.isdigit():
        return typed == number or typed in map(_normalise, texts)
    if typed in WEIGHTINGS and weighting:
        return typed == weighting
    return bool(typed) and any(typed in _normalise(text) for text in texts)


def _normalise(text: str) -> str:
    return " ".join(text.casefold().replace("_", " ").split())


def _name_timing(tr_ms: float, te_ms: float, ti_ms: float) -> str:
    if not (tr_ms and te_ms):
        return ""
    if ti_ms >= 1500 and te_ms >= 60:
        return "flair"
    if 100 <= ti_ms <= 300 and tr_ms >= 1500:
        return "stir"
    if te_ms <= 30 and (tr_ms <= 900 or 400 <= ti_ms < 1500):
        return "t1"
    if tr_ms >= 1500 and ti_ms < 100:
        return "t2" if te_ms >= 60 else "pd"
    return ""
