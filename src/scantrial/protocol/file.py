"""A protocol in a console's terms, as a file of its own."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import tomli_w
from pydantic import Field, field_validator

from scantrial.base.errors import InputError
from scantrial.base.files import read_toml, write_text
from scantrial.base.settings import Settings, normalise_keys, validate_settings
from scantrial.data.phase_direction import PhaseDirection
from scantrial.protocol.coils import Coils
from scantrial.protocol.protocol import Protocol, adc_length, with_shortest_times
from scantrial.protocol.sampling import Console, SamplingSettings, with_sampling
from scantrial.protocol.scanner import NamedScanner, Scanner
from scantrial.protocol.sequence import GEOMETRY_KEYS, FieldOfViewMm, Millimetres, PulseSequence


class Geometry(Settings):
    """The slices of a protocol. Pixels are square.

    Attributes:
        fov_mm: the field of view: one number, or along the readout and then along the phase
            encoding.
        base_resolution: the samples along the readout.
        slices, slice_mm, gap_mm: the number of slices, their thickness and the gap between them.
        phase_direction: the patient's axis that is phase-encoded. By default it is the scans' own.
    """

    fov_mm: FieldOfViewMm = (230, 230)
    base_resolution: int = Field(256, ge=16, le=4096)
    slices: int = Field(24, ge=1, le=4096)
    slice_mm: Millimetres = 5
    gap_mm: float = Field(0, ge=0, le=100)
    phase_direction: PhaseDirection | None = None

    @property
    def voxel_mm(self) -> tuple[float, float, float]:
        """The spacing of the pixels, twice, and of the slices."""
        pixel_mm = self.fov_mm[0] / self.base_resolution
        return pixel_mm, pixel_mm, self.slice_mm + self.gap_mm


class ProtocolFile(Settings):
    """A scanner, a sequence, its geometry and its sampling.

    Attributes:
        name: the heading of its card. By default it is the file's name.
        scanner: a preset, a scanner's file or a table, which must state a field.
        sequence: its timing and contrast.
        geometry: its field of view and slices. In a trial only its voxel counts.
        sampling: what is measured. Its `kind` is `cartesian` unless it says otherwise.
        coils: by default they are the scans' own, or eight simulated ones for parallel imaging.
    """

    name: str | None = None
    scanner: NamedScanner
    sequence: PulseSequence = PulseSequence()
    geometry: Geometry = Geometry()
    sampling: SamplingSettings = Console(kind="cartesian")
    coils: Coils | None = None

    @field_validator("sampling", mode="before")
    @classmethod
    def _cartesian_by_default(cls, table: Any) -> Any:
        return {"kind": "cartesian"} | normalise_keys(table) if isinstance(table, dict) else table

    @field_validator("sequence")
    @classmethod
    def _has_no_geometry(cls, sequence: PulseSequence) -> PulseSequence:
        if keys := sorted(sequence.model_fields_set & Geometry.model_fields.keys()):
            raise ValueError(f"move {keys[0]} to the table [geometry].")
        return sequence

    @classmethod
    def read(cls, path: Path) -> Self:
        return validate_settings(cls, {"name": path.stem} | normalise_keys(read_toml(path)), path)

    def write(self, path: Path) -> None:
        table = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        write_text(path, tomli_w.dumps(table))

    def timing_keys(self, scanner: Scanner) -> dict[str, object]:
        """Return its sequence over the scanner's, with its gap and phase direction."""
        keys = (scanner.sequence or PulseSequence()).under(self.sequence)
        keys = {key: value for key, value in keys.items() if key not in GEOMETRY_KEYS}
        return keys | self.geometry.model_dump(
            include={"gap_mm", "phase_direction"}, exclude_none=True
        )

    def build(self, folder: Path = Path()) -> Protocol:
        """Return the protocol just as it is stated, or raise if its scanner cannot play it.

        Args:
            folder: what the names of files are relative to.
        """
        scanner, geometry = self.scanner.resolved(folder), self.geometry
        if not scanner.field_t:
            raise InputError('scanner: give its field_t, or a preset such as "3T".')
        keys = self.timing_keys(scanner) | geometry.model_dump(include=GEOMETRY_KEYS)
        sequence = validate_settings(PulseSequence, keys, "sequence")
        width = max(round(geometry.fov_mm[1] / geometry.voxel_mm[1]), 8)
        lines = np.arange(width) - width // 2
        protocol = Protocol(
            matrix=(adc_length(geometry.base_resolution, scanner), width),
            available=(lines[0], lines[-1]),
            lines=((lines.tolist(),),),
            coils=self.coils,
            scanner=scanner.model_copy(update={"voxel_mm": geometry.voxel_mm}),
            sequence=sequence,
        )
        protocol = with_sampling(protocol, self.sampling, folder, np.random.default_rng(0))
        return with_shortest_times(protocol, protocol.timing())
