"""The server beside a per-readout one on the `ismrmrd` package, and how soon its answer comes.

Each server is a process of its own on a free loopback port. Run as a module, this is the peer.
"""

import os
import socket
import statistics
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
            size, shown = encoding.encodedSpace.matrixSize, encoding.reconSpace.matrixSize
            slices = {}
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


class _Running(NamedTuple):
    port: int
    pid: int

    def _stat(self):
        return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()

    def cpu_s(self):
        return sum(map(int, self._stat()[11:13])) / os.sysconf("SC_CLK_TCK")

    def resident_mb(self):
        return int(self._stat()[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def _running(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield _Running(int(process.stdout.readline().rpartition(b":")[2]), process.pid)
        finally:
            process.kill()


def _serving(folder, *model):
    return _running("scantrial", "serve", *model, "--port", 0, "--out", folder / "served")


def _stream(kspace, lines, fov_mm, slice_mm, config, interleaved=False):
    """A session's bytes, for k-space (slices, coils, readout, lines) that is oversampled twice."""
    from scantrial.data.formats import mrd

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
    head["read_dir"], head["phase_dir"], head["slice_dir"] = np.eye(3)
    order = [(index, line) for index in range(slices) for line in lines]
    for index, line in sorted(order, key=lambda pair: pair[::-1]) if interleaved else order:
        head["idx"]["slice"], head["idx"][mrd.LINE] = index, line
        head["flags"], head["position"] = 128 * (line == lines[-1]), (0, 0, index * slice_mm)
        parts.append(mrd.ReadoutMessage(head.tobytes(), b"", kspace[index, :, :, line].tobytes()))
    return b"".join([*map(bytes, parts), mrd.CLOSING])


def _session(port, content):
    """The images returned, and the seconds from the last byte sent to the last one received."""
    from scantrial.data.formats import mrd

    with socket.create_connection(("127.0.0.1", port)) as link, ThreadPoolExecutor(1) as pool:
        sent = pool.submit(lambda: link.sendall(content) or time.perf_counter())
        with link.makefile("rb", 0) as stream:
            images = [own for own in mrd.read_messages(stream) if isinstance(own, mrd.Image)]
        return images, time.perf_counter() - sent.result()


def _patient(size, slices):
    """A virtual brain's k-space, its field of view and its slice spacing."""
    from scantrial.data.coil_arrays import with_simulated_coils
    from scantrial.data.virtual import virtual_patient

    scan = virtual_patient(np.random.default_rng(1), matrix=size, slices=slices)[0]
    margins = [(0, 0), (size // 2, size // 2), (0, 0)]
    planes = with_simulated_coils(scan, COILS).kspace[:, 0, 0]
    kspace = np.array([fft2(np.pad(ifft2(own), margins)) for own in planes], np.complex64)
    return kspace, scan.voxel_mm[0] * size, scan.voxel_mm[2]


def _model(folder, size, slices, slice_mm, rate):
    """The default reader on central lines, and their counters. Its weights change no time."""
    import scantrial

    cohort = scantrial.virtual_cohort(folder / f"cohort-{size}", patients=20, matrix=size, slices=6)
    study = scantrial.Study(
        targets=["lesion"],
        reference="short",
        test_share=0.2,
        coils={"kind": "simulated", "count": COILS},
        sequence={"slices": slices, "slice_mm": slice_mm},
        training={"epochs": 1},
        arms={"short": {"sampling": {"kind": "centre", "rate": rate}}},
    )
    model = scantrial.run(study, cohort, folder / f"run-{size}").folder / "models" / "short"
    return model, [line + size // 2 for line in scantrial.Model.load(model).card.acquisition.lines]


def _headline(images):
    words = images[-1].attributes["ImageComments"][0]
    assert "cannot assess" not in words, "a refusal is quick, and would flatter the time"
    return words


def server_throughput(folder, repeats=7):
    kspace, *geometry = _patient(SIZE, SLICES)
    content = _stream(kspace, range(SIZE), *geometry, b"images")
    with _serving(folder) as ours, _running("benchmarks.serving") as theirs:
        both = ours, theirs
        images = [np.array([i.pixels for i in _session(own.port, content)[0]]) for own in both]
        before = np.array([own.cpu_s() for own in both])
        seconds = median_seconds(
            *(partial(_session, own.port, content) for own in both), repeats=repeats
        )
        cpu = ([own.cpu_s() for own in both] - before) / (repeats + 1)
    note = (
        f"{len(content) / 1e6:.0f} MB; {cpu[0]:.2f} s of the server's CPU against {cpu[1]:.2f}; "
        f"images {np.abs(images[0] - images[1]).max() / images[1].max():.0e} apart"
    )
    return Result("MRD reconstruction", "ismrmrd, per readout", *seconds, 2, note)


def server_answer(folder):
    """A scanner would take minutes to send what comes here at once, so no work is done ahead."""
    kspace, *geometry = _patient(SIZE, SLICES)

    def answer(case, server, lines, interleaved):
        content = _stream(kspace, lines, *geometry, b"scantrial", interleaved)
        (images, first), before = _session(server.port, content), server.cpu_s()
        seconds = statistics.median(_session(server.port, content)[1] for _ in range(5))
        note = (
            f"{SLICES} slices {'interleaved' if interleaved else 'in turn'}, {len(lines)} lines; "
            f"first scan {first:.2f} s; {(server.cpu_s() - before) / 5:.2f} s of CPU in all; "
            f"'{_headline(images)}'"
        )
        return Result(f"Answer, {case}", "the limit of 1 s", seconds, 1, 1, note)

    with _serving(folder) as server:
        results = [answer("quality gate", server, range(SIZE), own) for own in (True, False)]
    model, lines = _model(folder, SIZE, SLICES, geometry[1], 0.08)
    with _serving(folder, model) as server:
        return [*results, answer("model", server, lines, True)]


def server_memory(folder, size=64, slices=6):
    """Four clients at once send 500 scans to a model."""
    kspace, *geometry = _patient(size, slices)
    model, lines = _model(folder, size, slices, geometry[1], 0.5)
    content, spent, resident = _stream(kspace, lines, *geometry, b"scantrial"), [], []
    with _serving(folder, model) as server, ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            before = server.cpu_s()
            list(pool.map(lambda _: _headline(_session(server.port, content)[0]), range(100)))
            spent.append(server.cpu_s() - before)
            resident.append(f"{server.resident_mb():.0f}")
    note = f"CPU time; memory after each hundred: {', '.join(resident)} MB"
    return Result("Scans 401 to 500", "the first hundred", spent[-1], spent[0], 0.9, note)


if __name__ == "__main__":
    peer()
