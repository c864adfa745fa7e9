"""Keeps a patient's details out of the server's results, messages and log."""

import logging
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from scantrial.base.errors import InputError
from scantrial.data.formats.mrd import make_printable

_MAX_NAME_LENGTH = 80
_MAX_IDENTIFIERS_LENGTH = 4096
_DATE_OR_LONG_NUMBER = r"\d(?:[./-]?\d){5,}"
_ALPHANUMERIC = r"[^\W_]"
_log = logging.getLogger(__name__)


def remove_identifiers(name: str, identifiers: Iterable[str]) -> str:
    """Return a name that an operator typed, without identifiers, dates or long numbers."""
    # Both texts come from a client, so they are cut before the search.
    name = make_printable(name[: 4 * _MAX_NAME_LENGTH])
    identifying_text = " ".join(identifiers)[:_MAX_IDENTIFIERS_LENGTH]
    words = set(re.findall(_ALPHANUMERIC + "{2,}", identifying_text))
    patterns = [_DATE_OR_LONG_NUMBER]
    for word in sorted(words, key=len, reverse=True):
        if len(word) > 3:
            patterns.append(re.escape(word))
        else:  # A short word may be part of any other, so it counts only where it stands alone.
            patterns.append(f"(?<!{_ALPHANUMERIC}){re.escape(word)}(?!{_ALPHANUMERIC})")
    return re.sub("|".join(patterns), "…", name, flags=re.IGNORECASE)[:_MAX_NAME_LENGTH].strip()


@contextmanager
def redact_parser_errors(subject: str) -> Iterator[None]:
    """Turn a parser's error, which may quote a patient's name, into one that gives its type alone.

    Args:
        subject: what is being read, as the start of a sentence.
    """
    try:
        with np.errstate(all="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{subject} cannot be read ({type(error).__name__}).") from None


def log_unexpected_error(error: BaseException) -> None:
    """Log an error's type and where it arose. Its text may quote a header or a path."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    locations = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    _log.error("Unexpected %s at %s", type(error).__name__, locations)
