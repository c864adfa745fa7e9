"""Finding the protocol that a path names, and describing it on a card."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import MODEL_FILE, RESULTS_FILE, PathLike, check_output
from scantrial.protocol.card import ProtocolCard, make_card
from scantrial.protocol.dicom_protocol import read_dicom_protocol
from scantrial.protocol.file import ProtocolFile
from scantrial.protocol.protocol import Protocol

if TYPE_CHECKING:
    from scantrial.models.card import ModelCard


class NamedProtocol(NamedTuple):
    """A protocol, with the card of the model that reads it, if it has one."""

    name: str
    protocol: Protocol
    model: "ModelCard | None" = None


def protocol_card(
    source: PathLike,
    *,
    series: str | int | None = None,
    stock: bool = False,
    out: PathLike | None = None,
    force: bool = False,
) -> ProtocolCard:
    """Return the card of a protocol file, a DICOM series, a model, or a run's shortest scan.

    Args:
        series: which one, if a DICOM folder holds several.
        stock: of a run, take the shortest scan that a stock scanner can run.
        out: a `.toml` file, to which a DICOM series' protocol is written for editing.
        force: replace that file if it exists.

    Example:
        >>> scantrial.protocol_card("flair-grappa.toml").scan_time_s  # doctest: +SKIP
        180.0
    """
    path = Path(source)
    if out is not None:
        check_output(out, force, (".toml",))
        read_dicom_protocol(path, series).write(Path(out))
    name, protocol, model = find_protocol(path, series, stock)
    with prefix_errors(path):
        return make_card(protocol, name, model is None or protocol.signal_model is not None)


def find_protocol(
    path: Path, series: str | int | None = None, stock: bool = False
) -> NamedProtocol:
    """Return the protocol of a file, a DICOM series, a model, or a run's shortest scan."""
    if (path / RESULTS_FILE).is_file():
        path = _find_shortest_model(path, stock)
    if (path / MODEL_FILE).is_file():
        from scantrial.models.card import ModelCard  # Its networks' settings load torch.

        card = ModelCard.read(path)
        return NamedProtocol(card.arm, card.protocol, card)
    settings = read_protocol_file(path, series)
    with prefix_errors(path):
        return NamedProtocol(settings.name or path.stem, settings.build(path.parent))


def read_protocol_file(path: Path, series: str | int | None = None) -> ProtocolFile:
    """Read a protocol from its own file, or from the headers of a DICOM series."""
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give a protocol file, a DICOM series, a model or a run."
        )
    is_toml = path.suffix.lower() == ".toml"
    return ProtocolFile.read(path) if is_toml else read_dicom_protocol(path, series)


def _find_shortest_model(run: Path, stock: bool) -> Path:
    from scantrial.report.results import Results

    results = Results.read(run)
    shortest = results.shortest_stock if stock else results.shortest
    if shortest is None:
        raise InputError(
            f"{run} found no {'stock ' if stock else ''}scan that is non-inferior and quicker "
            f"than the reference. To use another arm, name its model, as in {run}/models/ARM."
        )
    return run / "models" / shortest
