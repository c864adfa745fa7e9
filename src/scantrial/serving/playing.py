"""Any scan as the messages that a scanner would send."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import h5py
import numpy as np
from numpy.typing import NDArray

from scantrial.data.formats import format_of, hdf5, ismrmrd, mrd
from scantrial.data.formats.mrd_images import image_of, placement
from scantrial.data.formats.sequence_settings import SETTINGS, HeaderSettings
from scantrial.data.loader import PreparedScan
from scantrial.data.scan import Scan
from scantrial.protocol.protocol import Protocol
from scantrial.serving.facts import LIMITS
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.low_field import scanner_stack
from scantrial.simulation.preparation import prepare


def recorded(path: Path) -> Iterator[mrd.Message] | None:
    """An ISMRMRD file's own header and readouts. None for any other kind of file."""
    if path.is_dir() or format_of(path) != "hdf5":
        return None
    with h5py.File(path, "r") as file:
        if "kspace" in file or not (groups := hdf5._ismrmrd_groups(file)):
            return None
        header, records = ismrmrd.header_of(groups[-1]), ismrmrd.records_of(groups[-1])
    return chain([mrd.Text(mrd.HEADER, bytes(header))], mrd.as_readouts(records))


def acquired(scan: Scan, protocol: Protocol, *, as_acquired: bool = False) -> Scan:
    """Return what a protocol measures of a full scan, noise and all, as `predict` simulates it."""
    prepared, stack = prepare(scan, protocol, as_acquired), scanner_stack(protocol, scan)
    # Where the scanner's slices are thicker, a prepared scan repeats each.
    indices = np.unique(stack.covering, return_index=True)[1].tolist()
    measured = np.array([_zero_filled(prepared, protocol, index) for index in indices])
    names = tuple(contrast for contrast in protocol.contrasts if isinstance(contrast, str))
    contrasts = [names.index(c) if isinstance(c, str) else c or 0 for c in protocol.contrasts]
    frames = list(range(protocol.frames)) if protocol.is_cine else [protocol.frame or 0]
    # A model that reads frame 3 looks for it there, so the places before it hold copies.
    kspace = np.tile(measured[:, :1, :1], (1, max(contrasts) + 1, max(frames) + 1, 1, 1, 1))
    kspace[:, np.array(contrasts)[:, None], frames] = measured
    scale, affine = np.divide(prepared.scan.matrix, protocol.matrix), prepared.scan.affine
    if affine is not None:
        to_source = np.diag([*scale, stack.spacing_mm / stack.source_mm, 1])
        middle = np.array(prepared.scan.image_shape) // 2 - scale * (np.array(protocol.matrix) // 2)
        to_source[:3, 3] = *middle, stack.centres[0]
        affine = affine @ to_source
    trajectory = None
    if protocol.trajectory:
        coordinates = protocol.coordinates().astype(np.float32)
        trajectory = np.broadcast_to(coordinates, (*kspace.shape[:3], *coordinates.shape))
    return Scan(
        kspace,
        np.asarray(np.all(kspace.any(axis=(0, 3, 4)), axis=(0, 1)) & (trajectory is None)),
        affine,
        prepared.scan.oriented,
        image_matrix=protocol.matrix,
        contrasts=names,
        trajectory=trajectory,
    )


def _zero_filled(prepared: PreparedScan, protocol: Protocol, index: int) -> NDArray[np.complex64]:
    """Return one slice's (contrasts, frames, coils, readout, lines or shots) on the whole grid."""
    measurement, has_signal = measure_slices(prepared.slices([index]), protocol)
    samples = measurement.samples[0].cpu().numpy()
    if not has_signal:  # Noise is no signal.
        samples = np.zeros_like(samples)
    if protocol.trajectory:
        return samples
    kspace = np.zeros((*samples.shape[:-1], protocol.matrix[1]), np.complex64)
    for image, mask in zip(np.ndindex(samples.shape[:2]), protocol.masks, strict=True):
        kspace[image][..., mask + protocol.matrix[1] // 2] = samples[image][..., : len(mask)]
    return kspace


def as_readouts(scan: Scan, protocol: str, settings: HeaderSettings) -> Iterator[mrd.Message]:
    """A header, then each line or shot that holds anything, slice by slice."""
    held = np.asarray(scan.kspace.any(axis=(0, 3, 4)))
    held = (held & scan.acquired if scan.simulated else held) | (scan.trajectory is not None)
    lines = np.flatnonzero(held.any(axis=(0, 1)))
    yield _header(
        scan, protocol, settings, (int(lines.min(initial=2**15)), int(lines.max(initial=0)))
    )
    coils, samples = scan.kspace.shape[3:5]
    planes = np.argwhere(held)
    heads = np.zeros(len(planes), mrd.READOUT_HEAD)
    sizes = {"number_of_samples": samples, "active_channels": coils, "available_channels": coils}
    path = {
        "center_sample": samples // 2,
        "trajectory_dimensions": 2 * (scan.trajectory is not None),
    }
    for name, value in ({"version": 1} | sizes | path).items():
        heads[name] = value
    for name, column in zip(("contrast", "phase", mrd.LINE), planes.T, strict=True):
        heads["idx"][name] = column
    heads["flags"][-1:] = ismrmrd.LAST_IN_SLICE
    middle = [
        n // 2 - (n - kept) // 2 for n, kept in zip(scan.matrix, scan.image_shape, strict=True)
    ]
    for index in range(scan.slices):
        heads["idx"]["slice"] = index
        for name, value in placement(scan, index, middle).items():
            heads[name] = value
        for head, (contrast, frame, line) in zip(heads, planes.tolist(), strict=True):
            places = b""
            if scan.trajectory is not None:
                places = scan.trajectory[index, contrast, frame, :, line].tobytes()
            data = scan.kspace[index, contrast, frame, :, :, line]
            yield mrd.Readout(head.tobytes(), places, data.tobytes())


def as_images(scan: Scan, protocol: str, settings: HeaderSettings) -> Iterator[mrd.Message]:
    """A header, then the magnitude images, as a scanner's own reconstruction would send them."""
    yield _header(scan, protocol, settings, None)
    for index in range(scan.slices):
        planes = scan.image([index])[0]
        for contrast, frame in np.ndindex(planes.shape[:2]):
            counters = {"slice": index, "contrast": contrast, "phase": frame}
            yield image_of(planes[contrast, frame], scan, index, {}, **counters)


def _header(
    scan: Scan, protocol: str, settings: HeaderSettings, lines: tuple[int, int] | None
) -> mrd.Text:
    def space(shape: tuple[int, int]) -> dict[str, object]:
        size, extent = (*shape, 1), np.multiply(scan.voxel_mm or 0, (*shape, 1)).tolist()
        return {
            "matrixSize": dict(zip("xyz", size, strict=True)),
            "fieldOfView_mm": dict(zip("xyz", extent, strict=True)),
        }

    def limit(first: int, last: int, centre: int = 0) -> dict[str, int]:
        return {"minimum": first, "maximum": last, "center": centre}

    def stated(section: str) -> dict[str, object]:
        paths = {name: path.split("/") for name, (path, _) in SETTINGS.items()}
        return {paths[n][1]: list(own) for n, own in settings.items() if paths[n][0] == section}

    limits = {LIMITS[mrd.LINE]: limit(*lines, scan.kspace.shape[-1] // 2)} if lines else {}
    counts = zip(("slice", "contrast", "phase"), scan.kspace.shape, strict=False)
    parameters = {"contrasts": ",".join(scan.contrasts), "trajectory_units": "cycles/fov"}
    root = ElementTree.Element("ismrmrdHeader", xmlns="http://www.ismrm.org/ISMRMRD")
    _fill(
        root,
        {
            "measurementInformation": {
                "patientPosition": "HFS",
                "protocolName": mrd.printable(protocol),
            },
            "acquisitionSystemInformation": stated("acquisitionSystemInformation"),
            "experimentalConditions": {"H1resonanceFrequency_Hz": 0},
            "encoding": {
                "encodedSpace": space(scan.matrix),
                "reconSpace": space(scan.image_shape),
                "encodingLimits": limits | {name: limit(0, n - 1) for name, n in counts},
                "trajectory": "cartesian" if scan.trajectory is None else "other",
            },
            "sequenceParameters": stated("sequenceParameters"),
            "userParameters": {
                "userParameterString": [{"name": n, "value": v} for n, v in parameters.items() if v]
            },
        },
    )
    return mrd.Text(mrd.HEADER, ElementTree.tostring(root, encoding="utf-8"))


def _fill(parent: ElementTree.Element, content: Any) -> None:
    if not isinstance(content, dict):
        parent.text = str(content)
        return
    for name, inner in content.items():
        for one in inner if isinstance(inner, list) else [inner]:
            _fill(ElementTree.SubElement(parent, name), one)
