"""What goes back to the scanner: MRD images, with the result in their attributes."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from scantrial.data.formats import mrd
from scantrial.data.formats.mrd_images import image_of
from scantrial.data.formats.pictures import Pictures
from scantrial.serving.assessment import Read
from scantrial.serving.findings import findings_of
from scantrial.serving.result import Result
from scantrial.serving.summary import SIDE, WHITE, summary

IMAGES, CORRECTED, FINDINGS, OUTLINES, SUMMARY = 1, 2, 3, 4, 100  # the series
RESULT = "ScantrialResult"
_NAMES = {
    IMAGES: "images",
    CORRECTED: "corrected",
    FINDINGS: "findings",
    OUTLINES: "outlines",
    SUMMARY: "summary",
}
_COPIED = ("measurement_uid", "patient_table_position", "acquisition_time_stamp")


class Replies:
    """Numbers each series' images. `head` is the client's first, which ties them to its scan."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self.head: NDArray[np.void] | None = None
        self._send = send
        self._counts: Counter[int] = Counter()

    def images(
        self,
        pictures: Pictures,
        first: int,
        series: int = IMAGES,
        more: Callable[[int], mrd.Attributes] = lambda _: {},
    ) -> None:
        """Slices are numbered from `first`, and each has `more` attributes."""
        for index, planes in enumerate(pictures.images):
            own, number = more(index), (first + index) % 2**16
            for contrast, frame in np.ndindex(planes.shape[:2]):
                attributes, fields = self._labels(series)
                fields |= {"slice": number, "contrast": contrast, "phase": frame}
                image = image_of(
                    planes[contrast, frame], pictures, index, {**attributes, **own}, **fields
                )
                self._send(bytes(image))

    def whole(self, pictures: Pictures) -> None:
        """If slices that were sent turned out not to be finished, this is a series of its own."""
        self.images(pictures, 0, CORRECTED if self._counts[IMAGES] else IMAGES)

    def findings(self, result: Result, read: Read) -> None:
        """The images that a model read, each with what it found there, and its outlines."""

        def found(index: int) -> mrd.Attributes:
            words = [str(own) for own in findings_of(result.rows, index)]
            return {"ImageComments": words, "ScantrialFindings": words} if words else {}

        self.images(read.pictures, 0, FINDINGS, found)
        if read.outlines is not None:
            labels = max(int(read.outlines.max()), 1) + 1
            window = {"WindowCenter": str(labels // 2), "WindowWidth": str(labels)}
            outlines = read.pictures._replace(images=read.outlines[:, None])
            self.images(outlines, 0, OUTLINES, lambda _: window | {"ScantrialLabels": read.labels})

    def summary(self, result: Result) -> None:
        attributes, fields = self._labels(SUMMARY)
        attributes |= {
            "DataRole": "Image",
            "ImageComments": result.headline,
            "ImageRowDir": ["1", "0", "0"],
            "ImageColumnDir": ["0", "1", "0"],
            "WindowCenter": str((WHITE + 1) // 2),
            "WindowWidth": str(WHITE + 1),
            "ScantrialStatus": result.status,
            "ScantrialQuality": result.quality.verdict if result.quality else "not judged",
            "ScantrialFindings": [str(own) for own in result.findings] or "",
            "ScantrialReason": result.reason or "",
            RESULT: result.model_dump_json(ensure_ascii=True),
        }
        fields |= dict(zip(mrd.DIRECTIONS, np.eye(3), strict=True))
        picture = mrd.Image.of(summary(result), attributes, field_of_view=(SIDE, SIDE, 1), **fields)
        self._send(bytes(picture))
        self.text(
            "WARNING" if result.rescan else "INFO", f"{result.headline}. {result.reason or ''}"
        )

    def text(self, level: str, words: str) -> None:
        self._send(bytes(mrd.Text(mrd.TEXT, f"{level} {words.strip()}".encode())))

    def _labels(self, series: int) -> tuple[dict[str, str | list[str]], dict[str, object]]:
        self._counts[series] += 1
        fields = {} if self.head is None else {name: self.head[name] for name in _COPIED}
        return (
            # Siemens' FIRE may turn an image round, unless told to keep it as it lies.
            {
                "SeriesDescriptionAdditional": f"scantrial_{_NAMES[series]}",
                "Keep_image_geometry": "1",
            },
            {"image_series_index": series, "image_index": self._counts[series], **fields},
        )
