"""A raw file's account of its grid: what was encoded, and what is to be shown."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self
from xml.etree import ElementTree

from scantrial.base.errors import InputError

Size = tuple[int, int, int]  # readout, phase, partition
Extent = tuple[float, float, float]
_MOST_HEADER_BYTES = 10_000_000


def header_field(header: bytes | str) -> Callable[[str], str]:
    """A function from a path such as "encoding/trajectory" to its text, under any namespace."""
    if len(header) > _MOST_HEADER_BYTES:
        raise InputError("its XML header is over the limit of 10 MB. Export it again.")
    text = header.encode() if isinstance(header, str) else bytes(header)
    root = ElementTree.fromstring(text.strip(b"\0 \r\n"))
    return lambda path: (root.findtext("{*}" + path.replace("/", "/{*}")) or "").strip()


@dataclass(frozen=True)
class Encoding:
    """Matrices and fields of view, as ISMRMRD defines them. A field of view of 0 is unknown.

    Attributes:
        centre: the counters of the line and the partition that pass through DC, if stated.
        last_line: the highest line counter, if stated.
        mirrored: whether the image runs against the readout and phase directions.
    """

    encoded: Size
    shown: Size
    encoded_mm: Extent = (0, 0, 0)
    shown_mm: Extent = (0, 0, 0)
    centre: tuple[int | None, int | None] = (None, None)
    last_line: int | None = None
    trajectory: str = "cartesian"
    mirrored: bool = False

    @classmethod
    def from_xml(cls, header: bytes | str) -> Self:
        """Read the first encoding of an ISMRMRD header, and nothing about the patient."""
        find = header_field(header)

        def triple(path: str) -> Extent:
            x, y, z = (float(find(f"encoding/{path}/{axis}") or 0) for axis in "xyz")
            return x, y, z

        def limit(path: str) -> int | None:
            value = find(f"encoding/encodingLimits/kspace_encoding_step_{path}")
            return int(value) if value else None

        x, y, z = triple("encodedSpace/matrixSize")
        if not x:
            raise InputError("its XML header gives no encoded matrix. Export it again.")
        rows, columns, slices = triple("reconSpace/matrixSize")
        return cls(
            encoded=(int(x), int(y), int(z or 1)),
            shown=(int(rows or x), int(columns or y), int(slices or z or 1)),
            encoded_mm=triple("encodedSpace/fieldOfView_mm"),
            shown_mm=triple("reconSpace/fieldOfView_mm"),
            centre=(limit("1/center"), limit("2/center")),
            last_line=limit("1/maximum"),
            trajectory=find("encoding/trajectory").lower() or "cartesian",
            # Siemens' own reconstruction takes the opposite sign of the Fourier transform.
            mirrored="siemens" in find("acquisitionSystemInformation/systemVendor").lower(),
        )

    def padded(self, axis: int) -> int:
        """The length to zero-pad an axis to, for pixels of the size that is to be shown."""
        encoded, shown = self.encoded[axis], self.shown[axis]
        wanted = shown
        if self.encoded_mm[axis] and self.shown_mm[axis]:
            wanted = round(shown * self.encoded_mm[axis] / self.shown_mm[axis])
        # Within the rounding of the header's matrices, there is nothing to interpolate.
        return wanted if wanted > 1.04 * encoded or encoded < shown <= wanted else encoded
