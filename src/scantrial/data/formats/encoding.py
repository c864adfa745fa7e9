"""The XML header of raw data, and its encoding space: what was encoded, and what is shown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError, suggest
from scantrial.data.scan import MAX_SAMPLES, check_size

Size = tuple[int, int, int]  # readout, phase, partition
Extent = tuple[float, float, float]
_MAX_HEADER_BYTES = 10_000_000


def parse_xml(header: bytes | str) -> ElementTree.Element:
    """Parse an XML header. One that could declare entities is refused, so none is ever fetched."""
    if len(header) > _MAX_HEADER_BYTES:
        raise InputError("its XML header is over the limit of 10 MB. Export it again.")
    text = header.encode() if isinstance(header, str) else bytes(header)
    if b"<!DOCTYPE" in text.replace(b"\0", b""):  # in UTF-16 too
        raise InputError("its XML has a DOCTYPE, which ISMRMRD never needs. Remove it.")
    return ElementTree.fromstring(text.strip(b"\0 \r\n"))


def texts_at(root: ElementTree.Element, path: str) -> list[str]:
    """Return the texts at a path such as "encoding/trajectory", under any namespace."""
    elements = root.iterfind("{*}" + path.replace("/", "/{*}"))
    return [(element.text or "").strip() for element in elements]


def text_at(root: ElementTree.Element, path: str) -> str:
    """Return the first text at a path, which is empty if there is none."""
    return next(iter(texts_at(root, path)), "")


@dataclass(frozen=True)
class EncodingSpace:
    """Matrices and fields of view, as ISMRMRD defines them. A field of view of 0 is unknown.

    Attributes:
        encoded, encoded_mm: the matrix and field of view that were acquired.
        recon, recon_mm: those of the image, without oversampling.
        centre: the counters of the line and the partition that pass through DC, if stated.
        last_line: the highest line counter, if stated.
        mirrored: whether the image runs against the readout and phase directions.
        contrasts, trajectory_units: from the user parameters of these names, if it has them.
        reach: how far its trajectory is known to go, as a fraction of the way to k-space's edge.
        max_samples: the size past which the scan is refused, before it is allocated.
    """

    encoded: Size
    recon: Size
    encoded_mm: Extent = (0, 0, 0)
    recon_mm: Extent = (0, 0, 0)
    centre: tuple[int | None, int | None] = (None, None)
    last_line: int | None = None
    trajectory: str = "cartesian"
    mirrored: bool = False
    contrasts: tuple[str, ...] = ()
    trajectory_units: str | None = None
    reach: float = 1
    max_samples: int = MAX_SAMPLES

    @classmethod
    def from_xml(cls, header: bytes | str) -> Self:
        """Read the first encoding of an ISMRMRD header, and nothing about the patient."""
        find = partial(text_at, parse_xml(header))

        def read_xyz(path: str) -> Extent:
            x, y, z = (float(find(f"encoding/{path}/{axis}") or 0) for axis in "xyz")
            return x, y, z

        def read_limit(path: str) -> int | None:
            value = find(f"encoding/encodingLimits/kspace_encoding_step_{path}")
            return int(value) if value else None

        def read_parameter(name: str) -> str:
            return find(f"userParameters/userParameterString[{{*}}name='{name}']/value")

        x, y, z = read_xyz("encodedSpace/matrixSize")
        if not x:
            raise InputError("its XML header gives no encoded matrix. Export it again.")
        rows, columns, slices = read_xyz("reconSpace/matrixSize")
        contrasts = [name.strip() for name in read_parameter("contrasts").split(",")]
        return cls(
            encoded=(int(x), int(y), int(z or 1)),
            recon=(int(rows or x), int(columns or y), int(slices or z or 1)),
            encoded_mm=read_xyz("encodedSpace/fieldOfView_mm"),
            recon_mm=read_xyz("reconSpace/fieldOfView_mm"),
            centre=(read_limit("1/center"), read_limit("2/center")),
            last_line=read_limit("1/maximum"),
            trajectory=find("encoding/trajectory").lower() or "cartesian",
            # Siemens' own reconstruction takes the opposite sign of the Fourier transform.
            mirrored="siemens" in find("acquisitionSystemInformation/systemVendor").lower(),
            contrasts=tuple(name for name in contrasts if name),
            trajectory_units=read_parameter("trajectory_units") or None,
        )

    def check_size(self, shape: Sequence[int]) -> None:
        check_size(shape)
        if (samples := math.prod(int(n) for n in shape)) > self.max_samples:
            raise InputError(
                f"it would fill {samples:,} samples, and there is room for {self.max_samples:,}. "
                "Check its header's matrix, and the limit on a scan's size."
            )

    def padded_length(self, axis: int) -> int:
        """Return the length to zero-pad an axis to, so that its pixels have the image's size."""
        encoded, recon = self.encoded[axis], self.recon[axis]
        padded = recon
        if self.encoded_mm[axis] and self.recon_mm[axis]:
            padded = round(recon * self.encoded_mm[axis] / self.recon_mm[axis])
        # Within the rounding of the header's matrices, there is nothing to interpolate.
        is_interpolated = padded > 1.04 * encoded or encoded < recon <= padded
        return padded if is_interpolated else encoded

    def scale_to_cycles_per_fov(
        self, trajectory: NDArray[np.float32], units: str | None
    ) -> NDArray[np.float64]:
        """Return (2,) the factors that convert a stored trajectory to cycles/FOV.

        ISMRMRD names no units. They are known if just one convention ends k-space where the
        header's matrix does, or where the trajectory is known to.

        Args:
            trajectory: (shots, samples, 2) as stored.
            units: its units, if the user or the header states them.
        """
        pixels, fov_m = np.array(self.recon[:2], float), np.array(self.recon_mm[:2]) / 1000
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
        extent = np.abs(trajectory).max(axis=(0, 1))
        fractions = [(scale, (extent * scale / (pixels / 2)).max()) for scale in scales.values()]
        fitting = [scale for scale, fraction in fractions if abs(fraction / self.reach - 1) < 0.01]
        if self.reach == 1 or not fitting:
            fitting = [scale for scale, fraction in fractions if 0.8 < fraction < 1.1]
        if not fitting or not np.allclose(fitting, fitting[0]):
            raise InputError(
                f"its trajectory reaches {extent.max():g}, in units that the header does not "
                f"settle. Name them with --trajectory-units: {', '.join(scales)}."
            )
        return fitting[0]
