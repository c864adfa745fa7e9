"""What series a DICOM export holds. This is `scantrial series`."""

from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike
from scantrial.data.formats.dicom_series import Series, index_files
from scantrial.data.geometry import plane_of_normal
from scantrial.data.layouts.pacs import make_pseudonyms
from scantrial.data.layouts.walk import find_files


class SeriesKind(BaseModel):
    """The series of an export that share a description, a contrast and a plane.

    Attributes:
        contrast: the name that `import --series` knows it by, or nothing if it cannot be told.
        sequence: the maker's name for its commonest sequence.
        number: its commonest series number.
        matrix: its commonest rows and columns.
        images: its commonest number of images.
        studies: how many examinations have it.
    """

    description: str
    contrast: str
    sequence: str
    plane: str
    number: str
    matrix: tuple[int, int]
    images: int
    studies: int


class ExportContents(BaseModel):
    """The kinds of series in an export, the commonest first.

    Attributes:
        masks: how many DICOM segmentations and structure sets it holds.
        pseudonyms: if asked for, what a cohort calls each patient ID.
    """

    series: list[SeriesKind]
    masks: int
    pseudonyms: dict[str, str] | None


def list_series(folder: PathLike, *, pseudonyms: bool = False) -> ExportContents:
    """Describe the series in and below a folder, from their headers.

    Args:
        folder: a DICOM export.
        pseudonyms: also give the name that `import_cohort` stores for each patient ID.

    Example:
        >>> [kind.contrast for kind in scantrial.list_series("export").series]  # doctest: +SKIP
        ['flair', 't1', 'localiser']
    """
    if not Path(folder).is_dir():
        raise InputError(f"{folder} is not a folder. Give a DICOM export's folder.")
    formats = find_files(Path(folder)).formats
    index = index_files([file for file, name in formats.items() if name == "dicom"])
    if not index.series:
        raise InputError(f"{folder} holds no DICOM MR images. Give a DICOM export's folder.")
    alike: dict[tuple[str, str, str], list[Series]] = {}
    for series in index.series:
        plane = "" if series.normal is None else plane_of_normal(series.normal)
        alike.setdefault((series.description, series.weighting, plane), []).append(series)
    kinds = []
    for (description, contrast, plane), group in alike.items():
        details = Counter(
            (
                series.texts[2] or series.texts[3],
                series.number,
                series.matrix,
                len(series.heights_mm),
            )
            for series in group
        )
        [((sequence, number, matrix, images), _)] = details.most_common(1)
        kinds.append(
            SeriesKind(
                description=description,
                contrast=contrast,
                sequence=sequence,
                plane=plane,
                number=number,
                matrix=matrix,
                images=images,
                studies=len({(series.patient, series.study or series.uid) for series in group}),
            )
        )
    return ExportContents(
        series=sorted(kinds, key=lambda kind: -kind.studies),
        masks=len(index.masks),
        pseudonyms=make_pseudonyms(index.series) if pseudonyms else None,
    )
