"""The part of a simulation that works on whole volumes, before any slice is sampled."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.base.files import digest, write_atomically
from scantrial.base.version import code_fingerprint
from scantrial.data.cohort import Cohort
from scantrial.data.coil_arrays import whiten
from scantrial.data.loader import PreparedScan, load_source
from scantrial.data.scan import Scan
from scantrial.data.store import StoredScan, open_scan, store_scan
from scantrial.device import full_precision
from scantrial.protocol.compatibility import is_full_scan, locate_images
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.air_field import air_field_ppm
from scantrial.simulation.coils import with_mixed_coils
from scantrial.simulation.lesions import Fading, fade_lesions
from scantrial.simulation.low_field import scanner_stack, simulate_low_field, uses_tissues
from scantrial.simulation.noise import measure_noise_levels, needs_noise_levels
from scantrial.simulation.slabs import scan_slab
from scantrial.simulation.tissue_maps import amounts_from_image, amounts_from_maps, has_tissue_maps

# Every step of a fit opens its scans anew, and estimating their noise takes longer than that.
# Only the scans and tissues are left out here, as an open one holds a file.
_PREPARED_BY_KEY: dict[str, Callable[..., PreparedScan]] = {}


def prepare(
    scan: Scan, protocol: Protocol, as_acquired: bool = False, seed: int | None = 0
) -> PreparedScan:
    """Return a full scan as the protocol's scanner and coils would see it, or a short one as it is.

    Args:
        as_acquired: simulate nothing, even if the scan is a full one.
        seed: another number gives other noise. None leaves out an empirical scanner's; to leave out
            thermal noise, sample under `Protocol.without_noise`.
    """
    if as_acquired or not is_full_scan(protocol, scan):
        prepared = replace(_locate(whiten(scan), protocol), as_acquired=True)
    else:
        prepared = _survey(_convert(scan, protocol, seed), scan, protocol)
        if protocol.signal_model:
            prepared = replace(prepared, tissues=_tissue_amounts(prepared, scan, protocol))
        if noise := prepared.noise:
            prepared = replace(prepared, noise=noise._replace(seed=noise.seed + (seed or 0)))
    return (
        _locate_finished(scan_slab(prepared, protocol), protocol)
        if protocol.partitions
        else prepared
    )


class PreparedCohort:
    """A cohort's prepared scans, by member. One that changes is stored, and then memory-mapped.

    Args:
        folder: where the changed scans are stored. Fits and processes share it.
        fading: how the lesions are made fainter, if they are.
    """

    def __init__(
        self, cohort: Cohort, protocol: Protocol, folder: Path, fading: Fading | None = None
    ) -> None:
        self.cohort, self._folder, self.fading = cohort, folder, fading
        self.protocol = protocol if protocol.partitions else protocol.fully_sampled()
        self._key = digest(code_fingerprint(), _what_shapes_scans(self.protocol), fading)
        self._members: dict[int, tuple[str, StoredScan | None]] = {}

    def __getitem__(self, member: int) -> PreparedScan:
        if member not in self._members:
            self._members[member] = self._member_key(member), self._store(member)
        key, stored = self._members[member]
        scan = open_scan(self._folder / key, stored) if stored else self.cohort.scan(member)
        if self.protocol.partitions:
            return _locate_finished(scan, self.protocol)
        if key not in _PREPARED_BY_KEY:
            fields = vars(_survey(scan, self.cohort.scan(member), self.protocol))
            others = {name: value for name, value in fields.items() if name != "scan"}
            _PREPARED_BY_KEY[key] = partial(PreparedScan, **others)
        prepared = _PREPARED_BY_KEY[key](scan)
        if not self.protocol.signal_model:
            return prepared
        path = self._folder / f"{key}-tissues.npy"
        if not path.exists():
            with write_atomically(path, shared=True) as scratch, scratch.open("wb") as file:
                np.save(file, _tissue_amounts(prepared, self._source(member), self.protocol))
        return replace(prepared, tissues=np.load(path, mmap_mode="r"))

    def folder_of(self, member: int) -> Path | None:
        """Return where a member's changed scan is or will be stored, or None if it is unchanged."""
        protocol = self.protocol
        mixes_coils = protocol.coils and protocol.coils.mixes
        if (
            protocol.scanner.simulates_low_field
            or mixes_coils
            or protocol.partitions
            or self.fading
        ):
            return self._folder / self._member_key(member)
        return None

    def _member_key(self, member: int) -> str:
        segmentation = self.fading and self.cohort.segmentation_fingerprint(member)
        return digest(self._key, self.cohort.members[member].scan.model_dump(), segmentation)

    def _source(self, member: int) -> Scan:
        scan, segmentation = self.cohort.scan(member), self.cohort.segmentation(member)
        if self.fading and segmentation is not None:
            return fade_lesions(scan, segmentation, self.protocol, self.fading)
        return scan

    def _store(self, member: int) -> StoredScan | None:
        folder, protocol = self.folder_of(member), self.protocol
        if folder is None:
            return None
        if not (folder / StoredScan.FILE).exists():
            scan = self._source(member)
            scan = (
                prepare(scan, protocol).scan if protocol.partitions else _convert(scan, protocol, 0)
            )
            store_scan(folder, scan, None)
        return StoredScan.read(folder)


def _what_shapes_scans(protocol: Protocol) -> list[object]:
    """Return all that a prepared scan depends on, so that other protocols can share it."""
    if protocol.partitions:
        return [protocol.model_dump_json()]
    model, sequence = protocol.signal_model, protocol.sequence
    # Without a signal model, the sequence may set the contrast of a scan with tissue maps.
    timing = (
        [sequence.gap_mm, sequence.fov_mm, sequence.slab] if model else sequence.model_dump_json()
    )
    scanner = protocol.scanner.model_dump_json(exclude={"snr", "sensitivity", "safety"})
    mixed_coils = protocol.coils.model_dump() if protocol.coils and protocol.coils.mixes else None
    return [
        protocol.model_dump_json(include={"matrix", "contrasts", "frame"}),
        model and [model.source_signals, model.air_cavities],
        [timing, scanner, mixed_coils, protocol.frames, needs_noise_levels(protocol)],
    ]


def _convert(scan: Scan, protocol: Protocol, seed: int | None) -> Scan:
    scan = whiten(scan)
    if protocol.scanner.simulates_low_field:
        with full_precision(torch.device("cpu")):  # A scan may first be needed during training.
            return simulate_low_field(scan, protocol, seed)
    if protocol.coils and protocol.coils.mixes:
        return with_mixed_coils(scan, protocol.coils)
    return scan


def _survey(converted: Scan, source: Scan, protocol: Protocol) -> PreparedScan:
    """Return a converted scan with its levels of signal and noise, and the field of its air."""
    prepared, model = _locate(converted, protocol, is_converted=True), protocol.signal_model
    if not needs_noise_levels(protocol):
        return prepared
    is_synthetic = (
        has_tissue_maps([*source.tissues], protocol) if model else uses_tissues(protocol, source)
    )
    noise = measure_noise_levels(prepared, _locate(source, protocol), protocol, not is_synthetic)
    if not (model and model.air_cavities):
        return replace(prepared, noise=noise)
    air_field = air_field_ppm(converted, _magnitudes(prepared, protocol).numpy())
    return replace(prepared, noise=noise, air_field_ppm=air_field)


def _tissue_amounts(
    prepared: PreparedScan, source: Scan, protocol: Protocol
) -> NDArray[np.float16]:
    assert protocol.signal_model and prepared.noise
    with full_precision(torch.device("cpu")):
        if has_tissue_maps([*source.tissues], protocol):
            amounts = amounts_from_maps(source, protocol)
        else:
            images = _magnitudes(prepared, protocol) / (prepared.noise.level[0, 0] or 1)
            pixel_mm = np.divide(protocol.readout.fov_mm, protocol.matrix).tolist()
            amounts = amounts_from_image(images, pixel_mm, protocol.signal_model.source_signals)
    return amounts.half().contiguous().numpy()


def _magnitudes(prepared: PreparedScan, protocol: Protocol) -> torch.Tensor:
    """Return (slices, *matrix) of the first contrast and frame."""
    sources = (load_source([one], protocol.matrix) for one in prepared.slices())
    return torch.cat([source.magnitudes()[:, 0, 0] for source in sources])


def _locate(scan: Scan, protocol: Protocol, is_converted: bool = False) -> PreparedScan:
    if is_converted and protocol.scanner.simulates_low_field:
        # Such a scan holds just the protocol's images.
        contrasts, frames = list(range(len(protocol.contrasts))), list(range(protocol.frames))
    else:
        contrasts, frames = locate_images(protocol, scan)
    stack = scanner_stack(protocol, scan)
    return PreparedScan(scan, contrasts, frames, stack.covering, stack.heights_mm)


def _locate_finished(scan: Scan, protocol: Protocol) -> PreparedScan:
    stack = scanner_stack(protocol, scan)
    return PreparedScan(scan, [0], [0], stack.covering, stack.heights_mm)
