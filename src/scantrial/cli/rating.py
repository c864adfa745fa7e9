"""`scantrial rate`: a blinded reader study."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import scantrial
from scantrial.cli import show
from scantrial.cli.options import Json, reads_files

if TYPE_CHECKING:
    from scantrial.rating.reader_study.analysis import Analysis

app = typer.Typer(no_args_is_help=True, help="Have people rate slices, blind to the arm.")

Folder = Annotated[Path, Argument(help="A folder made by `rate prepare`.")]
Host = Annotated[str, Option(help="The address that raters type. Anyone who reaches it can rate.")]
Port = Annotated[int, Option(help="0 takes any free port.")]


@app.command()
@reads_files
def prepare(
    out: Annotated[Path, Option(help="The study's folder.")],
    table: Annotated[Path | None, Argument(help="A CSV of patient, arm and image.")] = None,
    run: Annotated[Path | None, Option(help="A finished run, whose arms to show.")] = None,
    cohort: Annotated[Path | None, Option(help="The scans that the run's arms make.")] = None,
    arm: Annotated[list[str] | None, Option(help="Only this arm of the run. Repeatable.")] = None,
    patients: Annotated[int | None, Option(help="Draw this many patients, not all.")] = None,
    slices: Annotated[int, Option(help="Slices of each patient in each arm.")] = 3,
    seed: Annotated[int, Option(help="Decides the patients, slices and orders.")] = 0,
    finding: Annotated[str, Option(help="Do you see ... in this image?")] = "white matter lesions",
    force: Annotated[bool, Option("--force", help="Replace an unanswered study.")] = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Draw paired, blinded slices from a table of scans, a run's arms, or both."""
    made = scantrial.prepare_rating(
        table,
        out=out,
        run=run,
        cohort=cohort,
        arms=arm or (),
        patients=patients,
        slices=slices,
        seed=seed,
        finding=finding,
        force=force,
        progress=True,
        **options,
    )
    if json:
        print(made.model_dump_json(indent=1))
        return
    show.columns([("arm", "pictures"), *made.arms.items()])
    _notes(made.notes)
    print(f"\nWrote {made.pictures} pictures to {out}. Show them with: scantrial rate serve {out}")


@app.command()
def serve(folder: Folder, host: Host = "127.0.0.1", port: Port = 8765) -> None:
    """Serve the rating page. Each answer is saved at once."""
    with serving() as ready:
        scantrial.serve_rating(folder, host=host, port=port, ready=ready)


@contextmanager
def serving() -> Iterator[Callable[[str], None]]:
    """Gives what announces a page's address, and takes the Ctrl-C that stops its server."""

    def ready(address: str) -> None:
        print(f"Open {address} in a browser. Ctrl-C stops; no answer is lost.", flush=True)

    try:
        yield ready
    except KeyboardInterrupt:
        print("Stopped. The same command carries on.")


@app.command()
def analyse(
    folder: Folder,
    force: Annotated[bool, Option("--force", help="Replace an earlier analysis.")] = False,
    json: Json = False,
) -> None:
    """Unblind the answers so far, and compare the arms."""
    from scantrial.rating.reader_study.analysis import ANSWERS, REPORT

    analysis = scantrial.analyse_rating(folder, force=force)
    if json:
        print(analysis.model_dump_json(indent=1))
        return
    _results(analysis)
    print(f"\nReport: {folder / REPORT}\nAnswers: {folder / ANSWERS}")


def _results(analysis: "Analysis") -> None:
    from scantrial.rating.reader_study.key import CONFIDENCE, LESION, QUALITY

    print(analysis.status, end="\n\n")
    rows = [["arm", "lesion seen", "confidence (SD)", "quality (SD); 1 is best"]]
    for arm, own in analysis.arms.items():
        scales = (own[CONFIDENCE], own[QUALITY])
        means = [f"{_number(s.mean, '.2f')} ({_number(s.sd, '.2f')})" for s in scales]
        rows.append([arm, _number(own[LESION].mean, ".1%"), *means])
    show.columns(rows)
    rows = [["question", "arm", "against", "patients", "difference", "p", "p, corrected"]]
    for test in analysis.tests:
        difference = _number(test.difference, "+.1%" if test.question == LESION else "+.2f")
        p_values = [_number(p, ".3g") for p in (test.p_value, test.p_adjusted)]
        question = test.question.replace("_", " ")
        rows.append([question, test.arm, test.against, str(test.patients), difference, *p_values])
    if analysis.tests:
        print()
        show.columns(rows)
    _notes(analysis.notes)


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _notes(notes: list[str]) -> None:
    for note in notes:
        print(f"\nNote: {note}")
