import json
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import scantrial
from scantrial.data.virtual import virtual_patient
from scantrial.serving.result import Result
from scantrial.serving.server import Server

MATRIX, SLICES = 48, 6
LESIONS = {"diameter_mm": (25, 45), "contrast": (1.0, 1.6)}
SUBJECT = (
    "<subjectInformation><patientName>Quillfeather^Zed</patientName><patientID>XK4471</patientID>"
    "<patientBirthdate>1961-07-23</patientBirthdate></subjectInformation>"
    "<studyInformation><studyInstanceUID>1.2.826.99173</studyInstanceUID></studyInformation>"
)


class Wire:
    """A client written from the protocol's tables of offsets. It shares no code with the server."""

    close = struct.pack("<H", 4)

    @staticmethod
    def config(name="any"):
        return struct.pack("<H", 1) + name.encode().ljust(1024, b"\0")

    @staticmethod
    def text(kind, words):
        content = words.encode() + b"\0"
        return struct.pack("<HI", kind, len(content)) + content

    @classmethod
    def header(
        cls, size, extent, slices, protocol="FLAIR", timing=(9000, 100, 2500), limits="", series=""
    ):
        def xyz(name, values):
            cells = "".join(f"<{a}>{v}</{a}>" for a, v in zip("xyz", values, strict=True))
            return f"<{name}>{cells}</{name}>"

        space = xyz("matrixSize", (*size, 1)) + xyz("fieldOfView_mm", extent)
        times = "".join(f"<{n}>{v}</{n}>" for n, v in zip(("TR", "TE", "TI"), timing, strict=False))
        return cls.text(
            3,
            f'<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">{SUBJECT}<measurementInformation>'
            f"<protocolName><![CDATA[{protocol}]]></protocolName>{series}</measurementInformation>"
            f"<encoding><encodedSpace>{space}</encodedSpace><reconSpace>{space}</reconSpace>"
            f"<encodingLimits><kspace_encoding_step_1><maximum>{size[1] - 1}</maximum>"
            f"<center>{size[1] // 2}</center></kspace_encoding_step_1>"
            f"<slice><maximum>{slices - 1}</maximum></slice>{limits}</encodingLimits></encoding>"
            f"<sequenceParameters>{times}</sequenceParameters></ismrmrdHeader>",
        )

    @staticmethod
    def readout(samples, line=0, index=0, height=0.0, flags=(), path=None, average=0, phase=0):
        head, (coils, count) = bytearray(340), samples.shape
        struct.pack_into("<HQI", head, 0, 1, sum(1 << (flag - 1) for flag in flags), 77)
        struct.pack_into("<3H", head, 34, count, coils, coils)
        struct.pack_into("<3H", head, 172, count // 2, 0, 0 if path is None else 2)
        struct.pack_into("<12f", head, 182, 0, 0, height, 0, 1, 0, 1, 0, 0, 0, 0, 1)
        struct.pack_into("<6H", head, 242, line, 0, average, index, 0, phase)
        places = b"" if path is None else path.astype("<f4").tobytes()
        return struct.pack("<H", 1008) + head + places + samples.astype("<c8").tobytes()

    @staticmethod
    def image(pixels, extent, index=0, height=0.0, kind=1, series=0):
        """A float picture (y, x) as DICOM has an axial one."""
        head = bytearray(198)
        struct.pack_into("<HH", head, 0, 1, 5)
        struct.pack_into("<3H3fH", head, 16, *pixels.shape[::-1], 1, *extent, 1)
        struct.pack_into("<12f", head, 36, 0, 0, height, 1, 0, 0, 0, 1, 0, 0, 0, 1)
        struct.pack_into("<H", head, 98, index)
        struct.pack_into("<3H", head, 124, kind, index + 1, series)
        return struct.pack("<H", 1022) + head + bytes(8) + pixels.astype("<f4").tobytes()

    @classmethod
    def scan(cls, scan, lines=None, spacing=None, **header):
        """The messages of a Cartesian scan, with no end flags and no close."""
        (rows, width), (*pixel, thick) = scan.matrix, scan.voxel_mm
        thick, lines = spacing or thick, range(width) if lines is None else lines
        stated = {"extent": (rows * pixel[0], width * pixel[1], thick), "slices": scan.slices}
        return [cls.config(), cls.header((rows, width), **stated | header)] + [
            cls.readout(scan.kspace[index, 0, frame, :, :, n], n, index, index * thick, phase=frame)
            for index, frame in np.ndindex(scan.kspace.shape[:3:2])
            for n in lines
        ]

    @staticmethod
    @contextmanager
    def connected(port, source="127.0.0.1"):
        link = socket.create_connection(("127.0.0.1", port), 120, (source, 0))
        with link, link.makefile("rb") as stream:
            yield link, stream

    @staticmethod
    def next(stream):
        """An image, a text, or None at the server's close."""
        (kind,) = struct.unpack("<H", stream.read(2))
        if kind == 4:
            return None
        if kind == 5:
            return stream.read(struct.unpack("<I", stream.read(4))[0]).rstrip(b"\0").decode()
        assert kind == 1022
        head = stream.read(198)
        root = ElementTree.fromstring(stream.read(struct.unpack("<Q", stream.read(8))[0]))
        dtype = np.dtype({1: "<u2", 2: "<i2", 5: "<f4"}[struct.unpack_from("<H", head, 2)[0]])
        x, y = struct.unpack_from("<2H", head, 16)
        return SimpleNamespace(
            pixels=np.frombuffer(stream.read(x * y * dtype.itemsize), dtype).reshape(y, x),
            meta={
                element.findtext("name"): [v.text for v in element.iter("value")]
                for element in root
            },
            series=struct.unpack_from("<H", head, 128)[0],
            uid=struct.unpack_from("<I", head, 12)[0],
            extent=struct.unpack_from("<3f", head, 22),
            place=np.reshape(struct.unpack_from("<12f", head, 36), (4, 3)),
        )

    @staticmethod
    def assert_shows(series, expected):
        """The images are 16-bit, and each pixel has the level nearest to its magnitude."""
        expected = np.reshape(expected, (len(series), *series[0].pixels.T.shape))
        for image, magnitudes in zip(series, expected, strict=True):
            scale = float(image.meta.get("ScantrialScale", [0])[0])
            tolerance = scale / 2 + 1e-4 * expected.max()
            assert image.pixels.dtype == np.uint16 and scale < expected.max() / 2000
            np.testing.assert_allclose(scale * image.pixels.T, magnitudes, atol=tolerance)

    @classmethod
    def answer(cls, stream):
        replies = list(iter(lambda: cls.next(stream), None))
        series = {}
        for reply in replies:
            if not isinstance(reply, str):
                series.setdefault(reply.series, []).append(reply)
        summary = series.get(100, [None])[0]
        result = summary and Result.model_validate_json(summary.meta["ScantrialResult"][0])
        words = " ".join(reply for reply in replies if isinstance(reply, str))
        return SimpleNamespace(series=series, summary=summary, result=result, words=words)

    @classmethod
    def play(cls, port, messages, close=True, source="127.0.0.1"):
        """Send everything, and only then read."""
        with cls.connected(port, source) as (link, stream):
            link.sendall(b"".join(messages) + cls.close * close)
            link.shutdown(socket.SHUT_WR)
            answer = cls.answer(stream)
            assert stream.read() == b""
            return answer


@pytest.fixture(scope="session")
def wire():
    return Wire


@pytest.fixture(scope="session")
def patient():
    def make(seed=100, lesions=2, matrix=MATRIX, slices=SLICES):
        rng = np.random.default_rng(seed)
        return virtual_patient(rng, lesions=lesions, matrix=matrix, slices=slices, **LESIONS)[0]

    return make


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of a Cartesian model, "lines", and of a non-Cartesian one, "spokes"."""
    folder = tmp_path_factory.mktemp("served")
    cohort = scantrial.virtual_cohort(
        folder / "cohort", patients=24, matrix=MATRIX, slices=SLICES, **LESIONS
    )
    study = scantrial.Study(
        targets=["lesion"],
        reference="lines",
        test_share=0.2,
        reader={"backbone": "resnet-small"},
        training={"epochs": 8, "batch_size": 16, "learning_rate": 0.005},
        arms={
            "lines": {"sampling": {"kind": "centre", "rate": 0.5}},
            "spokes": {"sampling": {"kind": "radial", "shots": 24, "samples": 64}},
            "3T": {"sampling": {"kind": "centre", "rate": 0.5}, "scanner": "3T"},
        },
    )
    models = scantrial.run(study, cohort, folder / "run").folder / "models"
    # With timing that was not simulated, a full scan's own lines can stand for a short scan.
    for arm in ("lines", "spokes"):
        card = json.loads((models / arm / "model.json").read_text())
        card["acquisition"]["sequence"] |= {"tr_ms": 9000, "te_ms": 100, "ti_ms": 2500}
        (models / arm / "model.json").write_text(json.dumps(card))
    return models


@pytest.fixture
def serving(tmp_path):
    """A server in this process, on free loopback ports."""
    return lambda *model, **options: Server(
        *model, **{"out": tmp_path / "out", "port": 0} | options
    )


@pytest.fixture
def served(tmp_path):
    """`scantrial serve` in a process of its own: that, its port and its page."""

    @contextmanager
    def serve(*arguments):
        command = [sys.executable, "-m", "scantrial", "serve", "--port", "0", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
            try:
                first, second = (process.stdout.readline().split()[-1] for _ in range(2))
                assert first.startswith("127.0.0.1:"), first
                yield process, int(first.split(":")[1]), second
            finally:
                process.kill()

    return serve
