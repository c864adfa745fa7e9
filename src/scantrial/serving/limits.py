"""What one client may ask of the server. docs/serving.md states each limit."""

from pydantic import Field

from scantrial.base.settings import Settings

LOOPBACK, PORT = "127.0.0.1", 9002
MOST_IMAGES = 8192  # slices x contrasts x frames


class Limits(Settings):
    """Attributes:
    scan_mb: of one session's messages, of the k-space that they fill, and of a watched scan.
    connections: at once, from one address. All addresses together get twice as many.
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
