"""The server beside a per-readout one on the `ismrmrd` package, and how soon its answer comes.

Each server is a process of its own on a free loopback port. Run as a module, this is the peer, so
scantrial is imported only inside the functions that need it.
"""

import socket
import statistics
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.fastmri_files import fft2, header_xml, ifft2, middle, rss
from benchmarks.timing import Result, median_seconds

SLICES, COILS, SIZE = 30, 8, 256
_CLOSE_ID, _READOUT_ID, _IMAGE_ID = 4, 1008, 1022  # of MRD messages
_LAST_IN_SLICE_FLAG = 128


def serve_as_peer():
    """Read each `Acquisition` from the socket, and return each slice's root sum of squares."""
    import ismrmrd

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"Listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rwb", 2**20) as stream:
            stream.read(2 + 1024 + 2)  # the configuration's name, and the header's ID
            text = stream.read(struct.unpack("<I", stream.read(4))[0]).rstrip(b"\0")
            encoding = ismrmrd.xsd.CreateFromDocument(text).encoding[0]
            size, shown = encoding.encodedSpace.matrixSize, encoding.reconSpace.matrixSize
            slices = {}
            while struct.unpack("<H", stream.read(2))[0] == _READOUT_ID:
                readout = ismrmrd.Acquisition.deserialize_from(stream.read)
                if (index := readout.idx.slice) not in slices:
                    slices[index] = np.zeros(
                        (readout.active_channels, size.y, size.x), np.complex64
                    )
                slices[index][:, readout.idx.kspace_encode_step_1] = readout.data
                if readout.is_flag_set(ismrmrd.ACQ_LAST_IN_SLICE):
                    shifted = np.fft.ifftshift(slices.pop(index), (1, 2))
                    coils = np.fft.fftshift(np.fft.ifft2(shifted, norm="ortho"), (1, 2))
                    pixels = rss(middle(coils, shown.y, shown.x))
                    stream.write(struct.pack("<H", _IMAGE_ID))
                    image = ismrmrd.Image.from_array(pixels, acquisition=readout, transpose=False)
                    image.serialize_into(stream.write)
                    stream.flush()
            stream.write(struct.pack("<H", _CLOSE_ID))


class _ServerProcess(NamedTuple):
    port: int
    process: psutil.Process

    def cpu_s(self):
        return sum(self.process.cpu_times()[:2])

    def resident_mb(self):
        return self.process.memory_info().rss / 1e6


@contextmanager
def _start_server(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            port = int(process.stdout.readline().rpartition(b":")[2])
            yield _ServerProcess(port, psutil.Process(process.pid))
        finally:
            process.kill()


def _start_scantrial(folder, *model):
    return _start_server("scantrial", "serve", *model, "--port", 0, "--out", folder / "served")


def _encode_session(kspace, lines, fov_mm, slice_mm, config, interleaved=False):
    """Return a session's bytes, for twice oversampled k-space (slices, coils, readout, lines)."""
    from scantrial.data.formats import mrd
    from scantrial.data.formats.records import LINE

    slices, coils, _, size = kspace.shape
    hertz = "<H1resonanceFrequency_Hz>63000000</H1resonanceFrequency_Hz>"
    extra = (
        f"<acquisitionSystemInformation/><experimentalConditions>{hertz}</experimentalConditions>"
    )
    header = header_xml((2 * size, size, 1), (size, size, 1), pixel_mm=fov_mm / size, extra=extra)
    parts = [mrd.Text(mrd.CONFIG_NAME, config), mrd.Text(mrd.HEADER, header)]
    head = np.zeros((), mrd.READOUT_HEAD)
    head["number_of_samples"], head["center_sample"] = 2 * size, size
    head["active_channels"] = coils
    # A virtual patient's rows run to the back, and its columns to the left.
    head["read_dir"], head["phase_dir"], head["slice_dir"] = (0, 1, 0), (1, 0, 0), (0, 0, 1)
    order = [(index, line) for index in range(slices) for line in lines]
    for index, line in sorted(order, key=lambda pair: pair[::-1]) if interleaved else order:
        head["idx"]["slice"], head["idx"][LINE] = index, line
        head["flags"] = _LAST_IN_SLICE_FLAG if line == lines[-1] else 0
        head["position"] = 0, 0, index * slice_mm
        parts.append(mrd.ReadoutMessage(head.tobytes(), b"", kspace[index, :, :, line].tobytes()))
    return b"".join([*map(bytes, parts), mrd.CLOSING])


def _send_session(port, content):
    """Return the server's images, and the seconds from the last byte sent to the last reply."""
    from scantrial.data.formats import mrd

    with socket.create_connection(("127.0.0.1", port)) as link, ThreadPoolExecutor(1) as pool:
        sent_at = pool.submit(lambda: link.sendall(content) or time.perf_counter())
        with link.makefile("rb", 0) as stream:
            images = [
                message for message in mrd.read_messages(stream) if isinstance(message, mrd.Image)
            ]
        return images, time.perf_counter() - sent_at.result()


def _simulate_patient(size, slices):
    """Return a virtual brain's k-space, its field of view and its slice spacing."""
    from benchmarks.coil_arrays import with_simulated_coils
    from scantrial.data.virtual import virtual_patient

    scan = virtual_patient(np.random.default_rng(1), matrix=size, slices=slices)[0]
    margins = [(0, 0), (size // 2, size // 2), (0, 0)]
    planes = with_simulated_coils(scan, COILS).kspace[:, 0, 0]
    kspace = np.array([fft2(np.pad(ifft2(plane), margins)) for plane in planes], np.complex64)
    return kspace, scan.voxel_mm[0] * size, scan.voxel_mm[2]


def _train_model(folder, size, slices, rate):
    """Return a model of central lines, and their counters. One epoch is as slow to use as many."""
    import scantrial

    shape = {"patients": 20, "matrix": size, "slices": slices}
    cohort = scantrial.virtual_cohort(folder / f"cohort-{size}", **shape)
    study = scantrial.Study(
        targets=["lesion"],
        reference="short",
        test_share=0.2,
        coils={"kind": "simulated", "count": COILS},
        reader="image",
        training={"epochs": 1},
        arms={"short": {"sampling": {"kind": "centre", "rate": rate}}},
    )
    model = scantrial.run(study, cohort, folder / f"run-{size}").folder / "models" / "short"
    return model, scantrial.Model.load(model).card.protocol.masks[0] + size // 2


def _read_headline(images):
    comments = images[-1].attributes["ImageComments"]
    headline = comments[0]
    assert "cannot assess" not in headline, f"A refusal would flatter the time: {comments}"
    return headline


def _magnitudes(image):
    return image.pixels * float(image.attributes.get("ScantrialScale", [1])[0])


def server_throughput(folder, repeats=7):
    kspace, *geometry = _simulate_patient(SIZE, SLICES)
    content = _encode_session(kspace, range(SIZE), *geometry, b"images")
    with _start_scantrial(folder) as ours, _start_server("benchmarks.serving") as theirs:
        servers = ours, theirs
        images = [
            np.array([_magnitudes(image) for image in _send_session(server.port, content)[0]])
            for server in servers
        ]
        cpu_before_s = np.array([server.cpu_s() for server in servers])
        seconds = median_seconds(
            *(partial(_send_session, server.port, content) for server in servers), repeats=repeats
        )
        cpu_s = ([server.cpu_s() for server in servers] - cpu_before_s) / (repeats + 1)
    note = (
        f"{len(content) / 1e6:.0f} MB; {cpu_s[0]:.2f} s of the server's CPU against "
        f"{cpu_s[1]:.2f}; images {np.abs(images[0] - images[1]).max() / images[1].max():.0e} apart"
    )
    return Result("MRD reconstruction", "ismrmrd, per readout", *seconds, target=2, note=note)


def server_answer(folder):
    """A scanner would take minutes to send what comes here at once, so no work is done ahead."""
    kspace, *geometry = _simulate_patient(SIZE, SLICES)

    def time_answer(case, server, lines, interleaved):
        content = _encode_session(kspace, lines, *geometry, b"scantrial", interleaved)
        (images, first_s), cpu_before_s = _send_session(server.port, content), server.cpu_s()
        seconds = statistics.median(_send_session(server.port, content)[1] for _ in range(5))
        cpu_s = (server.cpu_s() - cpu_before_s) / 5
        note = (
            f"{SLICES} slices {'interleaved' if interleaved else 'in turn'}, {len(lines)} lines; "
            f"first scan {first_s:.2f} s; {cpu_s:.2f} s of CPU in all; '{_read_headline(images)}'"
        )
        return Result(f"Answer, {case}", "the limit of 1 s", seconds, 1, target=1, note=note)

    with _start_scantrial(folder) as server:
        results = [
            time_answer("quality gate", server, range(SIZE), interleaved)
            for interleaved in (True, False)
        ]
    model, lines = _train_model(folder, SIZE, SLICES, rate=0.08)
    with _start_scantrial(folder, model) as server:
        return [*results, time_answer("model", server, lines, interleaved=True)]


def server_memory(folder, size=64, slices=6, scans_per_round=100):
    """Four clients at once send 500 scans to a model."""
    kspace, *geometry = _simulate_patient(size, slices)
    model, lines = _train_model(folder, size, slices, rate=0.5)
    content, cpu_s, resident_mb = _encode_session(kspace, lines, *geometry, b"scantrial"), [], []
    with _start_scantrial(folder, model) as server, ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            cpu_before_s = server.cpu_s()
            list(
                pool.map(
                    lambda _: _read_headline(_send_session(server.port, content)[0]),
                    range(scans_per_round),
                )
            )
            cpu_s.append(server.cpu_s() - cpu_before_s)
            resident_mb.append(f"{server.resident_mb():.0f}")
    note = f"CPU time; memory after each hundred: {', '.join(resident_mb)} MB"
    return Result(
        "Scans 401 to 500", "the first hundred", cpu_s[-1], cpu_s[0], target=0.9, note=note
    )


if __name__ == "__main__":
    serve_as_peer()
