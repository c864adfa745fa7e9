"""Opening DICOM files, and reading their standard and private attributes."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pydicom
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag
from pydicom.values import convert_value

from scantrial.base.errors import InputError

_WARNINGS_LOCK = threading.RLock()
_TRANSFER_SYNTAXES = {  # by whether value representations are implicit, and little-endian
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


class PrivateTag(NamedTuple):
    """A maker's attribute: its group, its block's creator, its offset there, and its type."""

    group: int
    creator: str
    offset: int
    vr: str


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Hide pydicom's warnings, which quote malformed values and so can identify a patient.

    Values are parsed, and warned of, when they are first used.
    """
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        yield


def open_dataset(path: Path, *, with_pixels: bool = False) -> pydicom.FileDataset:
    """Read a DICOM file, even one with no preamble or file meta information."""
    dataset = pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = map(bool, dataset.original_encoding)
        dataset.file_meta.TransferSyntaxUID = _TRANSFER_SYNTAXES[is_implicit, is_little_endian]
    return dataset


def sop_class_of(dataset: Dataset) -> uid.UID:
    """Return the kind of object that a file holds, or an empty UID if it does not say."""
    stated = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    return uid.UID(stated or "")


def decode_pixels(dataset: Dataset) -> NDArray[Any]:
    """Return a file's stored values (frames, rows, columns)."""
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        return dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    except (RuntimeError, NotImplementedError):
        raise InputError(
            f"its pixels could not be decompressed from '{syntax.name}'. Export it uncompressed."
        ) from None
    except (ValueError, AttributeError):
        raise InputError("it is cut short: its pixels are missing. Copy it again.") from None


def as_list(value: Any) -> list[Any]:
    """Return an attribute's values, of which it may have none, one or several."""
    if isinstance(value, MultiValue | list | tuple):
        return list(value)
    return [] if value is None or value == "" else [value]


def read_private(dataset: Dataset, tag: PrivateTag) -> Any:
    """Return a private attribute's value, or None. Its bytes are decoded if its type was lost."""
    for block in range(0x10, 0x100):
        if (creator := dataset.get(Tag(tag.group, block))) is None:
            return None
        element = dataset.get(Tag(tag.group, block << 8 | tag.offset))
        if element is not None and str(creator.value).strip().lower() == tag.creator.lower():
            if element.VR != "UN" or not element.value:
                return element.value
            length = len(element.value)
            raw = RawDataElement(element.tag, tag.vr, length, element.value, 0, True, True)
            return convert_value(tag.vr, raw)
    return None


class FrameHeader:
    """One image's attributes: those of its functional groups, and else of its file's top level.

    Args:
        dataset: a classic or enhanced file.
        index: the frame's place in the file.
    """

    def __init__(self, dataset: Dataset, index: int = 0) -> None:
        self.dataset = dataset
        self._holders: dict[BaseTag, Dataset] = {}
        self._private_items: list[Dataset] = []
        groups = [
            *dataset.get("SharedFunctionalGroupsSequence", []),
            *dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
        ]
        for sequence in (element for group in groups for element in group):
            if sequence.VR == "SQ" and sequence.value:
                item = sequence.value[0]
                if sequence.is_private:
                    self._private_items.insert(0, item)
                else:
                    self._holders |= dict.fromkeys(item.keys(), item)

    def get(self, *keywords: str) -> Any:
        """Return the value of the first of these attributes that has one, or None."""
        for tag in map(Tag, keywords):
            for holder in (self._holders.get(tag), self.dataset):
                if holder is not None and tag in holder and not holder[tag].is_empty:
                    return holder[tag].value
        return None

    def private(self, tag: PrivateTag) -> Any:
        """Return the value of a private attribute, or None."""
        values = (read_private(holder, tag) for holder in (*self._private_items, self.dataset))
        return next((value for value in values if as_list(value)), None)

    def number(self, *attributes: str | PrivateTag) -> float:
        """Return the first number that any of these attributes holds, or else 0."""
        for name in attributes:
            values = as_list(self.get(name) if isinstance(name, str) else self.private(name))
            if values and str(values[0]).strip():
                return float(values[0])
        return 0.0
