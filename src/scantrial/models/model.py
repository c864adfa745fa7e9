"""A model: one protocol, its reconstruction, its reader and their decision rules.

This is the only path from a scan to an answer. A trial, `predict` and `serve` all take it.
"""

import copy
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load, save
from scipy import special
from torch import Tensor, nn

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, write_bytes
from scantrial.base.migrations import migrate_weights
from scantrial.data.formats.sequence_settings import HeaderSettings
from scantrial.data.loader import PreparedScan, with_neighbours
from scantrial.data.measurement import Measurement
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation
from scantrial.device import best_device, seeded
from scantrial.external.program import find_program, is_command
from scantrial.external.settings import ExternalOptions
from scantrial.models.card import ModelCard
from scantrial.models.checks.abstention import find_assessable, survey_scan
from scantrial.models.checks.input_check import CheckedScan, check_input
from scantrial.models.field_of_view import FieldOfView, pixel_positions, sample_at
from scantrial.models.imaging import (
    batches_of,
    prefetching_images,
    reconstruct_slices,
    reconstruct_volumes,
)
from scantrial.models.out_of_distribution import OutOfDistributionDetector
from scantrial.models.readers.base import Reader, ReaderOutput
from scantrial.models.readers.external import ExternalReader
from scantrial.models.readers.whole_volume import VolumeReader
from scantrial.models.targets.base import ScanReading
from scantrial.models.targets.segmentation import structure_volumes_ml
from scantrial.protocol.compatibility import nearest_frames
from scantrial.protocol.protocol import Protocol
from scantrial.recon.external import ExternalReconstruction
from scantrial.simulation.forward import measure_slices, with_measurement
from scantrial.simulation.grids import likeliest_classes, to_scan_grid
from scantrial.simulation.image_formation import NOMINAL_VOXEL_MM
from scantrial.simulation.preparation import prepare

WEIGHTS = "model.safetensors"
_DETECTOR = "detector."  # the prefix of the out-of-distribution detector's tensors in that file
_COLUMNS = ("slice", "target", "score", "threshold", "call")


class Answer(NamedTuple):
    """A scan's rows, and its segmentation (slices, frames, rows, columns) in the masks' values.

    `outlines` is None if the model does not segment, or cannot assess the scan.
    """

    rows: pd.DataFrame
    outlines: Segmentation | None


class SliceOutputs(NamedTuple):
    """A reader's outputs for some slices of one scan, on the CPU."""

    logits: Tensor  # (slices, logits)
    embeddings: Tensor  # (slices, channels)
    has_signal: Tensor  # (slices,)
    classes: Segmentation | None  # (slices, frames, rows, columns)
    lesion_maps: NDArray[np.float32] | None = None  # (slices, mapped targets, rows, columns)

    def of_slices(self, indices: list[int]) -> "SliceOutputs":
        return SliceOutputs._make(None if part is None else part[indices] for part in self)


class Model(nn.Module):
    """Reads scans under one protocol. Calling it on a `Measurement` passes gradients throughout.

    Args:
        seed: decides the networks' initial weights.

    Example:
        >>> model = Model.load("runs/mine/models/short")  # doctest: +SKIP
        >>> model.predict(read_scan("flair.nii.gz"))  # doctest: +SKIP
    """

    def __init__(self, card: ModelCard, seed: int = 0) -> None:
        super().__init__()
        self.card = card
        self.detector: OutOfDistributionDetector | None = None
        with seeded(seed):
            self.reconstruction = card.reconstruction.build() if card.reconstruction else None
        with seeded(seed):
            self.reader = card.reader.build(card.reader_shape) if card.reader else None
        self.to(best_device()).eval()

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Open a model's folder, such as `RUN/models/ARM`."""
        path = Path(folder)
        if (path / "models").is_dir():
            raise InputError(f"{path} is a run. Give one of its models, as {path}/models/ARM.")
        card = ModelCard.read(path)
        model = cls(card)
        try:
            model.load_weights(read_weights(path, card))
        except (RuntimeError, TypeError):
            raise _damaged(path) from None
        return model

    def save(self, folder: Path) -> None:
        """Write the weights, and then the card with their checksum."""
        content = save(self.weights)
        write_bytes(folder / WEIGHTS, content)
        checksum = hashlib.sha256(content).hexdigest()
        self.card.model_copy(update={"weights_sha256": checksum}).write(folder)

    @property
    def weights(self) -> dict[str, Tensor]:
        """Every tensor of the model, as its file holds them."""
        detector = asdict(self.detector) if self.detector else {}
        tensors = self.state_dict() | {_DETECTOR + name: value for name, value in detector.items()}
        return {name: value.cpu().contiguous() for name, value in tensors.items()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        networks = dict(weights)
        names = [name for name in weights if name.startswith(_DETECTOR)]
        detector = {name.removeprefix(_DETECTOR): networks.pop(name) for name in names}
        self.load_state_dict(networks)
        self.detector = OutOfDistributionDetector(**detector) if detector else None

    def require_reader(self) -> Reader:
        if self.reader is None:
            raise InputError(
                f"The model '{self.card.arm}' makes images and has no reader. Use it with recon."
            )
        for part in (self.card.reader, self.card.reconstruction):
            if isinstance(part, ExternalOptions):
                find_program(part)  # It is refused here, and not once for each scan.
        return self.reader

    @cached_property
    def frozen_reader(self) -> Reader:
        """A faster copy of the reader, for use once it is trained."""
        reader = copy.deepcopy(self.require_reader()).eval()
        reader.fold_batch_norms()
        reader.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return reader.requires_grad_(False)

    def with_imaging(self, imaging: "Model") -> Self:
        """Return a model of this very reader, behind another's protocol and reconstruction."""
        parts = {"protocol": imaging.card.protocol, "reconstruction": imaging.card.reconstruction}
        model = type(self)(ModelCard(protocol=imaging.card.protocol))
        model.card = self.card.model_copy(update=parts)
        model.reconstruction, model.reader = imaging.reconstruction, self.reader
        vars(model)["frozen_reader"] = self.frozen_reader  # A search makes hundreds of these.
        return model

    def reader_input(self, measurement: Measurement) -> Measurement:
        """Return the samples themselves, or the whole k-space of the reconstructed magnitudes."""
        if self.reconstruction is None:
            return measurement
        return Measurement.of_images(self.reconstruction.images(measurement).abs())

    def forward(self, measurement: Measurement) -> ReaderOutput:
        return self.require_reader()(self.reader_input(measurement))

    def check(
        self, scan: Scan, *, as_acquired: bool = False, header: HeaderSettings | None = None
    ) -> CheckedScan:
        """Turn a scan to the model's orientation, and compare it with what it was trained for."""
        protocol, training = self.card.protocol, self.card.training_scans
        return check_input(scan, protocol, training, header=header, as_acquired=as_acquired)

    def image(self, scan: Scan, *, as_acquired: bool = False) -> NDArray[np.float32]:
        """Return (slices, rows, columns): what the protocol and reconstruction make of a scan.

        A cine's is (slices, frames, rows, columns), with the model's own frames.
        """
        protocol, checked = self.card.protocol, self.check(scan, as_acquired=as_acquired)
        images = self.reconstruct(prepare(checked.scan, protocol, checked.as_acquired))
        images = to_scan_grid(images if protocol.is_cine else images[:, 0], protocol, checked.scan)
        return checked.reorientation.restore_images(images.numpy())

    def lesion_maps(
        self, scan: Scan, *, as_acquired: bool = False
    ) -> dict[str, NDArray[np.float32]]:
        """Return, by target, the probability (slices, rows, columns) that a voxel is in a lesion.

        The maps lie on the grid of the scan's image. The dense reader, an external one and the
        Hotelling observer make them.
        """
        checked = self.check(scan, as_acquired=as_acquired)
        prepared = prepare(checked.scan, self.card.protocol, checked.as_acquired)
        return dict(self.read(checked, prepared, maps_lesions=True).lesion_maps)

    def predict(
        self, scan: Scan, *, as_acquired: bool = False, slices: bool = False
    ) -> pd.DataFrame:
        """Return rows of `slice`, `target`, `score`, `threshold` and `call`, and `patient_call`.

        Only the model's own samples are read. A number's `score` is the number. A class has a row
        for each `class`, whose `call` is the likeliest. A segmentation's row has its largest
        `volume_ml` over the frames. If the patient cannot be cleared, a `note` says why.

        Args:
            scan: a full scan goes through the model's protocol, unless it is from a low-field
                scanner already. An undersampled one must hold every one of the model's samples.
            as_acquired: read a full scan as an undersampled one is read.
            slices: give a patient-level finding a row for each slice too, to show where it is.
        """
        return self.answer(scan, as_acquired=as_acquired, slices=slices).rows

    def answer(
        self,
        scan: Scan,
        *,
        as_acquired: bool = False,
        slices: bool = False,
        header: HeaderSettings | None = None,
    ) -> Answer:
        """Return what `predict` gives, and the segmentation on the grid of the scan's image.

        Args:
            scan, as_acquired, slices: as for `predict`.
            header: the timing and field that the scan's file states, such as {"te_ms": [100]}.
        """
        self.require_reader()
        checked = self.check(scan, as_acquired=as_acquired, header=header)
        reading = self.read(checked, prepare(checked.scan, self.card.protocol, checked.as_acquired))
        tables = [target.rows(reading, slices) for target in self.card.targets]
        rows = pd.concat(tables, ignore_index=True)
        rows = rows.reindex(columns=list(dict.fromkeys([*_COLUMNS, *rows])))
        rows = rows.astype({"slice": "Int64"})
        if reading.doubt:
            return Answer(rows.assign(note=reading.doubt), None)
        mask_values = np.array([0, *(values[0] for values in self.card.structures)], np.int16)
        return Answer(rows, None if reading.classes is None else mask_values[reading.classes])

    def read(
        self, checked: CheckedScan, prepared: PreparedScan, maps_lesions: bool = False
    ) -> ScanReading:
        """Read a whole scan, and decide what may be said of it.

        Args:
            maps_lesions: whether to give the lesion maps too, if the reader makes any.
        """
        card, scan, reorientation = self.card, checked.scan, checked.reorientation
        prepared = with_measurement(prepared, card.protocol)  # The reader and the checks share it.
        outputs = self.read_slices(prepared, onto=scan, maps_lesions=maps_lesions)
        is_familiar = outputs.has_signal & outputs.logits.isfinite().all(dim=1)
        if self.detector:
            is_familiar = self.detector.accepts(outputs.embeddings, is_familiar)
        assessable = find_assessable(
            survey_scan(scan, prepared, card.protocol),
            outputs.has_signal.numpy(),
            is_familiar.numpy(),
            spacing_mm=scan.voxel_mm[2] if scan.voxel_mm else None,
            mismatch=checked.mismatch,
            protocol=card.protocol,
            training=card.training_scans,
        )
        voxel_mm = scan.voxel_mm or NOMINAL_VOXEL_MM
        reading = ScanReading(
            logits=reorientation.restore_order(outputs.logits.numpy()),
            has_signal=reorientation.restore_order(outputs.has_signal.numpy()),
            spacing_mm=voxel_mm[2],
            is_assessable=reorientation.restore_order(assessable.slices),
            doubt=assessable.doubt,
        )
        if maps_lesions and (maps := outputs.lesion_maps) is not None:
            if card.protocol.imperfections and card.protocol.imperfections.move_in_testing:
                # The maps of a head that has moved would not line up with the scan.
                still = card.protocol.without_motion()
                maps = self.read_slices(prepared, None, still, scan, maps_lesions).lesion_maps
            assert maps is not None
            names = [target.settings.name for target in card.mapped_targets]
            by_target = map(reorientation.restore_images, maps.swapaxes(0, 1))
            reading = reading._replace(lesion_maps=dict(zip(names, by_target, strict=True)))
        if outputs.classes is None:
            return reading
        volumes_ml = structure_volumes_ml(
            outputs.classes, len(card.structures), math.prod(voxel_mm)
        )
        classes = reorientation.restore_images(outputs.classes)
        return reading._replace(classes=classes, volumes_ml=volumes_ml)

    @torch.no_grad()
    def read_slices(
        self,
        prepared: PreparedScan,
        indices: Sequence[int] | None = None,
        protocol: Protocol | None = None,
        onto: Scan | None = None,
        maps_lesions: bool = False,
    ) -> SliceOutputs:
        """Run the reader. In float32, a slice's scores do not depend on the others in its batch.

        Args:
            protocol: another to measure with, such as the model's with worse imperfections.
            onto: the scan on whose grid the segmentation is wanted, if it is.
            maps_lesions: whether the lesion maps are wanted on that grid too.
        """
        protocol, reader = protocol or self.card.protocol, self.frozen_reader
        if isinstance(reader, VolumeReader):
            whole = self._read_whole_scan(reader, prepared, protocol, onto or prepared.scan)
            return whole if indices is None else whole.of_slices(list(indices))
        fov, outputs, classes, maps = FieldOfView.of(prepared.scan, protocol), [], [], []
        load_input = self.input_loader(prepared, protocol)
        for batch in batches_of(prepared, indices, protocol):
            stacks = [index for _, index in with_neighbours(prepared.slices(batch), reader.context)]
            needed, places = np.unique(stacks, return_inverse=True)
            reader_input, has_signal = load_input(needed.tolist())
            output = reader.read_stacks(reader_input, places, fov)
            outputs.append((output.logits, output.embed(), has_signal[needed.searchsorted(batch)]))
            if onto and output.segmentation is not None:
                classes.append(
                    likeliest_classes(output.segmentation.softmax(dim=2), protocol, onto)
                )
            if onto and maps_lesions and output.lesion_maps is not None and output.map_mm:
                positions_mm = pixel_positions(onto.image_shape, fov.image_mm)
                log_odds = sample_at(output.lesion_maps, output.map_mm, positions_mm, "border")
                maps.append(log_odds.cpu())
        logits, embeddings, has_signal = (
            torch.cat(part).cpu() for part in zip(*outputs, strict=True)
        )
        is_filled = has_signal.view(-1, 1, 1, 1)
        return SliceOutputs(
            logits,
            embeddings,
            has_signal,
            np.where(is_filled, np.concatenate(classes), np.int16(0)) if classes else None,
            torch.cat(maps).sigmoid_().where(is_filled, 0).numpy() if maps else None,
        )

    @torch.no_grad()
    def reconstruct(
        self,
        prepared: PreparedScan,
        indices: Sequence[int] | None = None,
        protocol: Protocol | None = None,
    ) -> Tensor:
        """Return the first contrast's magnitudes (slices, frames, *matrix), on the CPU.

        Without a reconstruction, they are the zero-filled root sum of squares.
        """
        protocol = protocol or self.card.protocol
        return reconstruct_slices(self.reconstruction, prepared, protocol, indices)[0][:, 0]

    @contextmanager
    def prefetching(
        self, list_scans: Callable[[], Iterable[tuple[Scan, PreparedScan]]]
    ) -> Iterator[None]:
        """Call the model's external commands once, for all the scans that a block will read.

        Args:
            list_scans: gives each scan, as it is and as `prepare` made it.
        """
        method, reader = self.reconstruction, self.reader and self.frozen_reader
        protocols = list(dict.fromkeys([self.card.protocol, self.card.protocol.without_motion()]))
        with ExitStack() as stack:
            scans = (prepared for _, prepared in list_scans())
            stack.enter_context(prefetching_images(method, scans, protocols))
            if isinstance(reader, ExternalReader) and is_command(reader.settings):
                volumes = (
                    volume
                    for scan, prepared in list_scans()
                    for protocol in protocols
                    for volume in reconstruct_volumes(method, prepared, protocol, scan)[0]
                )
                stack.enter_context(reader.cache.prefetching(volumes))
            yield

    def _read_whole_scan(
        self, reader: VolumeReader, prepared: PreparedScan, protocol: Protocol, scan: Scan
    ) -> SliceOutputs:
        """The reader's one map answers every target, and it has no embeddings."""
        frames, has_signal = reconstruct_volumes(self.reconstruction, prepared, protocol, scan)
        log_odds, classes = reader.read_volumes(frames, self.card.structures)
        is_filled = has_signal.view(-1, 1, 1, 1).numpy()
        if classes is not None:
            scan_frames = nearest_frames(scan.frames, protocol.frames) if protocol.is_cine else [0]
            classes = np.where(is_filled, classes[:, scan_frames], np.int16(0))
        logits = torch.from_numpy(log_odds).amax(dim=(1, 2))[:, None].repeat(1, reader.shape.logits)
        probabilities = np.where(is_filled, special.expit(log_odds[:, None]), np.float32(0))
        maps = probabilities.repeat(len(self.card.mapped_targets), axis=1)
        return SliceOutputs(logits, logits[:, :0], has_signal, classes, maps)

    def input_loader(
        self, prepared: PreparedScan, protocol: Protocol
    ) -> Callable[[list[int]], tuple[Measurement, Tensor]]:
        """Return what gives the reader's input for some slices, and whether each holds signal."""
        if isinstance(self.reconstruction, ExternalReconstruction):  # It takes whole scans only.
            images, has_signal = reconstruct_slices(self.reconstruction, prepared, protocol)
            return lambda indices: (
                Measurement.of_images(images[indices].to(best_device())),
                has_signal[indices],
            )

        def load(indices: list[int]) -> tuple[Measurement, Tensor]:
            measurement, has_signal = measure_slices(prepared.slices(indices), protocol)
            return self.reader_input(measurement), has_signal

        return load


def read_weights(folder: Path, card: ModelCard) -> dict[str, Any]:
    """Return the tensors of a model's folder, once they have passed the card's checksum."""
    try:
        content = (folder / WEIGHTS).read_bytes()
        if card.weights_sha256 not in (None, hashlib.sha256(content).hexdigest()):
            raise _damaged(folder)
        return migrate_weights(load(content))
    except (FileNotFoundError, SafetensorError):
        raise _damaged(folder) from None


def _damaged(folder: Path) -> InputError:
    return InputError(
        f"{folder / WEIGHTS} is missing, damaged or another model's. Copy the folder again."
    )
