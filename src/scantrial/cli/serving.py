"""`scantrial serve` and `send`: beside the scanner."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import scantrial
from scantrial.cli import show
from scantrial.cli.options import UNITS, Force, Json, reads_files

_LIMITS = "Limits"


def _limit(words: str) -> object:
    return Option(help=words, rich_help_panel=_LIMITS)


def serve(
    model: Annotated[
        Path | None, Argument(help="A model's folder. Without one, it is a quality gate.")
    ] = None,
    out: Annotated[Path, Option(help="The folder that keeps the results.")] = Path("runs/server"),
    host: Annotated[
        str, Option(help="This computer's address. Any but loopback needs --allow.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="For MRD. 0 takes any free port.")] = 9002,
    page_port: Annotated[
        int | None, Option(help="For the operator's page. By default, the next port.")
    ] = None,
    allow: Annotated[
        list[str] | None, Option(help="An address or network that may send scans. Repeatable.")
    ] = None,
    watch: Annotated[
        Path | None, Option(help="Also assess the DICOM and raw files put into this folder.")
    ] = None,
    quality_model: Annotated[
        Path | None, Option(help="A quality model's folder, in place of the shipped one.")
    ] = None,
    ruler: Annotated[
        Path | None, Option(help="A ruler's folder, in place of the quality model's own.")
    ] = None,
    trajectory_units: Annotated[str | None, Option(help=UNITS)] = None,
    scan_mb: Annotated[float, _limit("The largest scan.")] = 2000,
    connections: Annotated[int, _limit("At once, from one address.")] = 8,
    idle_s: Annotated[float, _limit("How long a client may be silent.")] = 120,
    session_s: Annotated[float, _limit("How long a connection may last.")] = 7200,
    settle_s: Annotated[float, _limit("How long a watched file must stay unchanged.")] = 5,
) -> None:
    """Run beside the scanner: raw lines in, finding and quality verdict out."""
    handler, log = logging.StreamHandler(), logging.getLogger("scantrial")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    server = scantrial.Server(
        model,
        out=out,
        host=host,
        port=port,
        page_port=page_port,
        allow=allow or (),
        watch=watch,
        quality_model=quality_model,
        ruler=ruler,
        trajectory_units=trajectory_units,
        scan_mb=scan_mb,
        connections=connections,
        idle_s=idle_s,
        session_s=session_s,
        settle_s=settle_s,
    )
    try:
        with server:
            print(f"Listening for MRD on {server.host}:{server.port}")
            print(f"Operator's page: {server.page}")
            print(f"Results are kept in {out}. Ctrl-C stops.", flush=True)
            server.wait()
    except KeyboardInterrupt:
        print("Stopped. The same command carries on.")


@reads_files
def send(
    file: Annotated[Path, Argument(help="Any scan that scantrial opens.")],
    host: Annotated[str, Option(help="The server's address.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The server's MRD port.")] = 9002,
    model: Annotated[
        Path | None, Option(help="Send only what this model's acquisition would measure.")
    ] = None,
    images: Annotated[bool, Option("--images", help="Send images, not readouts.")] = False,
    out: Annotated[Path | None, Option(help="Save the summary image as a .png file.")] = None,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Play a scan to the server, as a scanner would."""
    result = scantrial.send(
        file,
        host=host,
        port=port,
        model=model,
        images=images,
        out=out,
        force=force,
        **options,
    ).result
    if json:
        print(result.model_dump_json(indent=1))
    else:
        findings = [*result.findings, result.quality_finding]
        show.columns([(own.target, own.answer, own.detail) for own in findings])
        if result.rescan:
            print(f"\nRescan. {result.reason}")
        for note in result.notes:
            print(f"\nNote: {note}")
