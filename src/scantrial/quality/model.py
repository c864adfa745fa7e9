"""A quality model: a network for noise, one for motion, and the ruler that reads them."""

import hashlib
from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import ClassVar, Self, TypeVar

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
from scantrial.quality.artefacts import Severities, detect_artefacts
from scantrial.quality.expected import Expected
from scantrial.quality.motion import MotionNetwork, marks_of
from scantrial.quality.ruler import Ruler
from scantrial.quality.tissue import Levelled, levelled, tissue_area
from scantrial.quality.verdicts import ArtefactLimits, Measures, judged
from scantrial.report.quality import Assessment

__all__ = ["Assessment", "Expected", "QualityModel"]

SHIPPED = Path(__file__).with_name("shipped")
RULER = "ruler"
_WEIGHTS = "quality.safetensors"
_MOST_FRAMES, _MOST_EXPECTED, _RULER_DRAWS = 4, 32, 4
_LEAST_SIDE = 4
_PIXELS_AT_ONCE = 2**19  # what stays in the processor's cache
Images = Tensor | NDArray[np.float32]
_Network = TypeVar("_Network", bound=nn.Module)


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

    @cached_property
    def edition(self) -> str:
        """Changes if the motion's could too."""
        return hashlib.sha256(_packed(self.noise) + _packed(self.motion)).hexdigest()[:24]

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
                "a cleaner scan, or train the model for longer."
            )
        self.ruler = ruler

    def score(self, images: Tensor) -> Tensor:
        """(batch,) the noise score of magnitudes (batch, rows, columns), on their device.

        It is differentiable in the images.
        """
        with torch.autocast(images.device.type, enabled=False):
            return self._scores(levelled(images.float()))

    def loss(self, images: Tensor, reference: Tensor) -> Tensor:
        """The mean dB by which images (..., rows, columns) score below their reference.

        Nothing is gained by being smoother than the reference. It does not compare their content,
        so add it to a loss that does.
        """
        found, wanted = (own.abs().reshape(-1, *own.shape[-2:]) for own in (images, reference))
        return (self.score(wanted.detach()) - self.score(found)).relu().mean()

    def _scores(self, seen: Levelled) -> Tensor:
        network = self.noise if seen.images.is_cpu else deepcopy(self.noise).to(seen.images.device)
        count = max(_PIXELS_AT_ONCE // seen.images[0].numel(), 1)
        parts = zip(seen.images.split(count), seen.tissue.split(count), strict=True)
        return decibels(torch.cat([network(*part) for part in parts]))

    @torch.no_grad()
    def measure(self, images: Images) -> Measures:
        """The scores, with no verdict, of magnitudes (slices, [frames,] rows, columns).

        Of a cine, up to four frames are averaged, and each artefact is that of the worst.
        """
        with torch.autocast("cpu", enabled=False):
            scores, logits, artefacts = zip(*map(self._measure, _volumes(images)), strict=True)
        worst = torch.stack([torch.stack(frame) for frame in artefacts]).amax(dim=0)
        return Measures(
            torch.stack(scores).nanmean(dim=0),
            torch.stack(logits).nanmean(dim=0),
            Severities(*worst),
        )

    def _measure(self, volume: Tensor) -> Measures:
        seen = levelled(volume)
        area = tissue_area(seen)
        kept, artefacts = area > 0, detect_artefacts(volume, seen.level, area)
        scores, logits = torch.full((2, len(kept)), torch.nan)
        if kept.any():
            seen = seen if kept.all() else Levelled(*(part[kept] for part in seen))
            scores[kept] = self._scores(seen)
            logits[kept] = self.motion(*marks_of(seen.images)).logsumexp(dim=1)
        return Measures(scores, logits, artefacts)

    def assess(self, source: Scan | Images, expected: Expected | None = None) -> Assessment:
        """The verdict on a scan, or on magnitudes (slices, [[contrasts,] frames,] rows, columns).

        It is by the ruler, or by what is `expected` of a short acquisition. Of several contrasts,
        the worst is given.
        """
        images = source.image() if isinstance(source, Scan) else source
        contrasts = images.swapaxes(0, 1) if images.ndim == 5 else [images]
        artefact_limits = ArtefactLimits.of(expected)
        found = [
            judged(self.measure(own), self.ruler, expected, artefact_limits) for own in contrasts
        ]
        return min(found, key=lambda assessment: assessment.rank)

    def expect(self, volumes: Iterable[Images]) -> Expected:
        """What to expect of an acquisition, from the images that it gives of training patients.

        Only the first 32 volumes, as for `measure`, are drawn from the iterable.
        """
        measured = (self.measure(volume) for volume in islice(volumes, _MOST_EXPECTED))
        whole = [(*own.overall(), own.artefacts) for own in measured if own.scores.isfinite().any()]
        if not whole:
            raise InputError("No image holds anatomy, so nothing can be expected of them.")
        return Expected.of(*zip(*whole, strict=True))


def _volumes(images: Images) -> Tensor:
    """(some frames, slices, rows, columns)."""
    if images.ndim not in (3, 4) or not min(images.shape) or min(images.shape[-2:]) < _LEAST_SIDE:
        raise InputError(
            f"Quality needs images (slices, rows, columns) of {_LEAST_SIDE} x {_LEAST_SIDE} or "
            f"more, and these are {' x '.join(map(str, images.shape))}."
        )
    frames = images[None] if images.ndim == 3 else images.swapaxes(0, 1)
    some = abs(frames[:: -(-len(frames) // _MOST_FRAMES)])
    volumes = torch.as_tensor(some, dtype=torch.float32, device="cpu").detach().contiguous()
    check_finite(volumes.max().numpy())
    return volumes


def _frozen(network: _Network) -> _Network:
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
