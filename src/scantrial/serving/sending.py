"""Playing a scan to a server, to try it without a scanner."""

import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
from PIL import Image

from scantrial.base.errors import InputError, about
from scantrial.base.files import PathLike, check_output, replacing
from scantrial.data.coil_arrays import whitened
from scantrial.data.formats import mrd, read_scan, reading
from scantrial.data.formats.options import ReadOptions
from scantrial.data.orientation import Reorientation
from scantrial.data.scan import Scan
from scantrial.models.checks.input_check import settings_of
from scantrial.models.model import Model
from scantrial.serving import playing
from scantrial.serving.limits import LOOPBACK, PORT
from scantrial.serving.replies import RESULT, SUMMARY
from scantrial.serving.result import Result
from scantrial.serving.summary import WHITE

_PATIENCE_S = 600


@dataclass(frozen=True)
class Answer:
    """A server's result, and every image that it sent back, the summary last."""

    result: Result
    images: list[mrd.Image]


def send(
    scan: Scan | PathLike,
    *,
    host: str = LOOPBACK,
    port: int = PORT,
    model: Model | PathLike | None = None,
    images: bool = False,
    protocol: str = "scantrial send",
    out: PathLike | None = None,
    force: bool = False,
    **options: Unpack[ReadOptions],
) -> Answer:
    """Stream a scan as a scanner would. An ISMRMRD file goes as it is, header and all.

    Args:
        model: send only what this model's acquisition would measure of a full scan.
        images: send magnitude images, and not readouts.
        protocol: the name in the header of any other kind of scan.
        out: a PNG file for the summary image.
    """
    check_output(out, force, (".png",))
    returned, words = _exchange(_messages(scan, model, images, protocol, options), host, port)
    summary = returned[-1] if returned else None
    if (
        summary is None
        or summary.head["image_series_index"] != SUMMARY
        or RESULT not in summary.attributes
    ):
        raise InputError(
            f"The server on {host}, port {port}, gave no result. "
            + (words or "Is it scantrial's, and does its --allow list this computer?")
        )
    if out is not None:
        with replacing(Path(out)) as scratch:
            Image.fromarray((summary.pixels[0, 0] * (255 / WHITE)).astype(np.uint8)).save(scratch)
    return Answer(Result.model_validate_json(summary.attributes[RESULT][0]), returned)


def _messages(
    given: Scan | PathLike,
    model: Model | PathLike | None,
    images: bool,
    protocol: str,
    options: ReadOptions,
) -> Iterator[mrd.Message]:
    changed = model or images or any(options.values())
    if not (changed or isinstance(given, Scan)) and Path(given).is_file():
        with reading(Path(given)):
            if (recorded := playing.recorded(Path(given))) is not None:
                return recorded
    scan, settings = given if isinstance(given, Scan) else read_scan(given, **options), {}
    if model is not None:
        model = model if isinstance(model, Model) else Model.load(model)
        with about("The scan" if isinstance(given, Scan) else given):
            checked = model.check(scan)
            scan = playing.acquired(
                checked.scan, model.card.protocol, as_acquired=checked.as_acquired
            )
        scan = Reorientation(flip_slices=checked.reorientation.flip_slices).apply(scan)
        settings = {name: [value] for name, value in settings_of(model.card.protocol).items()}
    return (playing.as_images if images else playing.as_readouts)(
        whitened(scan), protocol, settings
    )


def _exchange(messages: Iterable[mrd.Message], host: str, port: int) -> tuple[list[mrd.Image], str]:
    """The images that come back, and the server's last words."""
    try:
        connection = socket.create_connection((host, port), _PATIENCE_S)
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(
            f"No server answers on {host}, port {port} ({error}). Start scantrial serve, or check "
            "--host and --port."
        ) from None
    images, words = [], ""
    with connection, connection.makefile("rb", 0) as stream, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(_write, connection, messages)
        try:
            with suppress(InputError, OSError):
                for message in mrd.messages(stream):
                    if isinstance(message, mrd.Image):
                        images.append(message)
                    elif isinstance(message, mrd.Text):
                        words = mrd.printable(message.content.decode(errors="replace"))
        finally:
            with suppress(OSError):  # which also stops the writer, if the answer came early
                connection.shutdown(socket.SHUT_RDWR)
        writing.result()
    return images, words.removeprefix("ERROR ")


def _write(connection: socket.socket, messages: Iterable[mrd.Message]) -> None:
    with suppress(OSError):
        try:
            connection.sendall(bytes(mrd.Text(mrd.CONFIG_NAME, b"scantrial")))
            for message in messages:
                connection.sendall(bytes(message))
            connection.sendall(mrd.CLOSING)
        finally:
            connection.shutdown(socket.SHUT_WR)
