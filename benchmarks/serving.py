"""The server beside a per-readout one on the `ismrmrd` package, and how soon its answer comes.

Each server is a process of its own on a free loopback port. Run as a module, this is the peer.
"""

import socket
import statistics
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from benchmarks.fastmri_files import fft2, header_xml, ifft2, middle, rss
from benchmarks.timing import Result, median_seconds

SLICES, COILS, SIZE = 30, 8, 256


def peer():
    """Reads one `Acquisition` at a time, and returns each slice's root sum of squares."""
    import ismrmrd

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"Listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rwb", 2**20) as stream:
            stream.read(2 + 1024 + 2)
            text = stream.read(struct.unpack("<I", stream.read(4))[0]).rstrip(b"\0")
            encoding = ismrmrd.xsd.CreateFromDocument(text).encoding[0]
            size, shown, slices = (
                encoding.encodedSpace.matrixSize,
                encoding.reconSpace.matrixSize,
                {},
            )
            while struct.unpack("<H", stream.read(2))[0] == 1008:
                one = ismrmrd.Acquisition.deserialize_from(stream.read)
                if (index := one.idx.slice) not in slices:
                    slices[index] = np.zeros((one.active_channels, size.y, size.x), np.complex64)
                slices[index][:, one.idx.kspace_encode_step_1] = one.data
                if one.is_flag_set(ismrmrd.ACQ_LAST_IN_SLICE):
                    shifted = np.fft.ifftshift(slices.pop(index), (1, 2))
                    coils = np.fft.fftshift(np.fft.ifft2(shifted, norm="ortho"), (1, 2))
                    pixels = rss(middle(coils, shown.y, shown.x))
                    stream.write(struct.pack("<H", 1022))
                    image = ismrmrd.Image.from_array(pixels, acquisition=one, transpose=False)
                    image.serialize_into(stream.write)
                    stream.flush()
            stream.write(struct.pack("<H", 4))


@contextmanager
def _running(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield int(process.stdout.readline().rpartition(b":")[2])
        finally:
            process.kill()


def _stream(kspace, lines, fov_mm, slice_mm, config, interleaved=False):
    """A session's bytes, for k-space (slices, coils, readout, lines) that is oversampled twice."""
    from scantrial.data.formats import mrd

    conditions = "<H1resonanceFrequency_Hz>63000000</H1resonanceFrequency_Hz>"
    header = header_xml(
        (2 * SIZE, SIZE, 1),
        (SIZE, SIZE, 1),
        pixel_mm=fov_mm / SIZE,
        extra=f"<acquisitionSystemInformation/><experimentalConditions>{conditions}</experimentalConditions>",
    )
    parts = [mrd.Text(mrd.CONFIG_NAME, config), mrd.Text(mrd.HEADER, header)]
    head = np.zeros((), mrd.READOUT_HEAD)
    head["number_of_samples"], head["active_channels"], head["center_sample"] = (
        2 * SIZE,
        COILS,
        SIZE,
    )
    head["read_dir"], head["phase_dir"], head["slice_dir"] = np.eye(3)
    order = [(index, line) for index in range(len(kspace)) for line in lines]
    for index, line in sorted(order, key=lambda pair: pair[::-1]) if interleaved else order:
        head["idx"]["slice"], head["idx"][mrd.LINE] = index, line
        head["flags"], head["position"] = 128 * (line == lines[-1]), (0, 0, index * slice_mm)
        parts.append(mrd.Readout(head.tobytes(), b"", kspace[index, :, :, line].tobytes()))
    return b"".join([*map(bytes, parts), mrd.CLOSING])


def _session(port, content):
    """The images returned, and the seconds from the last byte sent to the last one received."""
    from scantrial.data.formats import mrd

    with socket.create_connection(("127.0.0.1", port)) as link, ThreadPoolExecutor(1) as pool:
        sent = pool.submit(lambda: link.sendall(content) or time.perf_counter())
        with link.makefile("rb", 0) as stream:
            images = [own for own in mrd.messages(stream) if isinstance(own, mrd.Image)]
        return images, time.perf_counter() - sent.result()


def _patient():
    """A virtual brain's k-space, its field of view and its slice spacing."""
    from scantrial.data.coil_arrays import with_simulated_coils
    from scantrial.data.virtual import virtual_patient

    scan = virtual_patient(np.random.default_rng(1), matrix=SIZE, slices=SLICES)[0]
    margins = [(0, 0), (SIZE // 2, SIZE // 2), (0, 0)]
    slices = with_simulated_coils(scan, COILS).kspace[:, 0, 0]
    kspace = np.array([fft2(np.pad(ifft2(own), margins)) for own in slices], np.complex64)
    return kspace, scan.voxel_mm[0] * SIZE, scan.voxel_mm[2]


def _model(folder, slice_mm):
    """The default reader on 8% of the lines. One epoch will do, as weights change no time."""
    import scantrial

    cohort = scantrial.virtual_cohort(folder / "serving-cohort", patients=10, matrix=SIZE, slices=6)
    study = scantrial.Study(
        targets=["lesion"],
        reference="short",
        folds=2,
        coils={"kind": "simulated", "count": COILS},
        sequence={"slices": SLICES, "slice_mm": slice_mm},
        training={"epochs": 1},
        arms={"short": {"sampling": {"kind": "centre", "rate": 0.08}}},
    )
    scantrial.run(study, cohort, folder / "serving-run")
    return folder / "serving-run" / "models" / "short"


def server(folder):
    from scantrial import Model

    kspace, *geometry = _patient()
    every, serve = range(SIZE), ("scantrial", "serve", "--port", 0, "--out", folder / "served")

    def answer(case, port, lines, interleaved):
        content = _stream(kspace, lines, *geometry, b"scantrial", interleaved)
        sessions = [_session(port, content) for _ in range(4)]
        first, *rest = (seconds for _, seconds in sessions)
        words = sessions[-1][0][-1].attributes["ImageComments"][0]
        order = "interleaved" if interleaved else "in turn"
        note = f"{SLICES} slices {order}, {len(lines)} lines; first scan {first:.2f} s; '{words}'"
        return Result(f"Answer, {case}", "the limit of 1 s", statistics.median(rest), 1, 1, note)

    with _running(*serve) as ours, _running("benchmarks.serving") as theirs:
        plain, gated = (_stream(kspace, every, *geometry, own) for own in (b"images", b"gate"))
        images = [np.array([i.pixels for i in _session(p, plain)[0]]) for p in (ours, theirs)]
        *seconds, with_gate = median_seconds(
            lambda: _session(ours, plain),
            lambda: _session(theirs, plain),
            lambda: _session(ours, gated),
            repeats=3,
        )
        note = (
            f"{len(plain) / 1e6:.0f} MB; {with_gate:.2f} s with the quality gate; images "
            f"{np.abs(images[0] - images[1]).max() / images[1].max():.0e} apart"
        )
        results = [Result("MRD reconstruction", "ismrmrd, per readout", *seconds, 2, note)]
        results += [answer("quality gate", ours, every, own) for own in (False, True)]
    model = _model(folder, geometry[1])
    lines = [line + SIZE // 2 for line in Model.load(model).card.acquisition.lines]
    with _running(*serve, model) as ours:
        return [*results, answer("model", ours, lines, True)]


if __name__ == "__main__":
    peer()
