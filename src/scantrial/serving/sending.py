"""An MRD client that plays a scan to a server, to try the server without a scanner."""

import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
from PIL import Image

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import PathLike, check_output, write_atomically
from scantrial.data.coil_arrays import whiten
from scantrial.data.formats import mrd, naming_file_in_errors, read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.orientation import Reorientation
from scantrial.data.scan import Scan
from scantrial.models.checks.input_check import settings_of
from scantrial.models.model import Model
from scantrial.serving.limits import LOOPBACK, MRD_PORT
from scantrial.serving.playback import read_ismrmrd_messages, stream_images, stream_readouts
from scantrial.serving.replies import RESULT_ATTRIBUTE, ReplySeries
from scantrial.serving.result import Result
from scantrial.serving.summary_image import WHITE
from scantrial.simulation.short_scan import simulate_short_scan

_TIMEOUT_S = 600


@dataclass(frozen=True)
class ServerResponse:
    """A server's result, and every image that it sent back. The summary image is the last."""

    result: Result
    images: list[mrd.Image]


def send(
    scan: Scan | PathLike,
    *,
    host: str = LOOPBACK,
    port: int = MRD_PORT,
    model: Model | PathLike | None = None,
    images: bool = False,
    protocol: str = "scantrial send",
    out: PathLike | None = None,
    force: bool = False,
    **options: Unpack[ReadOptions],
) -> ServerResponse:
    """Stream a scan to a server as a scanner would, and return the server's response.

    Args:
        scan: a scan or its file. An ISMRMRD file is sent unchanged, with its own header, unless
            `model`, `images` or `options` are given.
        host, port: where the server listens for MRD.
        model: send only what this model's protocol would measure of a full scan.
        images: send magnitude images in place of readouts.
        protocol: the protocol's name, for a header that has to be written.
        out: a PNG file to write the summary image to.
        force: replace `out` if it exists.
        options: how to read an ambiguous file, as for `read_scan`.

    Example:
        >>> send("scan.h5", port=9002).result.headline  # doctest: +SKIP
        'lesion: negative'
    """
    check_output(out, force, (".png",))
    messages = _build_messages(scan, model, images, protocol, options)
    reply_images, last_text = _exchange(messages, host, port)
    if not reply_images or not _is_summary(reply_images[-1]):
        cause = last_text or "Check that it is scantrial's, and that --allow lists this computer."
        raise InputError(f"The server on {host}, port {port}, gave no result. {cause}")
    summary = reply_images[-1]
    if out is not None:
        pixels = (summary.pixels[0, 0] * (255 / WHITE)).astype(np.uint8)
        with write_atomically(Path(out)) as temporary_path:
            Image.fromarray(pixels).save(temporary_path)
    result = Result.model_validate_json(summary.attributes[RESULT_ATTRIBUTE][0])
    return ServerResponse(result, reply_images)


def _is_summary(image: mrd.Image) -> bool:
    series = int(image.head["image_series_index"])
    return series == ReplySeries.SUMMARY and RESULT_ATTRIBUTE in image.attributes


def _build_messages(
    source: Scan | PathLike,
    model: Model | PathLike | None,
    as_images: bool,
    protocol_name: str,
    options: ReadOptions,
) -> Iterator[mrd.Message]:
    needs_conversion = model or as_images or any(options.values())
    if not needs_conversion and not isinstance(source, Scan) and Path(source).is_file():
        with naming_file_in_errors(Path(source)):
            messages = read_ismrmrd_messages(Path(source))
        if messages is not None:
            return messages

    scan = source if isinstance(source, Scan) else read_scan(source, **options)
    settings = {}
    if model is not None:
        model = model if isinstance(model, Model) else Model.load(model)
        protocol = model.card.protocol
        with prefix_errors("The scan" if isinstance(source, Scan) else source):
            checked = model.check(scan)
            scan = simulate_short_scan(checked.scan, protocol, as_acquired=checked.as_acquired)
        # The slices go back to the source's order, so that the result numbers them as it does.
        scan = Reorientation(flip_slices=checked.reorientation.flip_slices).apply(scan)
        settings = {name: [value] for name, value in settings_of(protocol).items()}
    stream = stream_images if as_images else stream_readouts
    return stream(whiten(scan), protocol_name, settings)


def _exchange(messages: Iterable[mrd.Message], host: str, port: int) -> tuple[list[mrd.Image], str]:
    """Send the messages, and return the images and the last text that come back."""
    try:
        connection = socket.create_connection((host, port), _TIMEOUT_S)
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(
            f"No server answers on {host}, port {port} ({error}). Start scantrial serve, or check "
            "--host and --port."
        ) from None
    images, last_text = [], ""
    with connection, connection.makefile("rb", 0) as stream, ThreadPoolExecutor(1) as pool:
        writer = pool.submit(_write_messages, connection, messages)
        try:
            with suppress(InputError, OSError):
                for message in mrd.read_messages(stream):
                    if isinstance(message, mrd.Image):
                        images.append(message)
                    elif isinstance(message, mrd.Text):
                        last_text = mrd.make_printable(message.content.decode(errors="replace"))
        finally:
            with suppress(OSError):  # This also stops the writer, if the answer came early.
                connection.shutdown(socket.SHUT_RDWR)
        writer.result()
    return images, last_text.removeprefix("ERROR ")


def _write_messages(connection: socket.socket, messages: Iterable[mrd.Message]) -> None:
    with suppress(OSError):
        try:
            connection.sendall(bytes(mrd.Text(mrd.CONFIG_NAME, b"scantrial")))
            for message in messages:
                connection.sendall(bytes(message))
            connection.sendall(mrd.CLOSING)
        finally:
            connection.shutdown(socket.SHUT_WR)
