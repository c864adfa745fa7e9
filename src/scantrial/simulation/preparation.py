"""The part of a simulation that works on whole volumes, before any slice is sampled."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from scantrial.base.files import digest
from scantrial.base.version import code_fingerprint
from scantrial.data.cohort import Cohort
from scantrial.data.coil_arrays import whiten
from scantrial.data.loader import PreparedScan
from scantrial.data.scan import Scan
from scantrial.data.source import ScannerNoise
from scantrial.data.store import StoredScan, open_scan, store_scan
from scantrial.device import full_precision
from scantrial.protocol.compatibility import is_full_scan, locate_images
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.lesions import Fading, fade_lesions
from scantrial.simulation.low_field import scanner_stack, simulate_low_field
from scantrial.simulation.noise import scanner_noise

# Every step of a fit opens its scans anew, and estimating their noise takes longer than that.
_NOISE_BY_KEY: dict[str, ScannerNoise | None] = {}


def prepare(
    scan: Scan, protocol: Protocol, as_acquired: bool = False, seed: int | None = 0
) -> PreparedScan:
    """Return a full scan as the protocol's scanner and coils would see it, or a short one as it is.

    Args:
        as_acquired: simulate nothing, even if the scan is a full one.
        seed: another number gives other noise, and None gives none.
    """
    if as_acquired or not is_full_scan(protocol, scan):
        return replace(_locate(whiten(scan), protocol), as_acquired=True)
    prepared = _locate(_convert(scan, protocol, seed), protocol, is_converted=True)
    if seed is None or not (noise := scanner_noise(prepared, _locate(scan, protocol), protocol)):
        return prepared
    return replace(prepared, noise=noise._replace(seed=noise.seed + seed))


class PreparedCohort:
    """A cohort's prepared scans, by member. One that changes is stored, and then memory-mapped.

    Args:
        folder: where the changed scans are stored. Fits and processes share it.
        fading: how the lesions are made fainter, if they are.
    """

    def __init__(
        self, cohort: Cohort, protocol: Protocol, folder: Path, fading: Fading | None = None
    ) -> None:
        self.cohort, self.protocol = cohort, protocol.fully_sampled()
        self._folder, self.fading = folder, fading
        # The sampling and the imperfections act on the samples, so arms share scans across them.
        protocol_json = self.protocol.model_dump_json(exclude={"lines", "imperfections"})
        self._key = digest(code_fingerprint(), protocol_json, protocol.frames, fading)
        self._members: dict[int, tuple[Path, StoredScan] | None] = {}
        # Only the scans are opened anew each time, as an open scan holds a file.
        self._with_scan: dict[int, Callable[[Scan], PreparedScan]] = {}

    def __getitem__(self, member: int) -> PreparedScan:
        if member not in self._members:
            self._members[member] = self._store(member)
        stored = self._members[member]
        scan = open_scan(*stored) if stored else self.cohort.scan(member)
        if member not in self._with_scan:
            fields = vars(self._prepare(member, scan))
            others = {name: value for name, value in fields.items() if name != "scan"}
            self._with_scan[member] = partial(PreparedScan, **others)
        return self._with_scan[member](scan)

    def _prepare(self, member: int, scan: Scan) -> PreparedScan:
        prepared = _locate(scan, self.protocol, is_converted=True)
        key = digest(self._member_key(member), bool(self.protocol.imperfections))
        if key not in _NOISE_BY_KEY:
            original = _locate(self.cohort.scan(member), self.protocol)
            _NOISE_BY_KEY[key] = scanner_noise(prepared, original, self.protocol)
        return replace(prepared, noise=_NOISE_BY_KEY[key])

    def folder_of(self, member: int) -> Path | None:
        """Return where a member's changed scan is or will be stored, or None if it is unchanged."""
        mixes_coils = self.protocol.coils and self.protocol.coils.mixes
        if self.protocol.scanner.simulates_low_field or mixes_coils or self.fading:
            return self._folder / self._member_key(member)
        return None

    def _member_key(self, member: int) -> str:
        segmentation = self.fading and self.cohort.segmentation_fingerprint(member)
        return digest(self._key, self.cohort.members[member].scan.model_dump(), segmentation)

    def _store(self, member: int) -> tuple[Path, StoredScan] | None:
        folder = self.folder_of(member)
        if folder is None:
            return None
        if not (folder / StoredScan.FILE).exists():
            scan, segmentation = self.cohort.scan(member), self.cohort.segmentation(member)
            if self.fading and segmentation is not None:
                scan = fade_lesions(scan, segmentation, self.protocol, self.fading)
            store_scan(folder, _convert(scan, self.protocol, seed=0), None)
        return folder, StoredScan.read(folder)


def _convert(scan: Scan, protocol: Protocol, seed: int | None) -> Scan:
    scan = whiten(scan)
    if protocol.scanner.simulates_low_field:
        with full_precision(torch.device("cpu")):  # A scan may first be needed during training.
            return simulate_low_field(scan, protocol, seed)
    return protocol.coils.mix(scan) if protocol.coils and protocol.coils.mixes else scan


def _locate(scan: Scan, protocol: Protocol, is_converted: bool = False) -> PreparedScan:
    if is_converted and protocol.scanner.simulates_low_field:
        # Such a scan holds just the protocol's images.
        contrasts, frames = list(range(len(protocol.contrasts))), list(range(protocol.frames))
    else:
        contrasts, frames = locate_images(protocol, scan)
    stack = scanner_stack(protocol, scan)
    return PreparedScan(scan, contrasts, frames, stack.covering, stack.heights_mm)
