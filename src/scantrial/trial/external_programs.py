"""A study's external readers and reconstructions: enabling them, and noticing when they change."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from scantrial.base.errors import prefix_errors
from scantrial.base.files import PathLike, digest
from scantrial.base.settings import Settings
from scantrial.data.scan import Scan
from scantrial.external.program import enable
from scantrial.external.settings import ExternalOptions
from scantrial.models.card import ModelCard
from scantrial.models.imaging import reconstruct_slices
from scantrial.models.readers.external import ExternalReader, ExternalReaderSettings
from scantrial.protocol.compatibility import locate_images
from scantrial.recon.external import ExternalReconstruction, ExternalReconstructionSettings
from scantrial.simulation.preparation import prepare
from scantrial.simulation.volumes import to_volumes
from scantrial.trial.study import Study, open_study


def enable_external(study: Study | PathLike) -> None:
    """Let stored models use the external readers and reconstructions that a study names.

    A model never runs a program because its own file names it. Give only a study that you trust.

    Example:
        >>> scantrial.enable_external("own-reader.toml")  # doctest: +SKIP
        >>> scantrial.predict("runs/own/models/short", "flair.nii.gz")  # doctest: +SKIP
    """
    settings, folder, source = open_study(study)
    with prefix_errors(source):
        enable_programs(settings, folder)


def enable_programs(study: Study, folder: Path) -> Study:
    """Enable a study's programs, and return it with nothing left in it that could be executed."""

    def seal(value: Any) -> Any:
        if isinstance(value, ExternalOptions):
            return enable(value, folder)
        if isinstance(value, Settings):
            sealed = {key: seal(item) for key, item in value}
            changed = {key: item for key, item in sealed.items() if item != getattr(value, key)}
            return value.model_copy(update=changed)
        if isinstance(value, dict):
            return {key: seal(item) for key, item in value.items()}
        return tuple(map(seal, value)) if type(value) is tuple else value

    return seal(study)


@dataclass
class Probe:
    """Tries each external program on one scan, before any other work.

    That finds a broken one early. It also gives the card a summary of what the program computes,
    so that a run is not resumed with results of other weights, which no hash of a command shows.
    """

    scan: Scan
    _behaviours: dict[object, str] = field(default_factory=dict)

    def try_programs(self, card: ModelCard) -> ModelCard:
        """Return the card, with the `behaviour` of each of its external programs."""
        update = {}
        for part, run in {"reader": self._read, "reconstruction": self._reconstruct}.items():
            if isinstance(settings := getattr(card, part), ExternalOptions):
                # Arms that share a reader try it once. A reconstruction needs the arm's samples.
                inputs = card.protocol.contrasts if part == "reader" else card.protocol
                if (key := (settings, inputs)) not in self._behaviours:
                    with prefix_errors(part):
                        self._behaviours[key] = _summarise(run(card))
                update[part] = settings.model_copy(update={"behaviour": self._behaviours[key]})
        return card.model_copy(update=update)

    def _read(self, card: ModelCard) -> NDArray[Any]:
        assert isinstance(card.reader, ExternalReaderSettings)
        contrasts, frames = locate_images(card.protocol, self.scan)
        volumes = to_volumes(self.scan.image()[:, contrasts][:, :, frames[:1]], self.scan)
        reader = ExternalReader(card.reader, card.reader_shape)
        return special.expit(reader.read_volumes(volumes, card.structures).log_odds)

    def _reconstruct(self, card: ModelCard) -> NDArray[Any]:
        assert isinstance(card.reconstruction, ExternalReconstructionSettings)
        method = ExternalReconstruction(card.reconstruction)
        prepared = prepare(self.scan, card.protocol)
        return reconstruct_slices(method, prepared, card.protocol)[0].numpy()


def _summarise(output: NDArray[Any]) -> str:
    """The figures are rounded, as a GPU's last digits vary from one call to the next."""
    figures = output.mean(dtype=float), np.abs(np.diff(output)).mean(dtype=float)
    return digest([f"{figure:.3g}" for figure in figures])
