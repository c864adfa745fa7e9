"""The record, inside a simulated image's file, of the scans that it was made from."""

import re
from collections.abc import Sequence

from scantrial.data import signature

MAX_BYTES = 1_000_000
_OPENING = b"scantrial simulated this from: "
_IDENTITY = re.compile(rf"[0-9a-f]{{24}}|{signature.PATTERN}")


def to_record(origins: Sequence[str]) -> bytes:
    """Return the record of a scan's `origins`."""
    return _OPENING + " ".join(origins).encode()


def from_record(content: bytes) -> tuple[str, ...]:
    """Return the origins in a record. Other text, which might name the patient, is ignored."""
    record = content.partition(_OPENING)[2].rstrip(b"\0").decode("ascii", "replace")
    return tuple(filter(_IDENTITY.fullmatch, record.split()))
