"""Siemens raw data (`.dat`), VB and later. Its readouts are read with MRD's headers."""

import contextlib
import io
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import twixtools
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from scantrial.base.errors import InputError
from scantrial.data.formats import records
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.ismrmrd import choose_part
from scantrial.data.formats.mrd import READOUT_HEAD
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.raw_scan import read_raw_scan
from scantrial.data.formats.records import Records
from scantrial.data.scan import MAX_SAMPLES, Scan

_TRAJECTORIES = {1: "cartesian", 2: "radial", 4: "spiral", 8: "blade"}
_FLAGS = {
    "NOISEADJSCAN": records.NOISE,
    "PATREFSCAN": records.CALIBRATION,
    "PATREFANDIMASCAN": records.CALIBRATION_AND_IMAGE,
    "REFLECT": records.REVERSE,
    "PHASCOR": records.PHASE_CORRECTION,
    "RTFEEDBACK": records.NAVIGATOR,
    "HPFEEDBACK": records.NAVIGATOR,
    "PHASESTABSCAN": records.NAVIGATOR,
    "REFPHASESTABSCAN": records.NAVIGATOR,
    "RETRO_DUMMYSCAN": records.DUMMY,
    "SLICE_ACCEL_REFSCAN": records.DUMMY,
    "SLICE_ACCEL_PHASCOR": records.DUMMY,
    "CT_NORMALIZE": records.DUMMY,
    "noname60": records.DUMMY,
}
_COUNTERS = {
    "Lin": records.LINE,
    "Par": records.PARTITION,
    "Ave": "average",
    "Sli": "slice",
    "Eco": "contrast",
    "Phs": "phase",
    "Rep": "repetition",
    "Set": "set",
    "Seg": "segment",
}
_FREE_COUNTERS = ("Ida", "Idb", "Idc", "Idd", "Ide")
_STDOUT_LOCK = threading.Lock()  # twixtools prints its warnings, and threads share standard output


class _SamplesOnDisk(Sequence[Any]):
    """The samples of some blocks, each read when it is needed."""

    def __init__(self, file: IO[bytes], blocks: list[Any]) -> None:
        self._file, self._blocks = file, blocks

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: Any) -> Any:
        block = self._blocks[index]
        block.fid = self._file  # else it opens the file anew for each readout
        return np.ascontiguousarray(block.data, np.complex64)


def read(path: Path, options: ReadOptions) -> Scan:
    _check_length(path)
    with _STDOUT_LOCK, contextlib.redirect_stdout(io.StringIO()):
        measurements = twixtools.read_twix(
            str(path), parse_geometry=False, parse_pmu=False, verbose=False, keep_acqend=True
        )
    by_number = {str(index + 1): index for index in range(len(measurements))}
    # Adjustment scans come first, so the scan itself is the last.
    index = choose_part(by_number, options.get("part") or str(len(measurements)))
    measurement = measurements[index]
    if not measurement["mdb"] or not measurement["mdb"][-1].is_flag_set("ACQEND"):
        raise InputError("it is cut short: the measurement has no end mark. Export it again.")
    blocks = [
        block
        for block in measurement["mdb"]
        if not (block.is_flag_set("ACQEND") or block.is_flag_set("SYNCDATA"))
    ]
    if not any(block.is_image_scan() for block in blocks):
        raise InputError("it holds no image readouts, only adjustments. Export the scan itself.")
    if not _select_noise(measurement):
        blocks += next(filter(None, map(_select_noise, reversed(measurements[:index]))), [])
    with path.open("rb") as file:
        raw = Records(_convert_heads(blocks), _SamplesOnDisk(file, blocks), [b""] * len(blocks))
        encoding = _read_encoding(measurement["hdr"], raw.head[raw.is_image])
        return replace(read_raw_scan(raw, encoding, options), format="twix")


def _select_noise(measurement: dict[str, Any]) -> list[Any]:
    return [block for block in measurement["mdb"] if block.is_flag_set("NOISEADJSCAN")]


def _convert_heads(blocks: list[Any]) -> NDArray[np.void]:
    """Return the blocks' headers as Siemens' own converter to MRD writes them."""
    mdhs = [block.mdh for block in blocks]
    heads = np.zeros(len(mdhs), READOUT_HEAD)
    masks = np.array([mdh.EvalInfoMask for mdh in mdhs], np.uint64)
    for name, flag in _FLAGS.items():
        is_set = (masks >> np.uint64(twixtools.mdh_def.mask_dict[name])) & np.uint64(1) > 0
        heads["flags"][is_set] |= np.uint64(flag)
    heads["active_channels"] = [mdh.UsedChannels for mdh in mdhs]
    heads["number_of_samples"] = [mdh.SamplesInScan for mdh in mdhs]
    heads["center_sample"] = [mdh.CenterCol for mdh in mdhs]
    heads["discard_pre"] = [mdh.CutOff.Pre for mdh in mdhs]
    heads["discard_post"] = [mdh.CutOff.Post for mdh in mdhs]
    counters = [mdh.Counter for mdh in mdhs]
    for name, field in _COUNTERS.items():
        heads["idx"][field] = [getattr(counter, name) for counter in counters]
    for column, name in enumerate(_FREE_COUNTERS):
        heads["idx"]["user"][:, column] = [getattr(counter, name) for counter in counters]
    centres = [(mdh.CenterLin, mdh.CenterPar) for mdh in mdhs]
    heads["idx"]["user"][:, records.CENTRE_COUNTERS] = centres

    positions = [mdh.SliceData.SlicePos for mdh in mdhs]
    heads["position"] = [(position.Sag, position.Cor, position.Tra) for position in positions]
    quaternions = np.array([list(mdh.SliceData.Quaternion) for mdh in mdhs])
    if (is_stated := quaternions.any(axis=1)).any():
        rotations = Rotation.from_quat(np.roll(quaternions[is_stated], -1, axis=1)).as_matrix()
        for column, name in enumerate(("phase_dir", "read_dir", "slice_dir")):
            heads[name][is_stated] = rotations[:, :, column]
    return heads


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


def _read_encoding(header: dict[str, Any], heads: NDArray[np.void]) -> EncodingSpace:
    """Return the encoding that the protocol states, for image readouts with these MRD headers."""
    protocol, counters = header["MeasYaps"], heads["idx"]
    line, partition = counters["user"][0, records.CENTRE_COUNTERS].tolist()
    is_multiband = protocol.get("sSliceAcceleration", {}).get("lMultiBandFactor", 1) > 1
    if "pulseq" in str(protocol.get("tSequenceFileName")).lower():
        # The interpreter leaves the protocol's matrix as it found it, so only the data counts.
        size = (
            int(heads["number_of_samples"][0]),
            int(counters[records.LINE].max()) + 1,
            int(counters[records.PARTITION].max()) + 1,
        )
        return EncodingSpace(size, size, centre=(line, partition), mirrored=True, is_pulseq=True)
    kspace, slab = protocol["sKSpace"], protocol["sSliceArray"]["asSlice"][0]
    trajectory = _TRAJECTORIES.get(int(kspace.get("ucTrajectory", 1)), "other")
    if np.ravel(header["Meas"].get("alRegridMode", 1))[0] in (2, 4):
        trajectory = "ramp-sampled EPI"
    readout_oversampling = float(header["Dicom"].get("flReadoutOSFactor") or 2)
    rows, partitions = int(kspace["lBaseResolution"]), int(kspace.get("lPartitions", 1))
    read_mm, phase_mm, slab_mm = (slab[key] for key in ("dReadoutFOV", "dPhaseFOV", "dThickness"))
    is_3d = np.ptp(counters[records.PARTITION]) > 0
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
        centre=(line, partition),
        trajectory=trajectory,
        mirrored=True,
        slices=int(protocol["sSliceArray"].get("lSize", 1)),
        is_multiband=is_multiband,
    )
