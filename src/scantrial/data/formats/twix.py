"""Siemens raw data (`.dat`), VB and later."""

import contextlib
import io
import threading
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import twixtools
from scipy.spatial.transform import Rotation

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.readouts import Ints, Readouts, Samples, assemble, with_calibration
from scantrial.data.scan import MAX_SAMPLES, Scan

_TRAJECTORIES = {1: "cartesian", 2: "radial", 4: "spiral", 8: "blade"}
_NOT_LINES = ("NOISEADJSCAN", "PHASCOR", "REFPHASESTABSCAN", "PHASESTABSCAN", "RTFEEDBACK")
_STDOUT_LOCK = threading.Lock()  # twixtools prints its warnings, and threads share standard output


def read(path: Path, options: ReadOptions) -> Scan:
    _check_length(path)
    with _STDOUT_LOCK, contextlib.redirect_stdout(io.StringIO()):
        measurements = twixtools.read_twix(
            str(path), parse_geometry=False, parse_pmu=False, verbose=False, keep_acqend=True
        )
    last = measurements[-1]  # adjustment scans come first
    if not last["mdb"] or not last["mdb"][-1].is_flag_set("ACQEND"):
        raise InputError("it is cut short: the measurement has no end mark. Export it again.")
    blocks = [block for block in last["mdb"] if block.is_image_scan()]
    if not blocks:
        raise InputError("it holds no image readouts, only adjustments. Export the scan itself.")
    noise = [_select_blocks(measurement, "NOISEADJSCAN") for measurement in reversed(measurements)]
    with path.open("rb") as file:
        readouts = _describe_readouts(file, blocks, next(filter(None, noise), []))
        encoding = _read_encoding(last["hdr"], blocks[0].mdh, readouts)
        scan = assemble(readouts, encoding)
        reference = [
            block
            for block in _select_blocks(last, "PATREFSCAN", "PATREFANDIMASCAN")
            if not any(map(block.is_flag_set, _NOT_LINES))
        ]
        if not all(block.is_image_scan() for block in reference):
            scan = with_calibration(scan, _describe_readouts(file, reference, []), encoding)
    return replace(scan, format="twix")


def _select_blocks(measurement: dict[str, Any], *flags: str) -> list[Any]:
    return [block for block in measurement["mdb"] if any(map(block.is_flag_set, flags))]


def _describe_readouts(file: IO[bytes], blocks: list[Any], noise: list[Any]) -> Readouts:
    heads = [block.mdh for block in blocks]

    def read_counters(*names: str) -> Ints:
        return np.array([[getattr(head.Counter, name) for name in names] for head in heads])

    def read_samples(block: Any) -> Samples:
        block.fid = file  # else it opens the file anew for each readout
        return block.data

    positions = [head.SliceData.SlicePos for head in heads]
    quaternions = np.array([list(head.SliceData.Quaternion) for head in heads])
    directions = np.zeros((len(heads), 3, 3))
    if np.abs(quaternions).sum(axis=1).all():  # its columns are phase, readout and normal
        rotations = Rotation.from_quat(np.roll(quaternions, -1, axis=1)).as_matrix()
        directions = rotations.transpose(0, 2, 1)[:, [1, 0, 2]]
    return Readouts(
        read_samples=lambda index: read_samples(blocks[index]),
        coils=np.array([head.UsedChannels for head in heads]),
        length=np.array([head.SamplesInScan for head in heads]),
        centre=np.array([head.CenterCol for head in heads]),
        discard=np.array([(head.CutOff.Pre, head.CutOff.Post) for head in heads]),
        is_reversed=np.array([block.is_flag_set("REFLECT") for block in blocks]),
        line=read_counters("Lin")[:, 0],
        partition=read_counters("Par")[:, 0],
        slice=read_counters("Sli")[:, 0],
        contrast=read_counters("Eco", "Set"),
        frame=read_counters("Rep", "Phs"),
        repeat=read_counters("Ave", "Seg"),
        position=np.array([(position.Sag, position.Cor, position.Tra) for position in positions]),
        directions=directions,
        noise=[read_samples(block) for block in noise],
    )


def _check_length(path: Path) -> None:
    """Refuse a file that is cut short. twixtools would trust its lengths and read past its end."""
    size = path.stat().st_size
    if size > 12 * MAX_SAMPLES:
        raise InputError("it is over the limit of 12 GB. Split it.")
    with path.open("rb") as file:
        is_raid, count = twixtools.helpers.idea_version_check(file)
        end = int.from_bytes(file.read(4), "little")
        if is_raid:
            file.seek(0)
            entries = np.fromfile(file, twixtools.hdr_def.MultiRaidFileHeader, 1)["entry"]
            ends = [int(entry["off_"]) + int(entry["len_"]) for entry in entries.ravel()[:count]]
            end = max(ends, default=0)
    if not 0 < end <= size:
        raise InputError("it is cut short, or not a Siemens twix file. Export it again.")


def _read_encoding(header: dict[str, Any], first_head: Any, readouts: Readouts) -> EncodingSpace:
    protocol, centre = header["MeasYaps"], (first_head.CenterLin, first_head.CenterPar)
    if "pulseq" in str(protocol.get("tSequenceFileName")).lower():
        # The interpreter leaves the protocol's matrix as it found it, so only the data counts.
        size = (
            first_head.SamplesInScan,
            int(readouts.line.max()) + 1,
            int(readouts.partition.max()) + 1,
        )
        return EncodingSpace(size, size, centre=centre)
    kspace, slab = protocol["sKSpace"], protocol["sSliceArray"]["asSlice"][0]
    trajectory = _TRAJECTORIES.get(int(kspace.get("ucTrajectory", 1)), "other")
    if np.ravel(header["Meas"].get("alRegridMode", 1))[0] in (2, 4):
        trajectory = "ramp-sampled EPI"
    readout_oversampling = float(header["Dicom"].get("flReadoutOSFactor") or 2)
    rows, partitions = int(kspace["lBaseResolution"]), int(kspace.get("lPartitions", 1))
    read_mm, phase_mm, slab_mm = (slab[key] for key in ("dReadoutFOV", "dPhaseFOV", "dThickness"))
    is_3d = np.ptp(readouts.partition) > 0
    slice_oversampling = kspace.get("dSliceOversamplingForDialog", 0) if is_3d else 0
    slices = int(kspace["lImagesPerSlab"]) if is_3d else 1
    return EncodingSpace(
        encoded=(
            round(rows * readout_oversampling),
            int(kspace["lPhaseEncodingLines"]),
            partitions,
        ),
        recon=(rows, round(rows * phase_mm / read_mm), slices),
        encoded_mm=(
            read_mm * readout_oversampling,
            phase_mm * (1 + kspace.get("dPhaseOversamplingForDialog", 0)),
            slab_mm * (1 + slice_oversampling),
        ),
        recon_mm=(read_mm, phase_mm, slab_mm),
        centre=centre,
        trajectory=trajectory,
        mirrored=True,
    )
