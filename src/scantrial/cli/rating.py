"""The `scantrial rate` commands, which run a blinded reader study."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import scantrial
from scantrial.cli.options import Json, PageHost, PagePort, add_read_options
from scantrial.cli.terminal import (
    print_json,
    print_notes,
    print_page_address,
    print_table,
    stop_on_ctrl_c,
)

if TYPE_CHECKING:
    from scantrial.rating.reader_study.analysis import ReaderStudyAnalysis

app = typer.Typer(
    no_args_is_help=True, help="Run a reader study, in which people rate slices blind to the arm."
)

StudyFolder = Annotated[Path, Argument(help="A reader study's folder, from `rate prepare`.")]


@app.command()
@add_read_options
def prepare(
    out: Annotated[Path, Option(help="The folder to write the reader study to.")],
    table: Annotated[
        Path | None, Argument(help="A CSV file with the columns patient, arm and image.")
    ] = None,
    run: Annotated[
        Path | None, Option(help="A finished run, whose arms' images are to be rated.")
    ] = None,
    cohort: Annotated[
        Path | None, Option(help="The cohort from which the run's arms make their images.")
    ] = None,
    arm: Annotated[
        list[str] | None, Option(help="Show only this arm of the run. May be repeated.")
    ] = None,
    patients: Annotated[
        int | None, Option(help="Draw this many patients. By default, all are used.")
    ] = None,
    slices: Annotated[int, Option(help="How many slices of each patient to show in each arm.")] = 3,
    seed: Annotated[
        int, Option(help="The random seed of the patients, the slices and their order.")
    ] = 0,
    finding: Annotated[
        str, Option(help="What raters are asked about: 'Do you see ... in this image?'")
    ] = "white matter lesions",
    force: Annotated[
        bool, Option("--force", help="Replace a reader study that has no answers yet.")
    ] = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Draw paired, blinded slices from a table of scans, a run's arms, or both."""
    prepared = scantrial.prepare_rating(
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
        print_json(prepared)
        return
    print_table([("arm", "pictures"), *prepared.arms.items()])
    print_notes(prepared.notes)
    print(
        f"\nWrote {prepared.pictures} pictures to {out}. Show them with: scantrial rate serve {out}"
    )


@app.command()
def serve(folder: StudyFolder, host: PageHost = "127.0.0.1", port: PagePort = 8765) -> None:
    """Serve the page on which people rate the slices. Each answer is saved at once."""
    with stop_on_ctrl_c():
        scantrial.serve_rating(folder, host=host, port=port, ready=print_page_address)


@app.command()
def analyse(
    folder: StudyFolder,
    force: Annotated[bool, Option("--force", help="Replace an earlier analysis.")] = False,
    json: Json = False,
) -> None:
    """Unblind the answers so far, and compare the arms."""
    from scantrial.rating.reader_study.analysis import ANSWERS_FILE, REPORT_FILE

    analysis = scantrial.analyse_rating(folder, force=force)
    if json:
        print_json(analysis)
        return
    print(analysis.status, end="\n\n")
    print_table(_tabulate_arms(analysis))
    if analysis.tests:
        print()
        print_table(_tabulate_tests(analysis))
    print_notes(analysis.notes)
    print(f"\nReport: {folder / REPORT_FILE}\nAnswers: {folder / ANSWERS_FILE}")


def _tabulate_arms(analysis: "ReaderStudyAnalysis") -> list[list[str]]:
    from scantrial.rating.reader_study.key import CONFIDENCE, LESION, QUALITY

    rows = [["arm", "lesion seen", "confidence (SD)", "quality (SD); 1 is best"]]
    for arm, summaries in analysis.arms.items():
        scales = [
            f"{_format_number(summary.mean, '.2f')} ({_format_number(summary.sd, '.2f')})"
            for summary in (summaries[CONFIDENCE], summaries[QUALITY])
        ]
        rows.append([arm, _format_number(summaries[LESION].mean, ".1%"), *scales])
    return rows


def _tabulate_tests(analysis: "ReaderStudyAnalysis") -> list[list[str]]:
    from scantrial.rating.reader_study.key import LESION

    rows = [["question", "arm", "against", "patients", "difference", "p", "p, corrected"]]
    for test in analysis.tests:
        question = test.question.replace("_", " ")
        difference = _format_number(test.difference, "+.1%" if test.question == LESION else "+.2f")
        p_values = [_format_number(p_value, ".3g") for p_value in (test.p_value, test.p_adjusted)]
        rows.append([question, test.arm, test.against, str(test.patients), difference, *p_values])
    return rows


def _format_number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
