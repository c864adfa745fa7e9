"""An arm, as a study file states it."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from scantrial.base.settings import Fraction, Settings
from scantrial.models.readers import ReaderSettings
from scantrial.models.readers.whole_volume import VolumeReaderOptions
from scantrial.models.targets.pooling import Pooling
from scantrial.protocol.coils import Coils
from scantrial.protocol.file import ProtocolFile
from scantrial.protocol.imperfections import Imperfections
from scantrial.protocol.masks import CENTRE_FRACTION
from scantrial.protocol.sampling import (
    Full,
    Learned,
    Loupe,
    NonCartesian,
    RandomPrior,
    SamplingSettings,
    Searched,
)
from scantrial.protocol.scanner import NamedScanner
from scantrial.protocol.sequence import PulseSequence
from scantrial.recon import ReconstructionSettings
from scantrial.recon.base import NetworkMethod
from scantrial.recon.cine_cascade import CascadeSize
from scantrial.recon.external import ExternalReconstructionSettings
from scantrial.recon.regularised import SolverSettings
from scantrial.recon.varnet import VarNetSettings
from scantrial.recon.zero_filled import RssSettings
from scantrial.training.learned_trajectories import Learn
from scantrial.training.loop import Training

Contrast = str | Annotated[int, Field(ge=0)]
Frames = Annotated[int, Field(ge=2, le=256)]
Rate = Annotated[Fraction, Field(gt=0)]
AnyPooling = Annotated[Pooling, BeforeValidator(lambda v: v.lower() if isinstance(v, str) else v)]


class Arm(Settings):
    """One way to scan and read. What it leaves out comes from the study's own tables.

    Attributes:
        protocol: a protocol's file or DICOM series, which fills in the scanner, sequence, sampling
            and coils that the arm leaves out.
        sampling: which lines, or which trajectory, is measured. By default all lines are.
        learn: what of the arm's trajectory is learned.
        scanner: the arm's own scanner. A table without `preset` adds to the study's.
        imperfections: these take the place of the study's.
        lesion_contrast: the fraction of their contrast that the lesions keep.
        sequence: keys that override the study's sequence.
        reconstruction: how images are made. By default they are made as a scanner would.
        reader: what reads the images. By default it is the study's reader.
        pooling: this takes the place of the study's.
        training: keys that override the study's training.
        train_rates: the least and the greatest rate. The reader trains under random masks at any
            rate between, and is then used with the arm's lines. Arms that differ only in those
            share it.
        start_from: an earlier arm, whose reader of the same fold is the start.
        coils: these take the place of the study's.
        contrast: which contrast is read, by name or by index from 0. A list goes to one reader.
        frame: which single frame of a cine is read, from 0. By default all are.
        frames: this takes the place of the study's.
        outlines: with false, the arm skips the outlining targets, and learns the others alone.
    """

    protocol: str | ProtocolFile | None = None
    sampling: SamplingSettings = Full(kind="full")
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
    def varies_sampling(self) -> bool:
        """Whether its sampling is learned or searched, or is drawn at random in training."""
        is_chosen = isinstance(self.sampling, Searched | Learned | Loupe)
        return bool(is_chosen or self.learn or self.train_rates)

    @property
    def fits_reconstruction(self) -> bool:
        """Whether its reconstruction is trained, or has its regularisation tuned."""
        if isinstance(self.reconstruction, SolverSettings):
            return self.reconstruction.regularisation is None
        return isinstance(self.reconstruction, NetworkMethod)

    @property
    def trains_reader(self) -> bool:
        """Whether a spelled-out arm has a reader that is trained by gradient."""
        return self.reader is not None and not isinstance(self.reader, VolumeReaderOptions)

    @property
    def reconstructs_externally(self) -> bool:
        return isinstance(self.reconstruction, ExternalReconstructionSettings)

    @property
    def needs_target(self) -> bool:
        """Whether it has a reader, or a sampling that a reader chooses."""
        reads = self.reader or self.pooling or self.train_rates or self.start_from
        return bool(reads or isinstance(self.sampling, Searched) or self.learns_with_reader)

    @property
    def centre_share(self) -> float:
        """The fraction of its random masks' lines that lie in the central block."""
        return (
            self.sampling.centre_share
            if isinstance(self.sampling, RandomPrior)
            else CENTRE_FRACTION
        )

    @property
    def design_reconstruction(self) -> ReconstructionSettings:
        """The reconstruction that a sampling is learned with for the image. LOUPE's is a VarNet."""
        if self.learn and self.learn.reconstruction:
            return self.learn.reconstruction
        if isinstance(self.reconstruction, VarNetSettings):
            return self.reconstruction
        return TypeAdapter(ReconstructionSettings).validate_python("varnet-small")

    @model_validator(mode="before")
    @classmethod
    def _misplaced(cls, table: Any) -> Any:
        keys = [str(key).lower() for key in table] if isinstance(table, dict) else []
        if "rate" in keys:
            raise ValueError('put the rate inside: sampling = { kind = "centre", rate = 0.08 }')
        if any(key[:1].isdigit() for key in keys):
            raise ValueError('a name with a point in it needs quotes, as in [arms."centre-2.5"].')
        return table

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if "sampling" not in self.model_fields_set:
            if self.protocol is None:
                raise ValueError('give it a sampling, such as "full", or a protocol file.')
            return self  # It is checked again when its protocol has been read.
        has_trajectory = isinstance(self.sampling, NonCartesian)
        if self.learn and not has_trajectory:
            raise ValueError('learn needs a trajectory to start from, such as sampling = "radial".')
        if self.train_rates and (
            has_trajectory or self.learns_with_reader or self.learns_for_image
        ):
            raise ValueError(
                "train_rates trains under random lines, which leaves no trajectory to use and no "
                "sampling to learn. Drop it, or give lines."
            )
        if self.frames and self.frame is not None:
            raise ValueError("give either one frame to read, or a cine's number of frames.")
        learns_through = self.learn and self.learn.reconstruction
        if self.varies_sampling and (
            self.reconstructs_externally
            or isinstance(learns_through, ExternalReconstructionSettings)
        ):
            raise ValueError(
                "nothing can be learned through an external reconstruction. Give a fixed sampling, "
                "and no train_rates."
            )
        methods = (self.reconstruction, self.learn and self.learn.reconstruction)
        reader_gets_samples = self.reconstruction is None or isinstance(
            self.reconstruction, RssSettings
        )
        fills_in_lines = any(method and method.fills_in_lines for method in methods) or (
            isinstance(self.reader, CascadeSize) and reader_gets_samples
        )
        if has_trajectory and fills_in_lines:
            raise ValueError(
                "a cine's networks and interpolation fill in missing Cartesian lines, and a "
                'trajectory has none. Use reader = "unet", or another reconstruction.'
            )
        return self
