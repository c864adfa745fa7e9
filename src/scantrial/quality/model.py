"""A quality model: a network for noise, one for motion, and the ruler that reads them."""

import hashlib
from collections.abc import Iterable
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from scantrial.base.errors import InputError
from scantrial.base.files import Document, PathLike, replacing
from scantrial.data.scan import Scan, check_finite
from scantrial.networks.gdn import GdnNetwork, decibels
from scantrial.quality.expected import Expected
from scantrial.quality.motion import MotionNetwork, marks_of
from scantrial.quality.ruler import Ruler
from scantrial.quality.tissue import Levelled, has_anatomy, levelled
from scantrial.quality.verdicts import Measures, judged
from scantrial.report.quality import Assessment

__all__ = ["Assessment", "Expected", "QualityModel"]

SHIPPED = Path(__file__).with_name("shipped")
RULER = "ruler"
_WEIGHTS = "quality.safetensors"
_MOST_FRAMES, _MOST_EXPECTED, _RULER_DRAWS = 4, 32, 4
_PIXELS_AT_ONCE = 2**19  # what stays in the processor's cache
Images = Tensor | NDArray[np.float32]


class QualityCard(Document):
    """`basis` says what the scores were calibrated on, and `scans` are the fingerprints of those
    that it was trained on."""

    KIND: ClassVar[str] = "quality-model"
    FILE: ClassVar[str] = "quality.json"

    basis: str
    calibrated: bool
    scans: list[str]


class QualityModel:
    """Says whether images are good enough. No intensity scale or matrix is assumed."""

    def __init__(self, card: QualityCard, noise: GdnNetwork, motion: MotionNetwork) -> None:
        self.card = card
        self.noise = _frozen(noise).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.motion = _frozen(motion)
        self.ruler: Ruler

    @classmethod
    def load(cls, folder: PathLike | None = None, ruler: PathLike | None = None) -> Self:
        """The model in a folder, or the shipped one. It uses its own ruler unless given another."""
        path = SHIPPED if folder is None else Path(folder)
        card = QualityCard.read(path)
        with torch.random.fork_rng(devices=[]):
            noise, motion = GdnNetwork(), MotionNetwork()
        read_weights(path / _WEIGHTS, nn.ModuleDict({"noise": noise, "motion": motion}))
        model = cls(card, noise, motion)
        model.use_ruler(path / RULER if ruler is None else Path(ruler))
        return model

    def save(self, folder: Path) -> None:
        """Write the card and the weights. The ruler has a folder of its own within."""
        write_weights(
            folder / _WEIGHTS, nn.ModuleDict({"noise": self.noise, "motion": self.motion})
        )
        self.card.write(folder)

    @property
    def fingerprint(self) -> str:
        """Changes if the scores could."""
        return hashlib.sha256(_packed(self.noise)).hexdigest()[:24]

    def use_ruler(self, folder: Path, ruler: Ruler | None = None) -> None:
        """Take the ruler in a folder, and score its levels if another model last did."""
        ruler = ruler or Ruler.read(folder)
        if ruler.scored_by != self.fingerprint:
            draws = [self.score(ruler.images(folder, seed)) for seed in range(_RULER_DRAWS)]
            scores = torch.stack(draws).mean(dim=0).tolist()
            ruler = ruler.model_copy(update={"scores": scores, "scored_by": self.fingerprint})
        if min(np.diff(ruler.scores)) <= 0:
            raise InputError(
                f"{folder}: this model's scores do not rise along the ruler. Make the ruler from "
                "a cleaner scan, or train the model for more steps."
            )
        self.ruler = ruler

    def score(self, images: Tensor) -> Tensor:
        """(batch,) the noise score of magnitudes (batch, rows, columns), on their device.

        It is differentiable in the images, so its negative is a training loss. Alone, that
        rewards blur: add it to a loss that holds the image to the truth.
        """
        with torch.autocast(images.device.type, enabled=False):
            return self._scores(levelled(images.float()))

    def _scores(self, seen: Levelled) -> Tensor:
        network = self.noise if seen.images.is_cpu else deepcopy(self.noise).to(seen.images.device)
        count = max(_PIXELS_AT_ONCE // seen.images[0].numel(), 1)
        parts = zip(seen.images.split(count), seen.tissue.split(count), strict=True)
        return decibels(torch.cat([network(*part) for part in parts]))

    @torch.no_grad()
    def measure(self, images: Images) -> Measures:
        """The scores, with no verdict, of one volume of magnitudes (slices, rows, columns)."""
        with torch.autocast("cpu", enabled=False):
            seen = levelled(_volume(images))
            kept = has_anatomy(seen)
            scores, logits = torch.full((2, len(kept)), torch.nan)
            if kept.any():
                seen = seen if kept.all() else Levelled(*(part[kept] for part in seen))
                scores[kept] = self._scores(seen)
                logits[kept] = self.motion(*marks_of(seen.images)).logsumexp(dim=1)
        return Measures(scores, logits)

    def assess(self, source: Scan | Images, expected: Expected | None = None) -> Assessment:
        """The verdict on a scan, or on one volume of magnitudes (slices, rows, columns).

        It is by the ruler, or by what is `expected` of a short acquisition. Of a scan, up to four
        frames are averaged, and the worst contrast is given.
        """
        if not isinstance(source, Scan):
            return judged(self.measure(source), self.ruler, expected)
        found = []
        for contrast in source.image().swapaxes(0, 1):
            frames = contrast.swapaxes(0, 1)[:: -(-contrast.shape[1] // _MOST_FRAMES)]
            parts = zip(*map(self.measure, frames), strict=True)
            means = Measures(*(torch.stack(part).nanmean(dim=0) for part in parts))
            found.append(judged(means, self.ruler, expected))
        return min(found, key=lambda assessment: assessment.rank)

    def expect(self, volumes: Iterable[Images]) -> Expected:
        """What to expect of an acquisition, from the images that it gives of training patients.

        Only the first 32 volumes (slices, rows, columns) are drawn from the iterable.
        """
        measured = (self.measure(volume) for volume in islice(volumes, _MOST_EXPECTED))
        whole = [own.overall() for own in measured if own.scores.isfinite().any()]
        if not whole:
            raise InputError(
                "None of the images holds anatomy, so nothing can be expected of them."
            )
        return Expected.of(*zip(*whole, strict=True))


def _volume(images: Images) -> Tensor:
    volume = images.detach().cpu() if isinstance(images, Tensor) else torch.tensor(images.copy())
    if volume.ndim != 3 or not len(volume) or min(volume.shape[1:]) < 4:
        raise InputError(
            f"Quality needs images (slices, rows, columns) of 4 x 4 or more, not {(*volume.shape,)}."
        )
    volume = volume.abs().float()
    check_finite(volume.max().numpy())
    return volume


def _frozen(network: nn.Module) -> nn.Module:
    return network.eval().requires_grad_(False)


def _packed(network: nn.Module) -> bytes:
    return save({name: value.contiguous() for name, value in network.state_dict().items()})


def write_weights(path: Path, network: nn.Module) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(_packed(network))


def read_weights(path: Path, network: nn.Module) -> None:
    try:
        network.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError):
        raise InputError(f"{path} is missing or damaged. Copy or train the model again.") from None
