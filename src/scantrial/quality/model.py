"""The quality model: a network for noise, a network for motion, artefact detectors and a ruler."""

import hashlib
import math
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
from safetensors.torch import load, save
from torch import Tensor, nn

from scantrial.base.errors import InputError
from scantrial.base.files import Document, PathLike, write_bytes
from scantrial.data.loader import evenly_spaced
from scantrial.data.scan import Scan, check_finite
from scantrial.models.quality_baseline import QualityBaseline
from scantrial.networks.gdn import GdnNetwork, output_to_db
from scantrial.quality.artefacts import Severities, detect_artefacts
from scantrial.quality.baseline import fit_baseline
from scantrial.quality.kspace import survey_scan
from scantrial.quality.kspace_artefacts import find_kspace_artefacts
from scantrial.quality.metrics import QualityMetrics
from scantrial.quality.motion import MotionNetwork, extract_motion_features
from scantrial.quality.resolution import MIN_SIDE, measure_resolution
from scantrial.quality.ruler import Ruler
from scantrial.quality.tissue import NormalisedImages, measure_tissue_area, normalise
from scantrial.quality.verdicts import judge
from scantrial.report.quality import Assessment

__all__ = ["Assessment", "QualityBaseline", "QualityModel"]

SHIPPED = Path(__file__).with_name("shipped")  # the folder of the model that the package ships
RULER = "ruler"  # the ruler's folder, within that of a model or of labels
_WEIGHTS_FILE = "quality.safetensors"
_MAX_FRAMES = 4
_MAX_BASELINE_VOLUMES = 32
_RULER_NOISE_DRAWS = 4
_MIN_SCORED_SIDE = 4  # pixels
_RESOLUTION_SLICES = 8
_PIXELS_PER_BATCH = 2**19  # what stays in the processor's cache

Magnitudes = Tensor | NDArray[np.float32]
_Network = TypeVar("_Network", bound=nn.Module)


class QualityCard(Document):
    """Says where a quality model's scores come from.

    Attributes:
        basis: a sentence on what the model learned from, for reports.
        calibrated: whether raters' labels calibrated the scores.
        scans: the fingerprints of the scans that the model was trained on.
        weights_sha256: the checksum of the weights file. Older models have none.
    """

    KIND: ClassVar[str] = "quality-model"
    FILE: ClassVar[str] = "quality.json"

    basis: str
    calibrated: bool
    scans: list[str]
    weights_sha256: str | None = None


class QualityModel:
    """Says whether images are good enough. It assumes no intensity scale or matrix size.

    Example:
        >>> from scantrial import read_scan
        >>> assessment = QualityModel.load().assess(read_scan("scan.nii.gz"))
        >>> assessment.verdict, assessment.reason
        ('pass', None)
    """

    def __init__(
        self, card: QualityCard, noise_network: GdnNetwork, motion_network: MotionNetwork
    ) -> None:
        self.card = card
        self.noise_network = _freeze(noise_network).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.motion_network = _freeze(motion_network)
        self.ruler: Ruler  # `use_ruler` sets it, since the networks must first score its levels.

    @classmethod
    def load(cls, folder: PathLike | None = None, ruler: PathLike | None = None) -> Self:
        """Load a quality model.

        Args:
            folder: a folder from `train_quality`. By default, the shipped model is loaded.
            ruler: a folder from `make_ruler`. By default, the model uses its own ruler.
        """
        path = SHIPPED if folder is None else Path(folder)
        card = QualityCard.read(path)
        # Initialising the networks must not advance the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            noise_network, motion_network = GdnNetwork(), MotionNetwork()
        networks = _join_networks(noise_network, motion_network)
        read_weights(path / _WEIGHTS_FILE, networks, card.weights_sha256)
        model = cls(card, noise_network, motion_network)
        model.use_ruler(path / RULER if ruler is None else Path(ruler))
        return model

    def save(self, folder: Path) -> None:
        """Write the weights, and then the card with their checksum. `write_ruler` writes the ruler.

        Args:
            folder: the model's folder.
        """
        networks = _join_networks(self.noise_network, self.motion_network)
        checksum = write_weights(folder / _WEIGHTS_FILE, networks)
        self.card.model_copy(update={"weights_sha256": checksum}).write(folder)

    @property
    def fingerprint(self) -> str:
        """A hash of the noise network's weights."""
        return hashlib.sha256(_serialise(self.noise_network)).hexdigest()[:24]

    @cached_property
    def edition(self) -> str:
        """A hash of both networks' weights."""
        weights = _serialise(self.noise_network) + _serialise(self.motion_network)
        return hashlib.sha256(weights).hexdigest()[:24]

    def use_ruler(self, folder: Path, ruler: Ruler | None = None) -> None:
        """Judge by a ruler from now on. If another model scored its levels, score them again.

        Args:
            folder: the ruler's folder, which holds its slice.
            ruler: by default, the one that is stored in the folder.
        """
        ruler = ruler or Ruler.read(folder)
        if ruler.scored_by != self.fingerprint:
            draws = [self.score(ruler.images(folder, seed)) for seed in range(_RULER_NOISE_DRAWS)]
            scores = torch.stack(draws).mean(dim=0).tolist()
            ruler = ruler.model_copy(update={"scores": scores, "scored_by": self.fingerprint})
        if min(np.diff(ruler.scores)) <= 0:
            raise InputError(
                f"{folder}: this model's scores do not rise from the ruler's noisiest level to its "
                "cleanest. Make the ruler from a cleaner scan, or train the model for more steps."
            )
        self.ruler = ruler

    def score(self, images: Tensor) -> Tensor:
        """Return each image's noise score, differentiably. Higher is better.

        The shipped model's score is about the SNR in dB, 20 log10(tissue mean / noise SD).

        Args:
            images: (batch, rows, columns) magnitudes, on any device.

        Returns:
            (batch,) scores on the same device.

        Example:
            >>> QualityModel.load().score(1 + 0.1 * torch.randn(2, 64, 64)).shape
            torch.Size([2])
        """
        with torch.autocast(images.device.type, enabled=False):
            return self._score_normalised(normalise(images.float()))

    def loss(self, images: Tensor, reference: Tensor) -> Tensor:
        """Return mean(max(score(reference) - score(images), 0)), in dB.

        An image gains nothing by being smoother than its reference. Their content is not compared,
        so add this to a loss that does compare it.

        Args:
            images: (..., rows, columns) real or complex images, which receive the gradient.
            reference: images of the same shape.

        Example:
            >>> images = 1 + 0.1 * torch.randn(2, 64, 64)
            >>> QualityModel.load().loss(images, reference=images)
            tensor(0.)
        """
        images = images.abs().reshape(-1, *images.shape[-2:])
        reference = reference.abs().reshape(-1, *reference.shape[-2:])
        return (self.score(reference.detach()) - self.score(images)).relu().mean()

    @torch.no_grad()
    def measure(self, images: Magnitudes, *, is_2d: bool = False) -> QualityMetrics:
        """Measure each slice's noise, motion and artefacts, and the resolution, with no verdict.

        Of a cine, up to four evenly spaced frames are measured. Their scores are averaged, and each
        artefact has the severity of its worst frame.

        Args:
            images: (slices, rows, columns) or (slices, frames, rows, columns) magnitudes.
            is_2d: whether the scan is known to have no partitions for a patient to move between.
        """
        with torch.autocast("cpu", enabled=False):
            frames = [self._measure_volume(volume, is_2d) for volume in _select_frames(images)]
        severities = torch.stack([torch.stack(frame.artefacts) for frame in frames])
        return QualityMetrics(
            scores=torch.stack([frame.scores for frame in frames]).nanmean(dim=0),
            motion_logits=torch.stack([frame.motion_logits for frame in frames]).nanmean(dim=0),
            artefacts=Severities(*severities.amax(dim=0)),
            resolution=torch.stack([frame.resolution for frame in frames]).nanmean(dim=0),
            slices_overlap=any(frame.slices_overlap for frame in frames),
            is_too_small=frames[0].is_too_small,
        )

    def assess(
        self, source: Scan | Magnitudes, expected: QualityBaseline | None = None
    ) -> Assessment:
        """Give a verdict on a scan and on its slices. Of several contrasts, the worst is returned.

        Args:
            source: a scan, or magnitudes (slices, [[contrasts,] frames,] rows, columns). A scan's
                samples are examined too, if they were measured.
            expected: the baseline of a short acquisition, from `expect`. Without one, the scan is
                judged by the ruler.
        """
        if isinstance(source, Scan):
            return self.assess_images(source.image(), source, expected)
        return self.assess_images(source, None, expected)

    def assess_images(
        self, images: Magnitudes, scan: Scan | None, expected: QualityBaseline | None = None
    ) -> Assessment:
        """Do as `assess` does, for a scan whose images have been made already."""
        contrasts = images.swapaxes(0, 1) if images.ndim == 5 else [images]
        # A baseline from before the limits on artefacts may well be a short scan's.
        is_short = expected is not None and expected.ghost_limit is None
        assessments = []
        for index, contrast in enumerate(contrasts):
            metrics = self.measure(contrast)
            if scan and not scan.simulated:
                metrics = metrics._replace(kspace_artefacts=find_kspace_artefacts(scan, [index]))
                # A baseline's samples are those of the first contrast.
                if index == 0 and (expected or scan.trajectory is not None):
                    metrics = metrics._replace(kspace=survey_scan(scan))
            assessments.append(judge(metrics, self.ruler, expected, is_short))
        return min(assessments, key=lambda assessment: assessment.rank)

    def expect(self, volumes: Iterable[Scan | Magnitudes]) -> QualityBaseline:
        """Fit the baseline of an acquisition, against which `assess` can judge its later scans.

        Args:
            volumes: the acquisition's scans of training patients, or their images, each shaped as
                for `measure`. Only the first 32 are drawn from the iterable. Give a short scan's
                raw data if there are any, since its images hide much of its noise and motion.

        Example:
            >>> gate, box = QualityModel.load(), torch.zeros(4, 64, 64)
            >>> box[:, 16:48, 16:48] = 1
            >>> *training, new = (box + 0.2 * torch.randn(4, 64, 64) for _ in range(6))
            >>> gate.assess(new).verdict, gate.assess(new, gate.expect(training)).verdict
            ('fail', 'pass')
        """

        def measure(source: Scan | Magnitudes) -> QualityMetrics:
            if not isinstance(source, Scan):
                return self.measure(source)
            kspace = None if source.simulated else survey_scan(source)
            return self.measure(source.image()[:, 0])._replace(kspace=kspace)

        return fit_baseline([measure(source) for source in islice(volumes, _MAX_BASELINE_VOLUMES)])

    def _score_normalised(self, normalised: NormalisedImages) -> Tensor:
        images, network = normalised.images, self.noise_network
        if not images.is_cpu:
            network = deepcopy(network).to(images.device)
        batch_size = max(_PIXELS_PER_BATCH // images[0].numel(), 1)
        batches = zip(
            images.split(batch_size), normalised.tissue_mask.split(batch_size), strict=True
        )
        return output_to_db(torch.cat([network(*batch) for batch in batches]))

    def _measure_volume(self, volume: Tensor, is_2d: bool) -> QualityMetrics:
        normalised = normalise(volume)
        tissue_area = measure_tissue_area(normalised)
        artefacts = detect_artefacts(volume, normalised.intensity, tissue_area)
        scores, motion_logits = torch.full((2, len(volume)), torch.nan)
        has_anatomy, slices_overlap = tissue_area > 0, False
        chosen = has_anatomy.nonzero()[evenly_spaced(int(has_anatomy.sum()), _RESOLUTION_SLICES), 0]
        resolution = measure_resolution(volume[chosen] / normalised.intensity[chosen, None, None])
        if has_anatomy.any():
            if not has_anatomy.all():
                normalised = NormalisedImages(*(part[has_anatomy] for part in normalised))
            scores[has_anatomy] = self._score_normalised(normalised)
            features = extract_motion_features(normalised.images)
            logits_by_axis, slices_overlap = self.motion_network(*features), features.slices_overlap
            # Overlapping slices leave the very trace of motion between partitions.
            if is_2d or slices_overlap:
                logits_by_axis = logits_by_axis[:, :2]
            motion_logits[has_anatomy] = logits_by_axis.logsumexp(dim=1)
        is_too_small = min(volume.shape[1:]) < MIN_SIDE
        return QualityMetrics(
            scores, motion_logits, artefacts, resolution, slices_overlap, is_too_small
        )


def write_weights(path: Path, network: nn.Module) -> str:
    """Write a network's weights to a safetensors file, and return the file's SHA-256."""
    content = _serialise(network)
    write_bytes(path, content)
    return hashlib.sha256(content).hexdigest()


def read_weights(path: Path, network: nn.Module, sha256: str | None = None) -> None:
    """Load a safetensors file into a network, once it has passed any checksum."""
    damaged = InputError(
        f"{path} is missing, damaged or another model's. Copy or train the model again."
    )
    try:
        content = path.read_bytes()
        if sha256 not in (None, hashlib.sha256(content).hexdigest()):
            raise damaged
        network.load_state_dict(load(content))
    except (OSError, SafetensorError, RuntimeError):
        raise damaged from None


def _select_frames(images: Magnitudes) -> Tensor:
    """Check the images, and return (frames, slices, rows, columns) of up to four frames."""
    if images.ndim not in (3, 4) or 0 in images.shape or min(images.shape[-2:]) < _MIN_SCORED_SIDE:
        raise InputError(
            f"The quality gate needs images shaped (slices, rows, columns), of at least "
            f"{_MIN_SCORED_SIDE} x {_MIN_SCORED_SIDE} pixels. "
            f"These are {' x '.join(map(str, images.shape))}."
        )
    frames = images[None] if images.ndim == 3 else images.swapaxes(0, 1)
    selected = abs(frames[:: math.ceil(len(frames) / _MAX_FRAMES)])
    volumes = torch.as_tensor(selected, dtype=torch.float32, device="cpu").detach().contiguous()
    check_finite(volumes.max().numpy())
    return volumes


def _freeze(network: _Network) -> _Network:
    return network.eval().requires_grad_(False)


def _join_networks(noise_network: GdnNetwork, motion_network: MotionNetwork) -> nn.Module:
    """Return one module whose keys are those of the weights file."""
    return nn.ModuleDict({"noise": noise_network, "motion": motion_network})


def _serialise(network: nn.Module) -> bytes:
    return save({name: value.contiguous() for name, value in network.state_dict().items()})
