"""`model.json`: all of a model but its weights."""

from typing import ClassVar

from pydantic import ConfigDict, Field

from scantrial.base import version
from scantrial.base.files import MODEL_FILE, Document
from scantrial.models.checks.training_scans import TrainingScans
from scantrial.models.quality_baseline import QualityBaseline
from scantrial.models.readers import ReaderSettings
from scantrial.models.readers.base import ReaderShape
from scantrial.models.targets import AnyTarget
from scantrial.models.targets.segmentation import SegmentationTarget
from scantrial.protocol.protocol import Protocol
from scantrial.recon import ReconstructionSettings


class ModelCard(Document):
    """A model's protocol, the settings of its networks, and its decision rules.

    Attributes:
        seen: names of the scans that it saw, from which no patient can be told.
        training_scans: what new scans are checked against.
        quality: what its images ordinarily score with the quality model of `quality_edition`.
        pretraining_psnr: with which its pre-trained core restored the validation scans.
        weights_sha256: the checksum of the weights' file, which `Model.save` fills in.
    """

    KIND: ClassVar[str] = "model"
    FILE: ClassVar[str] = MODEL_FILE
    VERSION: ClassVar[int] = 4
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    scantrial: str = version.VERSION
    arm: str = ""
    protocol: Protocol = Field(alias="acquisition")
    reconstruction: ReconstructionSettings | None = None
    reader: ReaderSettings | None = None
    targets: list[AnyTarget] = Field(default_factory=list)
    seen: list[str] = Field(default_factory=list)
    training_scans: TrainingScans | None = None
    quality: QualityBaseline | None = None
    quality_edition: str | None = None
    pretraining_psnr: float | None = None
    weights_sha256: str | None = None

    @property
    def target_names(self) -> list[str]:
        return [name for target in self.targets for name in target.names]

    @property
    def segmentation(self) -> SegmentationTarget | None:
        """The target that is a segmentation, if there is one."""
        return next((t for t in self.targets if isinstance(t, SegmentationTarget)), None)

    @property
    def structures(self) -> list[tuple[int, ...]]:
        """The mask values of each class that the reader segments, without the background."""
        return self.segmentation.structures if self.segmentation else []

    @property
    def mapped_targets(self) -> list[AnyTarget]:
        """The targets that have segmentations or boxes, in the order of a reader's lesion maps."""
        return [target for target in self.targets if target.has_lesion_map]

    @property
    def reader_shape(self) -> ReaderShape:
        return ReaderShape(
            logits=sum(target.logit_count for target in self.targets),
            structures=len(self.structures),
            contrasts=len(self.protocol.contrasts),
            frames=self.protocol.frames,
            mapped_logits=tuple(target.first_logit for target in self.mapped_targets),
            fov_mm=self.protocol.sequence.fov_mm or self.protocol.matrix,
        )
