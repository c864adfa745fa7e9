"""The scanner that an arm is simulated on: its settings, presets and files."""

from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BeforeValidator, Field, model_validator

from scantrial.base.errors import InputError, suggest
from scantrial.base.files import expanded, read_toml, write_text
from scantrial.base.settings import Settings, validated
from scantrial.physics.off_resonance import Magnet
from scantrial.physics.relaxation import Relaxation, relaxation_at
from scantrial.protocol.gradients import Limits
from scantrial.protocol.sequence import Millimetres, PulseSequence

VERSION = 1
# Intensities relative to the tissue level, at which `Scanner.contrast` gives the new ones.
CONTRAST_KNOTS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3)
# The SNR of FLAIR in 1 mm3 after 1 s of sampling, at this field. Below it the coil's own noise
# dominates and SNR goes as the field to the 7/4; above it the body's does, and SNR is linear.
_ANCHOR_SENSITIVITY, _ANCHOR_T = 2.0, 0.3

Size = Annotated[float, Field(ge=0, le=100)]
Share = Annotated[float, Field(ge=-3, le=3)]
Widths = tuple[Size, Size]  # a Gaussian's SD in mm, within the slice and across slices
_PRESETS = resources.files("scantrial.protocol") / "scanners"


class Empirical(Settings):
    """Noise that is added to images, before the blur and after it.

    Each amount is an SD before that noise's own smoothing, relative to the tissue level or to the
    SD within the brain. Then the image is cut off at `resolution_mm`, and `grain` is added.
    """

    first_noise: Size = 0
    first_mm: Widths = (0, 0)
    second_noise: Size = 0
    second_mm: Widths = (0, 0)
    relative_to: Literal["level", "sd"] = "level"
    resolution_mm: tuple[Millimetres, Millimetres] | None = None
    grain: Size = 0
    brain_only: bool = False


class Tissue(Settings):
    name: str
    density: float = Field(ge=0, le=10)
    t1_ms: float = Field(gt=0)
    t2_ms: float = Field(gt=0)


class Scanner(Settings):
    """What it leaves out stays as in the source scans. docs/scanners.md explains each key."""

    preset: str | None = None
    name: str | None = None
    version: int = Field(VERSION, ge=1)
    sources: str | None = None
    gradient_mt_m: float = Field(50, ge=0.1, le=10_000)
    slew_t_m_s: float = Field(150, ge=0.1, le=100_000)
    snr: float | None = Field(None, gt=0)
    field_t: float | None = Field(None, ge=0.001, le=30)
    sensitivity: float | None = Field(None, gt=0)
    inhomogeneity_hz: float = Field(0, ge=0, le=5000)
    vertical_field: bool = False
    voxel_mm: tuple[Millimetres, Millimetres, Millimetres] | None = None
    slice_edge: float = Field(0, ge=0, le=2)
    blur_mm: Widths = (0, 0)
    contrast: tuple[Size, ...] = ()
    contrast_from: str | None = None
    shading: tuple[Share, Share, Share] = (0, 0, 0)
    tissues: tuple[Tissue, ...] = ()
    empirical: Empirical | None = None
    sequence: PulseSequence | None = None
    seen: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.version > VERSION:
            raise ValueError("it was written by a newer scantrial. Upgrade scantrial.")
        if len(self.contrast) not in (0, len(CONTRAST_KNOTS)):
            raise ValueError(f"contrast: give the new intensity at each of {CONTRAST_KNOTS}.")
        if self.empirical and (self.snr or self.sensitivity or self.magnet):
            raise ValueError("an empirical scanner has its own noise, and takes no SNR or field.")
        return self

    @property
    def limits(self) -> Limits:
        return Limits(self.gradient_mt_m, self.slew_t_m_s)

    @property
    def magnet(self) -> Magnet | None:
        if not (self.field_t or self.inhomogeneity_hz):
            return None
        return Magnet(self.field_t, self.inhomogeneity_hz, self.vertical_field)

    @property
    def remakes_images(self) -> bool:
        """Whether it starts from the source's magnitude images, and not from its k-space."""
        changes = (self.field_t, self.voxel_mm, self.contrast, self.tissues, self.empirical)
        return any(changes) or any(self.blur_mm + self.shading)

    @property
    def relaxation(self) -> dict[str, Relaxation]:
        """By tissue. Empty if neither a field nor any tissue is stated."""
        own = {t.name.lower(): Relaxation(t.density, t.t1_ms, t.t2_ms) for t in self.tissues}
        return (relaxation_at(self.field_t) if self.field_t else {}) | own

    def full_scan_snr(self, voxel_mm3: float, sampling_s: float) -> float | None:
        """Of tissue, with one average, where the whole scan samples a voxel for this long."""
        sensitivity = self.sensitivity
        if self.field_t and not sensitivity:
            ratio = self.field_t / _ANCHOR_T
            sensitivity = _ANCHOR_SENSITIVITY * min(ratio, ratio**1.75)
        return self.snr or (sensitivity and sensitivity * voxel_mm3 * sampling_s**0.5)

    def resolved(self, folder: Path = Path(), over: "Scanner | None" = None) -> "Scanner":
        """These keys over those of its preset or file, or else over another scanner's."""
        base = _load(self.preset, folder) if self.preset else over or Scanner()
        own = self.model_dump(exclude_unset=True, exclude_none=True, exclude={"preset"})
        table = base.model_dump(exclude_unset=True) | own
        if self.sequence and base.sequence:
            table["sequence"] = base.sequence.under(self.sequence)
        if self.empirical and base.empirical:
            table["empirical"] = base.empirical.model_dump() | own["empirical"]
        if "contrast" in own and "contrast_from" not in own:
            table["contrast_from"] = None
        return validated(Scanner, table, "scanner")

    def write(self, path: Path) -> None:
        """As a TOML file, which a study or `simulate` can name."""
        table = {"version": self.version} | self.model_dump(exclude_defaults=True)
        write_text(path, tomli_w.dumps(table))


def presets() -> list[str]:
    return sorted(path.name.removesuffix(".toml") for path in _PRESETS.iterdir())


def is_preset(name: str) -> bool:
    """Whether a scanner's name is that of a preset, in any spelling, and not that of a file."""
    return name.replace(" ", "").casefold() in map(str.casefold, presets())


def _load(name: str, folder: Path) -> Scanner:
    known = {preset.casefold(): preset for preset in presets()}
    path = folder / expanded(name)
    if preset := known.get(name.replace(" ", "").casefold()):
        path = Path(str(_PRESETS / f"{preset}.toml"))
    elif not path.is_file():
        raise InputError(f"there is no scanner preset or file '{name}'. {suggest(name, presets())}")
    if not (table := read_toml(path)):
        raise InputError(f"{path} is empty. State at least one key, such as snr = 10.")
    scanner = validated(Scanner, {"name": path.stem} | table, path)
    if scanner.preset is None:
        return scanner
    if not is_preset(scanner.preset):
        raise InputError(f"{path}: preset: a file can build on one of {', '.join(presets())}.")
    return scanner.resolved()


def _from_name(given: Any) -> Any:
    return {"preset": given} if isinstance(given, str) else given


NamedScanner = Annotated[Scanner, BeforeValidator(_from_name)]
