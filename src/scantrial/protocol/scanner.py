"""The scanner that an arm is simulated on: its settings, presets and files."""

from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BeforeValidator, Field, model_validator

from scantrial.base.errors import InputError, suggest
from scantrial.base.files import expand_home, read_toml, write_text
from scantrial.base.settings import Settings, validate_settings
from scantrial.physics.magnet import Magnet
from scantrial.physics.relaxation import Relaxation, relaxation_at
from scantrial.protocol.gradients import GradientLimits
from scantrial.protocol.safety import SafetyLimits, read_site_limits
from scantrial.protocol.sequence import Millimetres, PulseSequence
from scantrial.protocol.vendors import VendorName

VERSION = 1
# Intensities relative to the tissue level, at which `Scanner.contrast` gives the new ones.
CONTRAST_KNOTS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3)
# The SNR of FLAIR in 1 mm3 after 1 s of sampling, at this field. Below it the coil's own noise
# dominates and SNR goes as the field to the 7/4; above it the body's does, and SNR is linear.
_ANCHOR_SENSITIVITY, _ANCHOR_T = 2.0, 0.3

_NonNegative = Annotated[float, Field(ge=0, le=100)]
_ShadingWeight = Annotated[float, Field(ge=-3, le=3)]
Widths = tuple[
    _NonNegative, _NonNegative
]  # a Gaussian's SD in mm, within the slice and across slices
_PRESETS = resources.files("scantrial.protocol") / "scanners"


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


class Empirical(Settings):
    """Noise that is added to images, before the blur and after it.

    Attributes:
        first_noise, first_mm: the SD of noise that is added before the blur, and the widths that it
            is smoothed by within and across slices.
        second_noise, second_mm: the same, for noise that is added after the blur.
        relative_to: the unit of those SDs: the tissue's level, or the SD within the brain.
        resolution_mm: the acquired pixel, at which an interpolated image is cut off.
        grain: the SD of white noise that is added after that cut-off.
        brain_only: whether only the brain is kept, as morphology finds it.
    """

    first_noise: _NonNegative = 0
    first_mm: Widths = (0, 0)
    second_noise: _NonNegative = 0
    second_mm: Widths = (0, 0)
    relative_to: Literal["level", "sd"] = "level"
    resolution_mm: tuple[Millimetres, Millimetres] | None = None
    grain: _NonNegative = 0
    brain_only: bool = False


class Tissue(Settings):
    """A tissue's proton density and relaxation times, in place of those that the field implies.

    Attributes:
        name: the tissue: white, grey, csf, lesion, or fat, which may be called scalp.
        density: its proton density, where water's is 1.
        t1_ms, t2_ms: its relaxation times.
    """

    name: str
    density: float = Field(ge=0, le=10)
    t1_ms: float = Field(gt=0)
    t2_ms: float = Field(gt=0)


class Scanner(Settings):
    """A scanner to simulate: its gradients, noise, field, resolution and contrast.

    What it leaves out stays as in the source scans.

    Attributes:
        preset: the name of a preset or of a scanner's file. The other keys override its values.
        name, sources: what the report calls the scanner, and where its values come from.
        version: the format of a scanner's file.
        gradient_mt_m, slew_t_m_s: the gradients' greatest amplitude and slew rate.
        vendor: whose Pulseq interpreter is to play the exported file.
        safety: the limits on nerve stimulation, acoustic resonances and RF power.
        site_file: a Siemens `.asc` file, from which the nerve model and resonances are read.
        snr: the signal-to-noise ratio of tissue in the reference protocol, if fully sampled with
            one average. Other protocols scale from it with voxel volume and sampling time.
        field_t: the field strength, which sets the default noise, the relaxation times and the
            concomitant fields.
        sensitivity: the SNR in 1 mm³ after 1 s of sampling, in place of that which the field
            implies.
        inhomogeneity_hz: the largest off-resonance 100 mm from the centre, as a second-order
            harmonic.
        vertical_field: whether the field runs down the image's rows, as in open magnets, and not
            along the slice's normal.
        voxel_mm: the spacing of rows, columns and slices. The scans' own is the finest possible.
        slice_edge: the SD of the slice profile's edges, as a fraction of its thickness.
        blur_mm: the SD of a Gaussian blur, within the slice and across slices.
        contrast: the new intensity at 0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2 and 3 times the tissue's
            level. Outside the brain it only darkens.
        contrast_from: the origin of that curve, for the report.
        shading: the brightness that is added for each unit of down, down² and across², where a unit
            is 80 mm from the brain's centre.
        tissues: properties of tissues, in place of those that the field implies.
        empirical: noise that is added to the images, in place of a field or an SNR.
        sequence: the scanner's own timing, which an arm that names the scanner takes. The study's
            `[sequence]` overrides that of the study's scanner.
        seen: the fingerprints of the scans that it was fitted to, which no study may test.

    Example:
        >>> Scanner(preset="64mT", snr=12).resolved().field_t
        0.064
    """

    preset: str | None = None
    name: str | None = None
    version: int = Field(VERSION, ge=1)
    sources: str | None = None
    gradient_mt_m: float = Field(50, ge=0.1, le=10_000)
    slew_t_m_s: float = Field(150, ge=0.1, le=100_000)
    vendor: Annotated[VendorName, BeforeValidator(_lower_case)] | None = None
    safety: SafetyLimits = SafetyLimits()
    site_file: str | None = None
    snr: float | None = Field(None, gt=0)
    field_t: float | None = Field(None, ge=0.001, le=30)
    sensitivity: float | None = Field(None, gt=0)
    inhomogeneity_hz: float = Field(0, ge=0, le=5000)
    vertical_field: bool = False
    voxel_mm: tuple[Millimetres, Millimetres, Millimetres] | None = None
    slice_edge: float = Field(0, ge=0, le=2)
    blur_mm: Widths = (0, 0)
    contrast: tuple[_NonNegative, ...] = ()
    contrast_from: str | None = None
    shading: tuple[_ShadingWeight, _ShadingWeight, _ShadingWeight] = (0, 0, 0)
    tissues: tuple[Tissue, ...] = ()
    empirical: Empirical | None = None
    sequence: PulseSequence | None = None
    seen: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.version > VERSION:
            raise ValueError("it was written by a newer scantrial. Upgrade scantrial.")
        if len(self.contrast) not in (0, len(CONTRAST_KNOTS)):
            raise ValueError(f"contrast: give the new intensity at each of {CONTRAST_KNOTS}.")
        if self.empirical and (self.snr or self.sensitivity or self.magnet):
            raise ValueError("an empirical scanner has its own noise, and takes no SNR or field.")
        return self

    @property
    def limits(self) -> GradientLimits:
        return GradientLimits(self.gradient_mt_m, self.slew_t_m_s)

    @property
    def magnet(self) -> Magnet | None:
        if not (self.field_t or self.inhomogeneity_hz):
            return None
        return Magnet(self.field_t, self.inhomogeneity_hz, self.vertical_field)

    @property
    def simulates_low_field(self) -> bool:
        """Whether it starts from the source's magnitude images, and not from its k-space."""
        changes = (self.field_t, self.voxel_mm, self.contrast, self.tissues, self.empirical)
        return any(changes) or any(self.blur_mm + self.shading)

    @property
    def relaxation(self) -> dict[str, Relaxation]:
        """Each tissue's relaxation. It is empty if neither a field nor any tissue is stated."""
        at_field = relaxation_at(self.field_t) if self.field_t else {}
        return at_field | {
            tissue.name.lower(): Relaxation(tissue.density, tissue.t1_ms, tissue.t2_ms)
            for tissue in self.tissues
        }

    def full_scan_snr(self, voxel_mm3: float, sampling_s: float) -> float | None:
        """Return the SNR of tissue with one average: sensitivity x volume x sqrt(sampling time).

        A stated `snr` takes its place. The result is None if the scanner adds no thermal noise.
        """
        sensitivity = self.effective_sensitivity
        return self.snr or (sensitivity and sensitivity * voxel_mm3 * sampling_s**0.5)

    @property
    def effective_sensitivity(self) -> float | None:
        """The SNR in 1 mm3 after 1 s of sampling: as stated, or else as the field implies."""
        if self.sensitivity or not self.field_t:
            return self.sensitivity
        ratio = self.field_t / _ANCHOR_T
        return _ANCHOR_SENSITIVITY * min(ratio, ratio**1.75)

    def resolved(self, folder: Path = Path(), over: "Scanner | None" = None) -> "Scanner":
        """Return the scanner with what it leaves out filled in from its preset or file.

        Args:
            folder: what the name of a file is relative to.
            over: the scanner to fill it in from, if it names no preset.
        """
        base = _load(self.preset, folder) if self.preset else over or Scanner()
        overrides = self.model_dump(exclude_unset=True, exclude_none=True, exclude={"preset"})
        table = base.model_dump(exclude_unset=True) | overrides
        if self.sequence and base.sequence:
            table["sequence"] = base.sequence.under(self.sequence)
        if self.empirical and base.empirical:
            table["empirical"] = base.empirical.model_dump() | overrides["empirical"]
        safety = base.safety.model_dump(exclude_unset=True)
        if site_file := table.pop("site_file", None):
            safety |= read_site_limits(folder / expand_home(site_file)).model_dump(
                exclude_unset=True
            )
        if safety:
            table["safety"] = safety | overrides.get("safety", {})
        if table.get("field_t") != base.field_t and base.name and "name" not in overrides:
            table["name"] = format_field(table["field_t"], "")  # The old one tells of a field.
        if "contrast" in overrides and "contrast_from" not in overrides:
            table["contrast_from"] = None
        return validate_settings(Scanner, table, "scanner")

    def write(self, path: Path) -> None:
        """Write the scanner as a TOML file, which a study or `simulate` can name."""
        table = {"version": self.version} | self.model_dump(exclude_defaults=True)
        write_text(path, tomli_w.dumps(table))


def format_field(field_t: float, space: str = " ") -> str:
    """Return a field strength as it is usually written, such as "64 mT" or "0.55 T"."""
    return f"{1000 * field_t:.3g}{space}mT" if field_t < 0.2 else f"{field_t:.3g}{space}T"


def preset_names() -> list[str]:
    return sorted(path.name.removesuffix(".toml") for path in _PRESETS.iterdir())


def is_preset(name: str) -> bool:
    """Whether a scanner's name is that of a preset, in any spelling, and not that of a file."""
    return _find_preset(name) is not None


def _find_preset(name: str) -> Path | None:
    for preset in preset_names():
        if preset.casefold() == name.replace(" ", "").casefold():
            return Path(str(_PRESETS / f"{preset}.toml"))
    return None


def _load(name: str, folder: Path) -> Scanner:
    path = _find_preset(name) or folder / expand_home(name)
    if not path.is_file():
        hint = suggest(name, preset_names())
        raise InputError(f"there is no scanner preset or file '{name}'. {hint}")
    if not (table := read_toml(path)):
        raise InputError(f"{path} is empty. State at least one key, such as snr = 10.")
    scanner = validate_settings(Scanner, {"name": path.stem} | table, path)
    if scanner.preset and not is_preset(scanner.preset):
        names = ", ".join(preset_names())
        raise InputError(f"{path}: preset: a file can build on one of {names}.")
    return scanner.resolved(path.parent)


def _from_name(value: Any) -> Any:
    return {"preset": value} if isinstance(value, str) else value


NamedScanner = Annotated[Scanner, BeforeValidator(_from_name)]
