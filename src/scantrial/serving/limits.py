"""The server's default address, and the limits on what one client may ask of it."""

from pydantic import Field

from scantrial.base.errors import InputError
from scantrial.base.settings import Settings

LOOPBACK = "127.0.0.1"
MRD_PORT = 9002
MAX_IMAGES = 8192  # slices x contrasts x frames
BYTES_PER_SAMPLE = 8  # complex64


class ServerLimits(Settings):
    """The limits that a site may change. docs/serving.md also lists the fixed ones.

    Attributes:
        scan_mb: the size of one session's messages, of the k-space that they fill, and of a
            watched scan's files.
        connections: how many one address may have at once. All addresses together may have
            twice as many.
        idle_s: how long a client may stay silent, or leave its answer unread.
        session_s: how long one connection may last.
        settle_s: how long a watched file must stay unchanged before it is read.
    """

    scan_mb: float = Field(2000, gt=0)
    connections: int = Field(8, ge=1)
    idle_s: float = Field(120, gt=0, le=86_400)
    session_s: float = Field(7200, gt=0)
    settle_s: float = Field(5, gt=0)

    @property
    def scan_bytes(self) -> int:
        return int(self.scan_mb * 1e6)

    @property
    def scan_samples(self) -> int:
        return self.scan_bytes // BYTES_PER_SAMPLE

    def check_pixel_count(self, pixel_count: int) -> None:
        """Raise if the k-space of this many pixels would pass the limit on a scan's size."""
        if pixel_count > self.scan_samples:
            raise InputError(
                f"The scan has {pixel_count:,} pixels, over the limit of {self.scan_samples:,}."
            )


def check_image_count(image_count: int) -> None:
    if image_count > MAX_IMAGES:
        raise InputError(f"The scan is over the limit of {MAX_IMAGES:,} images.")
