"""An arm, as a study file states it."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from scantrial.acquisition.coil_array import Coils
from scantrial.acquisition.imperfections import Imperfections
from scantrial.acquisition.sampling import Learned, Loupe, Sampling, Searched, Shots
from scantrial.acquisition.scanner import NamedScanner
from scantrial.acquisition.sequence import PulseSequence
from scantrial.base.settings import Fraction, Settings
from scantrial.learning.imaging import Learn
from scantrial.learning.loop import Training
from scantrial.readers import ReaderSettings
from scantrial.readers.pooling import Pooling
from scantrial.recon import ReconstructionSettings
from scantrial.recon.cine import InterpolationSettings
from scantrial.recon.transformer import TransformerForm

Contrast = str | Annotated[int, Field(ge=0)]
Frames = Annotated[int, Field(ge=2, le=256)]
Rate = Annotated[Fraction, Field(gt=0)]
AnyPooling = Annotated[Pooling, BeforeValidator(lambda v: v.lower() if isinstance(v, str) else v)]


class Arm(Settings):
    """One way to scan and read. What it leaves out comes from the study's own tables."""

    sampling: Sampling
    learn: Learn | None = None
    scanner: NamedScanner | None = None
    imperfections: Imperfections | None = None
    lesion_contrast: Fraction = 1
    sequence: PulseSequence | None = None
    reconstruction: ReconstructionSettings | None = None
    reader: ReaderSettings | None = None
    pooling: AnyPooling | None = None
    training: Training = Training()
    train_rates: tuple[Rate, Rate] | None = None
    start_from: str | None = None
    coils: Coils | None = None
    contrast: (
        Contrast | Annotated[tuple[Contrast, ...], Field(min_length=1, max_length=8)] | None
    ) = None
    frame: int | None = Field(None, ge=0)
    frames: Frames | None = None
    outlines: bool = True

    @property
    def contrasts(self) -> tuple[str | int | None, ...]:
        return self.contrast if isinstance(self.contrast, tuple) else (self.contrast,)

    @property
    def learns_with_reader(self) -> bool:
        """Whether its sampling is learned by gradient from the diagnosis."""
        return isinstance(self.sampling, Learned) or bool(self.learn and self.learn.goal != "image")

    @property
    def learns_for_image(self) -> bool:
        return isinstance(self.sampling, Loupe) or bool(self.learn and self.learn.goal == "image")

    @property
    def needs_finding(self) -> bool:
        searched = isinstance(self.sampling, Searched)
        reads = self.reader or self.pooling or self.train_rates or self.start_from
        return bool(searched or reads or self.learns_with_reader or len(self.contrasts) > 1)

    @model_validator(mode="before")
    @classmethod
    def _misplaced(cls, given: Any) -> Any:
        keys = [str(key).lower() for key in given] if isinstance(given, dict) else []
        if "rate" in keys:
            raise ValueError('put the rate inside: sampling = { kind = "centre", rate = 0.08 }')
        if any(key[:1].isdigit() for key in keys):
            raise ValueError('a name with a point in it needs quotes, as in [arms."centre-2.5"].')
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        shots = isinstance(self.sampling, Shots)
        if self.learn and not shots:
            raise ValueError('learn needs a trajectory to start from, such as sampling = "radial".')
        learned = self.learns_with_reader or self.learns_for_image
        if self.train_rates and (shots or learned or self.reconstruction):
            raise ValueError(
                "train_rates is for given or searched lines, read with no reconstruction. Drop it."
            )
        if self.frames and self.frame is not None:
            raise ValueError("give either one frame to read, or a cine's number of frames.")
        reads_lines = isinstance(self.reader, TransformerForm) and not self.reconstruction
        methods = (self.reconstruction, self.learn and self.learn.reconstruction)
        fills_lines = any(isinstance(m, TransformerForm | InterpolationSettings) for m in methods)
        if (shots and (reads_lines or fills_lines)) or (
            self.learns_with_reader and isinstance(self.reader, TransformerForm)
        ):
            raise ValueError(
                "the transformer and interpolation fill in given lines. For this sampling, use "
                'reader = "unet", or another reconstruction.'
            )
        if len(self.contrasts) > 1 and (shots or self.learns_for_image or self.reconstruction):
            raise ValueError(
                "several contrasts are read from lines, with no reconstruction. Give one contrast."
            )
        return self
