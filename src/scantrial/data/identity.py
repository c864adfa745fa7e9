"""Recognising a scan that was met before, also as a re-exported or simulated copy."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from scantrial.data import signature
from scantrial.data.cohort import Member
from scantrial.data.coil_arrays import whiten
from scantrial.data.scan import Scan
from scantrial.data.signature import Signature
from scantrial.data.targets import Segmentation

MAX_SHARED_SLICES = 48  # keeps a scan's entry in a model or scanner file to 2 kB
MIN_MASK_VOXELS = 12  # two patients' lesions that are smaller can coincide by chance
MIN_TURNED_MASK_VOXELS = 32  # a smaller one can be another's mirror image by chance
_MAX_CANDIDATE_DISTANCE = 0.15


def identities(scan: Member | Scan) -> list[str]:
    """Return the strings by which a scan and its copies are recognised, to store as `seen`.

    They are its fingerprint, the signature of its anatomy, and the same of any scan that it was
    simulated from. None of them holds a name, an ID or a picture.

    Args:
        scan: a scan, or a member of a cohort of any version.
    """
    return _list_identities(scan, MAX_SHARED_SLICES)


def was_seen(scan: Member | Scan, seen: Iterable[str]) -> bool:
    """Return whether a scan is one of those that were seen, or a copy or the source of one.

    Args:
        scan: a scan, or a member of a cohort of any version.
        seen: the `identities` of any number of scans, in any order. Bare fingerprints also work,
            and recognise the very same scan and what `simulate` made from it.
    """
    seen = tuple(seen)
    if not seen:
        return False
    matches = _build_index(seen).find(all_identities(scan))
    return next(matches, None) is not None


def all_identities(scan: Member | Scan) -> list[str]:
    """Return a scan's `identities` with every slice in its signature, to search with."""
    return _list_identities(scan, None)


def _list_identities(scan: Member | Scan, max_slices: int | None) -> list[str]:
    if isinstance(scan, Member):
        fingerprints, origins = [scan.scan.fingerprint], scan.scan.origins
        anatomy = scan.signature()
    else:
        as_stored = whiten(scan)
        fingerprints = [form.fingerprint() for form in dict.fromkeys((scan, as_stored))]
        origins = scan.origins
        anatomy = Signature.of(as_stored)
    signatures = [anatomy.to_text(max_slices)] if anatomy else []
    return list(dict.fromkeys([*fingerprints, *signatures, *origins]))


@lru_cache(maxsize=4)
def _build_index(seen: tuple[str, ...]) -> "IdentityIndex":
    return IdentityIndex([seen])


class IdentityIndex:
    """Groups of identities, searched without comparing every slice with every other.

    A signature is compared in full only with those that share a whole word of a slice's code, as
    a re-exported copy does, or whose mean is near its own, as a noisy copy's is.
    """

    def __init__(self, groups: Iterable[Iterable[str]]) -> None:
        self._groups_with: dict[str, list[int]] = {}
        for number, group in enumerate(groups):
            for identity in group:
                self._groups_with.setdefault(identity, []).append(number)
        self._texts = list(filter(_is_signature, self._groups_with))
        self._signatures = [Signature.from_text(text) for text in self._texts]
        if self._signatures:
            self._means = np.stack([known.mean for known in self._signatures])
            words = [known.slices.ravel() for known in self._signatures]
            all_words = np.concatenate(words)
            order = np.argsort(all_words)
            self._words = all_words[order]
            owners = np.repeat(np.arange(len(words)), [len(part) for part in words])
            self._word_owners = owners[order]

    def find(self, identities: Iterable[str]) -> Iterator[int]:
        """Yield the number of each group that has one of these, or its copy. Numbers may repeat."""
        for identity in identities:
            yield from self._groups_with.get(identity, ())
            if self._signatures and _is_signature(identity):
                anatomy = Signature.from_text(identity)
                for candidate in sorted(self._find_candidates(anatomy)):
                    text = self._texts[candidate]
                    if text != identity and anatomy.matches(self._signatures[candidate]):
                        yield from self._groups_with[text]

    def _find_candidates(self, anatomy: Signature) -> set[int]:
        distances = signature.distances(anatomy.mean[None], self._means).min(axis=(0, 1))
        candidates = set(np.flatnonzero(distances <= _MAX_CANDIDATE_DISTANCE).tolist())
        words = anatomy.slices.ravel()
        starts, stops = self._words.searchsorted(words), self._words.searchsorted(words, "right")
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            candidates.update(self._word_owners[start:stop].tolist())
        return candidates


def _is_signature(identity: str) -> bool:
    return re.fullmatch(signature.PATTERN, identity) is not None


def mask_fingerprint(segmentation: Segmentation) -> str | None:
    """Return a hash of the foreground, the same if it is relabelled or, unless small, turned.

    Returns:
        None if different patients may rightly have this mask: it is empty, tiny or a plain box.
    """
    mask = np.asarray((segmentation > 0).any(axis=1))
    mask = mask[mask.any(axis=(1, 2))]
    voxels = np.count_nonzero(mask)
    box_voxels = len(mask) * mask.any(axis=(0, 1)).sum() * mask.any(axis=(0, 2)).sum()
    if voxels < MIN_MASK_VOXELS or voxels == box_voxels:
        return None
    forms = [mask]
    if voxels >= MIN_TURNED_MASK_VOXELS:
        forms = [form for stack in (mask, mask[::-1]) for form in signature.orientations(stack)]
    contents = (f"{form.shape}".encode() + np.packbits(form).tobytes() for form in forms)
    return min(hashlib.sha256(content).hexdigest()[:24] for content in contents)
