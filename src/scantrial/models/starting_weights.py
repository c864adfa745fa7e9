"""The file that a reader's `weights` names: ImageNet's, or an earlier model's."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from scantrial.base.errors import InputError, prefix_errors
from scantrial.models.card import ModelCard
from scantrial.models.model import read_weights
from scantrial.models.readers import ReaderSettings
from scantrial.models.readers.base import Reader
from scantrial.models.readers.classifier import BackboneSettings
from scantrial.networks import LAYOUTS
from scantrial.networks.pretrained import find_weights


@dataclass(frozen=True)
class StartingWeights:
    """A safetensors file, and the card beside it if it is a model's."""

    path: Path
    content_fingerprint: str
    card: ModelCard | None

    @property
    def seen(self) -> list[str]:
        """The names of the scans that these weights were trained on, as far as they are known."""
        return self.card.seen if self.card else []

    def load_into(self, reader: Reader) -> None:
        try:
            weights = (
                read_weights(self.path.parent, self.card) if self.card else load_file(self.path)
            )
        except SafetensorError:
            raise InputError(
                f"{self.path} is not a safetensors file. Other formats, such as PyTorch's .pt, are "
                "never loaded. Convert it with safetensors.torch.save_file."
            ) from None
        with prefix_errors(self.path):
            reader.load_pretrained(weights)


def find_starting_weights(settings: ReaderSettings, folder: Path) -> StartingWeights | None:
    """Return the weights that a reader's settings name. A path is relative to `folder`."""
    layout = LAYOUTS[settings.backbone] if isinstance(settings, BackboneSettings) else None
    path = find_weights(settings.weights or "none", layout.imagenet if layout else None, folder)
    if path is None:
        return None
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return StartingWeights(path, checksum, None if layout else ModelCard.read(path.parent))
