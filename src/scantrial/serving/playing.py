"""Any scan as the messages that a scanner would send."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import h5py
import numpy as np
from numpy.typing import NDArray

from scantrial.acquisition.conversion import stack_of
from scantrial.acquisition.protocol import Acquisition
from scantrial.data.formats import format_of, hdf5, ismrmrd, mrd
from scantrial.data.formats.mrd_images import image_of, placement
from scantrial.data.formats.sequence_settings import SETTINGS, HeaderSettings
from scantrial.data.scan import Scan
from scantrial.serving.facts import LIMITS


def recorded(path: Path) -> Iterator[mrd.Message] | None:
    """An ISMRMRD file's own header and readouts. None for any other kind of file."""
    if path.is_dir() or format_of(path) != "hdf5":
        return None
    with h5py.File(path, "r") as file:
        if "kspace" in file or not (groups := hdf5._ismrmrd_groups(file)):
            return None
        header, records = ismrmrd.header_of(groups[-1]), ismrmrd.records_of(groups[-1])
    return chain([mrd.Text(mrd.HEADER, bytes(header))], mrd.as_readouts(records))


def acquired(scan: Scan, acquisition: Acquisition, *, as_acquired: bool = False) -> Scan:
    """What this acquisition measures of a full scan, noise and all, as `predict` simulates it."""
    prepared, stack = acquisition.prepare(scan, as_acquired), stack_of(acquisition, scan)
    # Where the scanner's slices are thicker, a prepared scan repeats each.
    slices = np.unique(stack.covering, return_index=True)[1].tolist()
    planes = np.array([_planes(acquisition, prepared, index) for index in slices])
    planes[[not prepared.kspace[index].any() for index in slices]] = 0  # noise is no signal
    named = [part.contrast for part in acquisition.parts if isinstance(part.contrast, str)]
    names = tuple(dict.fromkeys(named))
    contrasts = [
        names.index(part.contrast) if isinstance(part.contrast, str) else part.contrast or 0
        for part in acquisition.parts
    ]
    frames = [part.frame or 0 for part in acquisition.parts]
    # A model that reads frame 3 looks for it there, so the places before it hold copies.
    kspace = np.tile(planes[:, :1, None], (1, max(contrasts) + 1, max(frames) + 1, 1, 1, 1))
    kspace[:, contrasts, frames] = planes
    scale = np.divide(prepared.matrix, acquisition.matrix)
    affine = prepared.affine
    if affine is not None:
        change = np.diag([*scale, stack.spacing_mm / stack.source_mm, 1])
        middle = np.array(prepared.image_shape) // 2 - scale * (np.array(acquisition.matrix) // 2)
        change[:3, 3] = *middle, stack.centres[0]
        affine = affine @ change
    trajectory = None
    if acquisition.trajectory:
        places = acquisition.coordinates.astype(np.float32)
        trajectory = np.broadcast_to(places, (*kspace.shape[:3], *places.shape))
    return Scan(
        kspace,
        np.asarray(np.all(kspace.any(axis=(0, 3, 4)), axis=(0, 1)) & (trajectory is None)),
        affine,
        prepared.oriented,
        image_matrix=acquisition.matrix,
        contrasts=names,
        trajectory=trajectory,
    )


def _planes(acquisition: Acquisition, prepared: Scan, index: int) -> NDArray[np.complex64]:
    """(parts, coils, readout, lines or shots) of one slice, with zeros for the lines left out."""
    parts, width = acquisition.measure([(prepared, index)]).parts, acquisition.matrix[1]
    if acquisition.trajectory:
        return np.concatenate([own.samples.numpy() for own in parts])
    filled = np.zeros((len(parts), *parts[0].samples.shape[1:-1], width), np.complex64)
    for into, own in zip(filled, parts, strict=True):
        into[..., own.sampling.numpy() + width // 2] = own.samples[0].numpy()
    return filled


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
