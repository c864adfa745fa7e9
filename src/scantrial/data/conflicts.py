"""Finding scans and masks that two patients of an import share."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from scantrial.data.cohort import Member
from scantrial.data.entries import Entry
from scantrial.data.identity import IdentityIndex, all_identities


def find_conflicts(imported: Sequence[tuple[Entry, Member]]) -> list[str]:
    """Return a sentence for each scan or mask that an earlier patient has too.

    Only the user knows which of the two is right. Scans that were generated, and not read from
    files, are compared by their fingerprints alone.
    """
    return [*_find_shared_scans(imported), *_find_shared_masks(imported)]


def _find_shared_scans(imported: Sequence[tuple[Entry, Member]]) -> Iterator[str]:
    groups = [
        all_identities(member) if entry.files else [member.scan.fingerprint]
        for entry, member in imported
    ]
    index = IdentityIndex(groups)
    for number, (_, member) in enumerate(imported):
        earlier = (imported[match][1] for match in index.find(groups[number]) if match < number)
        if first := next((other for other in earlier if other.patient != member.patient), None):
            is_exact = first.scan.fingerprint == member.scan.fingerprint
            qualifier = "" if is_exact else ", re-exported or simulated"
            yield f"{member.source} has the same scan as {first.source}{qualifier}."


def _find_shared_masks(imported: Sequence[tuple[Entry, Member]]) -> Iterator[str]:
    first_members: dict[Path | str, Member] = {}
    for entry, member in imported:
        if not (entry.files and any(member.scan.lesion or [])):  # controls may share a blank
            continue
        keys = (entry.mask.resolve() if entry.mask else None, member.scan.mask_fingerprint)
        earlier = [first_members.setdefault(key, member) for key in keys if key]
        if first := next((other for other in earlier if other.patient != member.patient), None):
            yield f"{member.source} has the same mask as {first.source}."
