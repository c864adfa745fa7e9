"""`scantrial serve`, which runs beside the scanner, and `send`, which tries it out."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import scantrial
from scantrial.cli.options import SEQ_HELP, TRAJECTORY_UNITS_HELP, Force, Json, add_read_options
from scantrial.cli.terminal import print_json, print_notes, print_table, stop_on_ctrl_c


def _limit_option(help_text: str) -> object:
    return Option(help=help_text, rich_help_panel="Limits")


def serve(
    model: Annotated[
        Path | None, Argument(help="A model's folder. Without one, only quality is judged.")
    ] = None,
    out: Annotated[Path, Option(help="The folder that keeps the results.")] = Path("runs/server"),
    host: Annotated[
        str, Option(help="This computer's address. Any but loopback needs --allow.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="The port for MRD. 0 takes any free one.")] = 9002,
    page_port: Annotated[
        int | None,
        Option(help="The port of the operator's page. By default, the one after --port."),
    ] = None,
    allow: Annotated[
        list[str] | None, Option(help="An address or network that may send scans. May be repeated.")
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
    trajectory_units: Annotated[str | None, Option(help=TRAJECTORY_UNITS_HELP)] = None,
    seq: Annotated[Path | None, Option(help=SEQ_HELP)] = None,
    thumbnails: Annotated[
        bool, Option(help="Keep a small picture of each scan, for the operator's page.")
    ] = True,
    scan_mb: Annotated[float, _limit_option("The largest scan to accept, in MB.")] = 2000,
    connections: Annotated[
        int, _limit_option("How many connections one address may have at once.")
    ] = 8,
    idle_s: Annotated[float, _limit_option("How long a client may be silent, in seconds.")] = 120,
    session_s: Annotated[
        float, _limit_option("How long a connection may last, in seconds.")
    ] = 7200,
    settle_s: Annotated[
        float, _limit_option("How long a watched file must stay unchanged, in seconds.")
    ] = 5,
) -> None:
    """Receive scans from the scanner, and return findings and a quality verdict."""
    _log_to_terminal()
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
        seq=seq,
        thumbnails=thumbnails,
        scan_mb=scan_mb,
        connections=connections,
        idle_s=idle_s,
        session_s=session_s,
        settle_s=settle_s,
    )
    with stop_on_ctrl_c(), server:
        print(f"Listening for MRD on {server.host}:{server.port}")
        print(f"Operator's page: {server.page}")
        print(f"Results are kept in {out}. Ctrl-C stops.", flush=True)
        server.wait()


@add_read_options
def send(
    file: Annotated[Path, Argument(help="A scan, in any format that scantrial reads.")],
    host: Annotated[str, Option(help="The server's address.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The server's MRD port.")] = 9002,
    model: Annotated[
        Path | None, Option(help="Send only what this model's protocol would measure.")
    ] = None,
    images: Annotated[
        bool, Option("--images", help="Send magnitude images in place of readouts.")
    ] = False,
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
        print_json(result)
        return
    findings = [*result.findings, result.quality_finding]
    print_table([(finding.target, finding.answer, finding.detail) for finding in findings])
    if result.rescan:
        print(f"\n{result.outcome.capitalize()}. {' '.join(result.explanation)}")
    print_notes(result.notes)


def _log_to_terminal() -> None:
    """Show scantrial's own log. Other libraries' logs may quote a patient's details."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("scantrial")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
