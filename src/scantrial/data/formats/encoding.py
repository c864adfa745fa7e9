"""The XML header of raw data, and its encoding space: what was encoded, and what is shown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError, suggest
from scantrial.data.formats.played import PlayedReadouts
from scantrial.data.scan import MAX_SAMPLES, check_size

Size = tuple[int, int, int]  # readout, phase, partition
Extent = tuple[float, float, float]
_MAX_HEADER_BYTES = 10_000_000
_MAX_ENCODINGS = 16
_SEQUENCE_NAMES = (
    "measurementInformation/sequenceName",
    "measurementInformation/protocolName",
    "sequenceParameters/sequence_type",
)
MAX_FOV_IN_METRES = 1.5  # No scan's field of view is this few mm, so a header must mean metres.
MULTIBAND_REFUSAL = (
    "it is a simultaneous multi-slice (multiband) scan, whose slices cannot be separated here. "
    "Give the scanner's images."
)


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


def check_shape_fits(shape: Sequence[int], max_samples: int) -> None:
    """Refuse an array of more than `max_samples`, before it is allocated."""
    if (samples := math.prod(int(n) for n in shape)) > max_samples:
        raise InputError(
            f"it would fill {samples:,} samples, and there is room for {max_samples:,}. "
            "Check its header's matrix, and the limit on a scan's size."
        )


def to_millimetres(fov: Extent) -> Extent:
    """Return a field of view in mm, though some programs write it in metres."""
    x, y, z = fov
    if not 0 < max(x, y) < MAX_FOV_IN_METRES:
        return fov
    return 1000 * x, 1000 * y, 1000 * z if z < 0.5 else z


@dataclass(frozen=True)
class EncodingSpace:
    """Matrices and fields of view, as ISMRMRD defines them. A field of view of 0 is unknown.

    Attributes:
        encoded, encoded_mm: the matrix and field of view that were acquired.
        recon, recon_mm: those of the image, without oversampling.
        centre: the counters of the line and the partition that pass through DC, if stated.
        last_line: the highest line counter, if stated.
        mirrored: whether it is from Siemens, whose images run against the stated directions.
        contrasts, trajectory_units: from the user parameters of these names, if it has them.
        reach: how far its trajectory is known to go, as a fraction of the way to k-space's edge.
        max_samples: the size past which the scan is refused, before it is allocated.
        slices: how many slices or slabs the header announces.
        is_in_metres: whether the header gave its lengths in metres.
        is_pulseq: whether the header names Pulseq's interpreter as its sequence.
        others: the header's further encoding spaces, which readouts refer to from 1.
        played: the sequence that this space was worked out from, if it is not the header's.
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
    slices: int = 1
    is_in_metres: bool = False
    is_pulseq: bool = False
    is_multiband: bool = False
    others: tuple["EncodingSpace", ...] = ()
    played: PlayedReadouts | None = None

    @classmethod
    def from_xml(cls, header: bytes | str) -> Self:
        """Read the encodings of an ISMRMRD header, and nothing about the patient."""
        root = parse_xml(header)
        elements = root.findall("{*}encoding")
        spaces = [cls._from_element(element) for element in elements[:_MAX_ENCODINGS]]
        if not spaces or not spaces[0].encoded[0]:
            raise InputError("its XML header gives no encoded matrix. Export it again.")

        def read_parameter(kind: str, name: str) -> str:
            return text_at(root, f"userParameters/userParameter{kind}[{{*}}name='{name}']/value")

        contrasts = [name.strip() for name in read_parameter("String", "contrasts").split(",")]
        vendor = text_at(root, "acquisitionSystemInformation/systemVendor")
        sequence = " ".join(text_at(root, path) for path in _SEQUENCE_NAMES)
        bands = [
            text_at(elements[0], "parallelImaging/multiband/multiband_factor"),
            read_parameter("Long", "MultiBandFactor"),
        ]
        return replace(
            spaces[0],
            # Siemens' own reconstruction takes the opposite sign of the Fourier transform.
            mirrored="siemens" in vendor.lower(),
            contrasts=tuple(name for name in contrasts if name),
            trajectory_units=read_parameter("String", "trajectory_units") or None,
            is_pulseq="pulseq" in sequence.lower(),
            is_multiband=any(float(factor or 1) > 1 for factor in bands),
            others=tuple(spaces[1:]),
        )

    @classmethod
    def _from_element(cls, encoding: ElementTree.Element) -> Self:
        def read_xyz(path: str) -> Extent:
            x, y, z = (float(text_at(encoding, f"{path}/{axis}") or 0) for axis in "xyz")
            return x, y, z

        def read_limit(path: str) -> int | None:
            value = text_at(encoding, f"encodingLimits/{path}")
            return int(value) if value else None

        def read_epi_time(name: str) -> float:
            path = f"trajectoryDescription/userParameterLong[{{*}}name='{name}']/value"
            return float(text_at(encoding, path) or 0)

        x, y, z = read_xyz("encodedSpace/matrixSize")
        rows, columns, slices = read_xyz("reconSpace/matrixSize")
        encoded_fov = read_xyz("encodedSpace/fieldOfView_mm")
        trajectory = text_at(encoding, "trajectory").lower() or "cartesian"
        if read_epi_time("acqDelayTime") < read_epi_time("rampUpTime"):
            trajectory = "ramp-sampled EPI"
        return cls(
            encoded=(int(x), int(y), int(z or 1)),
            recon=(int(rows or x), int(columns or y), int(slices or z or 1)),
            encoded_mm=to_millimetres(encoded_fov),
            recon_mm=to_millimetres(read_xyz("reconSpace/fieldOfView_mm")),
            centre=(
                read_limit("kspace_encoding_step_1/center"),
                read_limit("kspace_encoding_step_2/center"),
            ),
            last_line=read_limit("kspace_encoding_step_1/maximum"),
            trajectory=trajectory,
            slices=(read_limit("slice/maximum") or 0) - (read_limit("slice/minimum") or 0) + 1,
            is_in_metres=to_millimetres(encoded_fov) != encoded_fov,
        )

    def check_size(self, shape: Sequence[int]) -> None:
        check_size(shape)
        check_shape_fits(shape, self.max_samples)

    def of_reference_scan(self, space: int) -> Self:
        """Return the encoding that puts the reference lines of a space on this one's image."""
        if not 0 < space <= len(self.others) or not self.others[space - 1].encoded[0]:
            return self
        other = self.others[space - 1]
        return replace(
            self, encoded=other.encoded, encoded_mm=other.encoded_mm, centre=other.centre
        )

    def slice_thickness_mm(self, slices: int) -> float:
        """Return the thickness of each of this many 2-D slices, or 0 if it is unknown.

        The encoded thickness may include a slice oversampling that only a 3-D scan would use. Some
        headers give the whole stack, with its slices as the matrix.
        """
        thickness_mm = self.recon_mm[2] or self.encoded_mm[2]
        return thickness_mm / slices if self.recon[2] == slices else thickness_mm

    def padded_length(self, axis: int) -> int:
        """Return the length to zero-pad an axis to, so that its pixels have the image's size."""
        encoded, recon = self.encoded[axis], self.recon[axis]
        padded = recon
        if self.encoded_mm[axis] and self.recon_mm[axis]:
            padded = round(recon * self.encoded_mm[axis] / self.recon_mm[axis])
        # Within the rounding of the header's matrices, there is nothing to interpolate.
        is_interpolated = padded > 1.04 * encoded or encoded < recon <= padded
        return padded if is_interpolated else encoded

    def fit_trajectory(
        self, trajectory: NDArray[np.float32], units: str | None
    ) -> tuple[NDArray[np.float64], tuple[int, int]]:
        """Return (2,) the factors from a stored trajectory to cycles/FOV, and the image's size.

        ISMRMRD names no units. They are known if just one convention ends k-space where the
        header's matrix does, or where the trajectory is known to.

        Args:
            trajectory: (planes, shots, samples, 2) as stored.
            units: its units, if the user or the header states them.
        """
        fov_m = np.array(self.recon_mm[:2]) / 1000
        has_fovs = all(self.recon_mm[:2]) and all(self.encoded_mm[:2])
        shown = np.divide(self.recon_mm[:2], self.encoded_mm[:2]) if has_fovs else np.ones(2)
        pixels = self._count_encoded_pixels(shown, *trajectory.shape[1:3])
        scales = {
            "cycles/fov": np.ones(2),
            "cycles/encoded-fov": shown,
            "cycles/pixel": pixels,
            "rad/pixel": pixels / (2 * math.pi),
            "nyquist": pixels / 2,
            "cycles/m": fov_m,
            "rad/m": fov_m / (2 * math.pi),
        }
        extent = np.abs(trajectory).max(axis=(0, 1, 2))
        if units is not None and units.lower() not in scales:
            raise InputError(f"unknown trajectory units '{units}'. {suggest(units, scales)}")
        if units is None:
            candidates = list(scales.values())
            fitting = self._select_scales(candidates, 2 * extent / pixels)
            fitting = fitting or self._select_scales(candidates, 2 * extent / self.recon[:2])
            if not fitting or not np.allclose(fitting, fitting[0]):
                raise InputError(
                    f"its trajectory reaches {extent.max():g}, in units that the header does not "
                    f"settle. Name them with --trajectory-units: {', '.join(scales)}."
                )
        scale = fitting[0] if units is None else scales[units.lower()]
        # An image that is coarser than the data would alias them.
        is_too_coarse = (2 * extent * scale > 1.1 * np.array(self.recon[:2])).any()
        matrix = np.maximum(pixels.round(), self.recon[:2]) if is_too_coarse else self.recon
        return scale, (int(matrix[0]), int(matrix[1]))

    def _count_encoded_pixels(
        self, shown: NDArray[np.float64], shots: int, samples: int
    ) -> NDArray[np.float64]:
        """Return (2,) how many pixels of the encoded size span the image's field of view.

        Args:
            shown: (2,) the image's field of view over the encoded one.
        """
        recon = np.array(self.recon[:2], float)
        ratios = shown * self.encoded[:2] / recon
        if not all(self.recon_mm[:2]) or not ratios.all():
            return recon
        if abs(ratios[0] / ratios[1] - 1) < 0.05:
            return recon * ratios
        # Some headers give the numbers of samples and shots as the encoded matrix.
        if self.encoded[1] == shots:
            ratios[1] = ratios[0]
        return recon if self.encoded[0] == samples and ratios[0] > 1 else recon * ratios.clip(max=1)

    def _select_scales(
        self, scales: Sequence[NDArray[np.float64]], fractions: NDArray[np.float64]
    ) -> list[NDArray[np.float64]]:
        """Return the scales that end k-space at `reach`, if unscaled it ends at `fractions`."""
        fitting = [scale for scale in scales if abs(max(scale * fractions) / self.reach - 1) < 0.01]
        if self.reach == 1 or not fitting:
            fitting = [scale for scale in scales if 0.8 < max(scale * fractions) < 1.1]
        on_both_axes = [scale for scale in fitting if min(scale * fractions) > 0.8 * self.reach]
        return on_both_axes or fitting
