"""Running a MONAI bundle's network, with the preprocessing and the inferer that it states."""

import pickle
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from scipy import ndimage

from scantrial.base.errors import InputError
from scantrial.base.extras import import_extra
from scantrial.data.geometry import Affine
from scantrial.device import best_device
from scantrial.external.functions import importing_from
from scantrial.external.settings import Activation
from scantrial.external.volume import Grid, Volume, Voxels

_CONFIGS = ("configs/inference.json", "configs/inference.yaml", "configs/inference.yml")
_WEIGHTS = ("models/model.safetensors", "models/model.pt")


def bundle_files(folder: Path) -> tuple[Path, Path]:
    """Return a bundle's inference config and its weights."""

    def find(names: tuple[str, ...]) -> Path:
        if name := next((name for name in names if (folder / name).is_file()), None):
            return folder / name
        raise InputError(f"it has no {' or '.join(names)}. Give the bundle's top folder.")

    return find(_CONFIGS), find(_WEIGHTS)


class Bundle:
    """A bundle's `network_def`, `preprocessing` and `inferer`.

    Of its `postprocessing` only the activation is used, as the rest discards the probabilities.

    Attributes:
        activation: the one that the postprocessing names, if any.
    """

    def __init__(self, folder: Path) -> None:
        parser = import_extra("monai.bundle", "monai").ConfigParser()
        config, weights = bundle_files(folder)
        parser.read_config(config)
        parser["bundle_root"] = str(folder)
        with importing_from(folder):
            network = parser.get_parsed_content(
                "network_def" if "network_def" in parser else "network"
            )
            self._preprocess = parser.get_parsed_content("preprocessing")
            self._infer = parser.get_parsed_content("inferer") if "inferer" in parser else None
        network.load_state_dict(_read_state(weights))
        self._network = network.to(best_device()).eval()
        self._key = parser.get("image_key", "image")
        self.activation = _find_activation(parser.get("postprocessing", None))

    def __call__(self, volume: Volume) -> tuple[Voxels, Voxels, Affine]:
        """Return the preprocessed image, the network's output and the affine of both."""
        with tempfile.TemporaryDirectory(prefix="scantrial-") as scratch:
            files = [str(path) for path in volume.write(Path(scratch), "scan")]
            image = self._preprocess({self._key: files if len(files) > 1 else files[0]})[self._key]
        batch = image.as_tensor().float()[None].to(best_device())
        with torch.no_grad():
            output = self._infer(batch, self._network) if self._infer else self._network(batch)
        return batch[0].cpu().numpy(), output[0].float().cpu().numpy(), image.affine.numpy()


def resample(voxels: Voxels, affine: Affine, grid: Grid, outside: list[float]) -> Voxels:
    """Undo a preprocessing's reorientation, resampling and cropping, by linear interpolation.

    Args:
        outside: each channel's value in the parts of the grid that were cropped away.
    """
    transform = np.linalg.solve(affine, grid.affine).round(6)
    covered = ndimage.affine_transform(
        np.ones_like(voxels[0]), transform, output_shape=grid.shape, order=0, mode="grid-constant"
    )
    channels = [
        ndimage.affine_transform(channel, transform, 0, grid.shape, order=1, mode="nearest")
        for channel in voxels
    ]
    return np.where(covered > 0, channels, np.reshape(outside, (-1, 1, 1, 1))).astype(np.float32)


def in_units_of(volume: Volume, output: Voxels, preprocessed: Voxels, affine: Affine) -> Voxels:
    """Return a bundle's output image on its input's grid, and in its input's units.

    The preprocessing's scaling of each contrast is undone by the straight line that gives the
    preprocessed image the input's mean and SD.
    """
    output, preprocessed = (
        resample(voxels, affine, volume.grid, [np.nan] * len(voxels))
        for voxels in (output, preprocessed)
    )
    for channel, before, after in zip(output, volume.voxels, preprocessed, strict=False):
        is_covered = np.isfinite(after)
        x, y = after[is_covered].astype(float), before[is_covered].astype(float)
        slope = y.std() / (x.std() or 1)
        channel[:] = (channel - x.mean()) * slope + y.mean()
    return np.nan_to_num(output)


def _read_state(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path.name} is damaged, or holds objects beside tensors, and loading those could run "
            "code. Save the network's state_dict alone, as models/model.safetensors."
        ) from None
    return state.get("model", state)  # A trainer's checkpoint has the network under this key.


def _find_activation(config: object) -> Activation | None:
    """Search a postprocessing's config, which is not built, for the activation that it applies."""
    if isinstance(config, dict):
        for activation in ("sigmoid", "softmax"):
            if config.get(activation) in (True, [True]):
                return activation
        config = list(config.values())
    parts = config if isinstance(config, list) else []
    return next(filter(None, map(_find_activation, parts)), None)
