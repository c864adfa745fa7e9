"""A raw file's account of its grid: what was encoded, and what is to be shown."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError, suggest
from scantrial.data.scan import MOST_SAMPLES, check_size

Size = tuple[int, int, int]  # readout, phase, partition
Extent = tuple[float, float, float]
_MOST_HEADER_BYTES = 10_000_000


def parse_xml(header: bytes | str) -> ElementTree.Element:
    """The root of an XML text that declares no entities, so that none is expanded or fetched."""
    if len(header) > _MOST_HEADER_BYTES:
        raise InputError("its XML header is over the limit of 10 MB. Export it again.")
    text = header.encode() if isinstance(header, str) else bytes(header)
    if b"<!DOCTYPE" in text.replace(b"\0", b""):  # in UTF-16 too
        raise InputError("its XML has a DOCTYPE, which ISMRMRD never needs. Remove it.")
    return ElementTree.fromstring(text.strip(b"\0 \r\n"))


def texts_at(root: ElementTree.Element, path: str) -> list[str]:
    """The texts at a path such as "encoding/trajectory", under any namespace."""
    return [(own.text or "").strip() for own in root.iterfind("{*}" + path.replace("/", "/{*}"))]


def header_field(header: bytes | str) -> Callable[[str], str]:
    """A function from a path to its first text, which is empty if there is none."""
    root = parse_xml(header)
    return lambda path: next(iter(texts_at(root, path)), "")


@dataclass(frozen=True)
class EncodingSpace:
    """Matrices and fields of view, as ISMRMRD defines them. A field of view of 0 is unknown.

    Attributes:
        centre: the counters of the line and the partition that pass through DC, if stated.
        last_line: the highest line counter, if stated.
        mirrored: whether the image runs against the readout and phase directions.
        contrasts, trajectory_units: from the user parameters of these names, if it has them.
        reach: how far its trajectory is known to go, as a share of the way to k-space's edge.
        most_samples: the size past which the scan is refused, before it is allocated.
    """

    encoded: Size
    shown: Size
    encoded_mm: Extent = (0, 0, 0)
    shown_mm: Extent = (0, 0, 0)
    centre: tuple[int | None, int | None] = (None, None)
    last_line: int | None = None
    trajectory: str = "cartesian"
    mirrored: bool = False
    contrasts: tuple[str, ...] = ()
    trajectory_units: str | None = None
    reach: float = 1
    most_samples: int = MOST_SAMPLES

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

        def parameter(name: str) -> str:
            return find(f"userParameters/userParameterString[{{*}}name='{name}']/value")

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
            contrasts=tuple(filter(None, map(str.strip, parameter("contrasts").split(",")))),
            trajectory_units=parameter("trajectory_units") or None,
        )

    def check_size(self, shape: Sequence[int]) -> None:
        check_size(shape)
        if (samples := math.prod(int(n) for n in shape)) > self.most_samples:
            raise InputError(
                f"it would fill {samples:,} samples, and there is room for {self.most_samples:,}. "
                "Check its header's matrix, and the limit on a scan's size."
            )

    def padded(self, axis: int) -> int:
        """The length to zero-pad an axis to, for pixels of the size that is to be shown."""
        encoded, shown = self.encoded[axis], self.shown[axis]
        wanted = shown
        if self.encoded_mm[axis] and self.shown_mm[axis]:
            wanted = round(shown * self.encoded_mm[axis] / self.shown_mm[axis])
        # Within the rounding of the header's matrices, there is nothing to interpolate.
        return wanted if wanted > 1.04 * encoded or encoded < shown <= wanted else encoded

    def cycles_per_fov(self, places: NDArray[np.float32], units: str | None) -> NDArray[np.float64]:
        """What to multiply stored coordinates by.

        ISMRMRD names no units. They are known if just one convention ends k-space where the
        header's matrix does, or where the trajectory is known to.
        """
        pixels, fov_m = np.array(self.shown[:2], float), np.array(self.shown_mm[:2]) / 1000
        scales = {
            "cycles/fov": np.ones(2),
            "cycles/pixel": pixels,
            "rad/pixel": pixels / (2 * math.pi),
            "nyquist": pixels / 2,
            "cycles/m": fov_m,
            "rad/m": fov_m / (2 * math.pi),
        }
        if units is not None:
            if units.lower() not in scales:
                raise InputError(f"unknown trajectory units '{units}'. {suggest(units, scales)}")
            return scales[units.lower()]
        reach = np.abs(places).max(axis=(0, 1))
        shares = [(s, (reach * s / (pixels / 2)).max()) for s in scales.values()]
        fitting = [s for s, share in shares if abs(share / self.reach - 1) < 0.01]
        if self.reach == 1 or not fitting:
            fitting = [s for s, share in shares if 0.8 < share < 1.1]
        if not fitting or not np.allclose(fitting, fitting[0]):
            raise InputError(
                f"its trajectory reaches {reach.max():g}, in units that the header does not "
                f"settle. Name them with --trajectory-units: {', '.join(scales)}."
            )
        return fitting[0]
