"""Raters' names: what stands for one in a path, and which two might be the same person."""

import re
import unicodedata

from scantrial.base.files import digest
from scantrial.base.tables import fold_case

_TITLES = {"dr", "doctor", "prof", "professor", "mr", "mrs", "ms", "mx", "md", "phd"}


def rater_id(name: str) -> str:
    """Return what stands for a name in paths. Letter case and spacing do not change it."""
    return digest(fold_case(name).split())


def are_alike(name: str, other: str) -> bool:
    """Whether two names might be one person's, so that it is worth asking.

    They are if they differ only in case, accents, punctuation, titles or the order of words, or if
    one is a part or the initials of the other.

    >>> are_alike("Dr. Chen", "Wei Chen"), are_alike("J.S.", "js"), are_alike("r1", "r2")
    (True, True, False)
    """
    fewer, more = sorted((_split_words(name), _split_words(other)), key=len)
    if not fewer:
        return rater_id(name) == rater_id(other)
    initials = "".join(word[0] for word in more)
    return set(fewer) <= set(more) or "".join(fewer) in ("".join(more), initials)


def _split_words(name: str) -> list[str]:
    decomposed = unicodedata.normalize("NFKD", fold_case(name))
    words = re.findall(r"[^\W_]+", "".join(c for c in decomposed if not unicodedata.combining(c)))
    # "MS" or "DR" alone is somebody's initials.
    return [word for word in words if word not in _TITLES] or words
