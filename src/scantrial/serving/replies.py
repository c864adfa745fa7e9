"""What goes back to the scanner: MRD images, with the result in their attributes."""

import math
from collections import Counter
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scantrial.data.formats import mrd
from scantrial.data.formats.mrd_images import make_image
from scantrial.data.formats.pictures import Pictures
from scantrial.data.formats.records import DIRECTIONS
from scantrial.serving.assessment import ModelImages
from scantrial.serving.findings import summarise_rows
from scantrial.serving.result import Result
from scantrial.serving.summary_image import SIDE_PIXELS, WHITE, draw_summary

RESULT_ATTRIBUTE = "ScantrialResult"
_COPIED_FIELDS = ("measurement_uid", "patient_table_position", "acquisition_time_stamp")
# Clients write pixels to DICOM as the integers that they are. The first image of a series peaks at
# the first of these levels, which leaves room for brighter slices below the second.
_FIRST_PEAK_LEVEL, _MAX_LEVEL = 2048, 2**15 - 1


class ReplySeries(IntEnum):
    """The image series that the server sends. The scanner shows their names, in lower case."""

    IMAGES = 1
    CORRECTED = 2
    FINDINGS = 3
    OUTLINES = 4
    SUMMARY = 100


class ReplyWriter:
    """Sends one session's replies, and numbers the images of each series.

    Attributes:
        client_head: the MRD header of the client's first readout or image. Some of its fields are
            copied into each reply, to tie that to the scan.
    """

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self.client_head: NDArray[np.void] | None = None
        self._send = send
        self._image_counts: Counter[ReplySeries] = Counter()
        self._level_sizes: dict[ReplySeries, float] = {}

    def send_slices(
        self,
        pictures: Pictures,
        first_slice: int,
        series: ReplySeries = ReplySeries.IMAGES,
        describe_slice: Callable[[int], mrd.Attributes] = lambda index: {},
    ) -> None:
        """Send each contrast and frame of some slices.

        Args:
            first_slice: the slice counter of the first.
            describe_slice: gives further attributes, for a slice's index in `pictures`.
        """
        for index, images in enumerate(pictures.images):
            attributes = {**_series_attributes(series), **describe_slice(index)}
            slice_counter = (first_slice + index) % 2**16
            for contrast, frame in np.ndindex(images.shape[:2]):
                fields = self._next_fields(series)
                fields |= {"slice": slice_counter, "contrast": contrast, "phase": frame}
                pixels, scaling = self._to_levels(images[contrast, frame], series)
                image = make_image(pixels, pictures, index, {**attributes, **scaling}, **fields)
                self._send(bytes(image))

    def send_all_slices(self, pictures: Pictures) -> None:
        """Send a whole scan: as a corrected series, if some slices have already been sent."""
        is_correction = self._image_counts[ReplySeries.IMAGES] > 0
        series = ReplySeries.CORRECTED if is_correction else ReplySeries.IMAGES
        self.send_slices(pictures, 0, series)

    def send_findings(self, result: Result, model_images: ModelImages) -> None:
        """Send the images that the model read, each with its findings, and the segmentation."""

        def describe_findings(index: int) -> mrd.Attributes:
            lines = [str(finding) for finding in summarise_rows(result.rows, index)]
            return {"ImageComments": lines, "ScantrialFindings": lines} if lines else {}

        pictures, segmentation, legend = model_images
        self.send_slices(pictures, 0, ReplySeries.FINDINGS, describe_findings)
        if segmentation is not None:
            label_count = max(int(segmentation.max()), 1) + 1
            attributes = {**_window_attributes(label_count), "ScantrialLabels": legend}
            label_maps = pictures._replace(images=segmentation[:, None])  # type: ignore[arg-type]
            self.send_slices(label_maps, 0, ReplySeries.OUTLINES, lambda index: attributes)

    def send_summary(self, result: Result) -> None:
        """Send the summary image, and the headline as text for the scanner's log."""
        attributes = {
            **_series_attributes(ReplySeries.SUMMARY),
            "DataRole": "Image",
            "ImageComments": result.headline,
            "ImageRowDir": ["1", "0", "0"],
            "ImageColumnDir": ["0", "1", "0"],
            **_window_attributes(WHITE + 1),
            "ScantrialStatus": result.status,
            "ScantrialOutcome": result.outcome,
            "ScantrialQuality": result.quality.verdict if result.quality else "not judged",
            "ScantrialFindings": [str(finding) for finding in result.findings] or "",
            "ScantrialReason": result.reason or "",
            RESULT_ATTRIBUTE: result.model_dump_json(ensure_ascii=True),
        }
        fields = self._next_fields(ReplySeries.SUMMARY)
        fields |= dict(zip(DIRECTIONS, np.eye(3), strict=True))
        fields["field_of_view"] = (SIDE_PIXELS, SIDE_PIXELS, 1)
        self._send(bytes(mrd.Image.of(draw_summary(result), attributes, **fields)))
        level = "WARNING" if result.rescan else "INFO"
        self.send_text(level, f"{result.headline}. {result.reason or ''}")

    def send_text(self, level: str, text: str) -> None:
        self._send(bytes(mrd.Text(mrd.TEXT, f"{level} {text.strip()}".encode())))

    def _to_levels(
        self, pixels: NDArray[Any], series: ReplySeries
    ) -> tuple[NDArray[Any], mrd.Attributes]:
        """Return magnitudes as 16-bit levels on their series' scale, and attributes that give it.

        Slices leave before the brightest is known. One that would overflow gets a `RescaleSlope`.
        """
        if pixels.dtype.kind != "f":  # A label map stays as it is.
            return pixels, {}
        peak = float(pixels.max())
        if not peak:
            return pixels.astype(np.uint16), {}
        level_size = self._level_sizes.setdefault(series, peak / _FIRST_PEAK_LEVEL)
        slope = math.ceil(peak / level_size / _MAX_LEVEL)
        scaling = {"ScantrialScale": f"{level_size * slope:.9g}"}
        if slope > 1:
            scaling |= {"RescaleSlope": f"{slope:.9g}", "RescaleIntercept": "0"}
        return np.rint(pixels / np.float64(level_size * slope)).astype(np.uint16), scaling

    def _next_fields(self, series: ReplySeries) -> dict[str, object]:
        """Return the MRD header fields of the next image in a series."""
        self._image_counts[series] += 1
        fields: dict[str, object] = {
            "image_series_index": series.value,
            "image_index": self._image_counts[series],
        }
        if self.client_head is not None:
            fields |= {name: self.client_head[name] for name in _COPIED_FIELDS}
        return fields


def _series_attributes(series: ReplySeries) -> mrd.Attributes:
    return {
        "SeriesDescriptionAdditional": f"scantrial_{series.name.lower()}",
        "Keep_image_geometry": "1",  # Otherwise Siemens' FIRE may rotate or flip the image.
    }


def _window_attributes(level_count: int) -> mrd.Attributes:
    """Return the display window that spans this many grey levels, from 0."""
    return {"WindowCenter": str(level_count // 2), "WindowWidth": str(level_count)}
