"""A small picture of a scan, by which an operator can tell it from others."""

from scantrial.report.slice_pictures import encode_slice
from scantrial.serving.assembly import ReceivedScan
from scantrial.serving.privacy import log_unexpected_error

_SIDE_PIXELS = 96


def draw_thumbnail(received: ReceivedScan) -> bytes | None:
    """Return a PNG of the middle slice, or None if there is none that may be kept."""
    pictures = received.pictures or received.preview
    if pictures is None or received.header.has_burned_in_text:
        return None
    try:
        return encode_slice(
            pictures.images[len(pictures.images) // 2, 0, 0],
            pictures.affine,
            oriented=pictures.oriented,
            max_side=_SIDE_PIXELS,
            file_format="png",
        )
    except Exception as error:  # A result must never be lost for the sake of its picture.
        log_unexpected_error(error)
        return None
