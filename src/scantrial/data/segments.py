"""Choosing among the named structures of a DICOM or 3D Slicer segmentation."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from scantrial.base.errors import InputError, format_list

_OUTLINE = re.compile(r"\W*(body|external|skin|outer\W?contour|couch)(?![a-z]).*", re.I)
_LESION = re.compile(
    r"gtv|lesion|tumou?r|metast|(?<![a-z])(mets?|mass)(?![a-z])|oma(?![a-z])|cancer|nodule|infarct",
    re.IGNORECASE,
)
_ORGAN = re.compile(
    r"brain|cerebell|matter|ventric|hippocamp|chiasm|optic|cochlea|pituitary|parotid|cord|skull"
    r"|(?<![a-z])(eye|lens|oar)s?(?![a-z])|heart|myocard|lung|breast|liver|kidney|spleen|pancreas"
    r"|bowel|bladder|rectum|prostate|gland|zone|urethra|uterus|femur|femoral|bone",
    re.IGNORECASE,
)
_GROSS_TUMOUR = re.compile(r"(?<![a-z])gtv", re.IGNORECASE)
_TREATMENT_MARGIN = re.compile(r"(?<![a-z])[cip]tv", re.IGNORECASE)


class Segment(NamedTuple):
    """One structure of a segmentation.

    Attributes:
        number: what its file knows it by.
        kind: what its file says that it is, such as "GTV" or "ORGAN", or else nothing.
    """

    number: int
    name: str
    kind: str = ""


def choose_segments(segments: Sequence[Segment], names: Sequence[str]) -> dict[int, int]:
    """Return the label of each segment that is to be read, by its number.

    Every label counts as a lesion. So by default the body's outline and organs are left out
    wherever something else is drawn, as are the margins around a gross tumour volume.

    Args:
        names: the segments that the user chose, which get the labels 1, 2, ... in this order.
    """
    if names:
        labels = {name.strip().casefold(): label for label, name in enumerate(names, 1)}
        chosen = {
            segment.number: label
            for segment in segments
            if (label := labels.get(segment.name.strip().casefold()))
        }
        if not chosen:
            drawn = format_list([segment.name for segment in segments]) or "none"
            raise InputError(f"it has none of the segments named with --segment. It has: {drawn}.")
        return chosen
    findings = [segment for segment in segments if not _is_anatomy(segment)]
    if any(_is_named_lesion(segment) for segment in findings):  # few files state the kind
        findings = [
            segment
            for segment in findings
            if _is_named_lesion(segment) or not _ORGAN.search(segment.name)
        ]
    if any(_GROSS_TUMOUR.search(f"{segment.kind} {segment.name}") for segment in findings):
        findings = [
            segment
            for segment in findings
            if not _TREATMENT_MARGIN.search(f"{segment.kind} {segment.name}")
        ]
    if segments and all(_is_outline(segment) for segment in segments):
        raise InputError("it outlines only the body. To read that, name it with --segment.")
    if 0 < len(findings) < len(segments):
        return {segment.number: label for label, segment in enumerate(findings, 1)}
    return {segment.number: segment.number for segment in segments if not _is_outline(segment)}


def _is_named_lesion(segment: Segment) -> bool:
    return bool(_LESION.search(f"{segment.kind} {segment.name}"))


def _is_outline(segment: Segment) -> bool:
    is_named_outline = _OUTLINE.fullmatch(segment.name) and not _is_named_lesion(segment)
    return segment.kind in ("EXTERNAL", "SUPPORT") or bool(is_named_outline)


def _is_anatomy(segment: Segment) -> bool:
    is_organ = segment.kind in ("ORGAN", "OAR", "AVOIDANCE", "CONTROL")
    return _is_outline(segment) or (is_organ and not _is_named_lesion(segment))
