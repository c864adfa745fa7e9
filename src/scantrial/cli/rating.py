"""The `scantrial rate` commands, which run a blinded reader study."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import scantrial
from scantrial.cli.comparison import print_comparison
from scantrial.cli.help import App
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
    from scantrial.rating.reader_study.detection_analysis import DetectionResults
    from scantrial.rating.reader_study.folder import ReaderStudyContents

app = App(help="Run a reader study, in which people read scans blind to the arm.")

StudyFolder = Annotated[Path, Argument(help="A reader study's folder, from `rate prepare`.")]
Out = Annotated[Path, Option(help="The folder to write the reader study to.")]
Seed = Annotated[int, Option(help="The random seed of the patients, the slices and their order.")]
Force = Annotated[bool, Option("--force", help="Replace a reader study that has no answers yet.")]


@app.command()
@add_read_options
def prepare(
    out: Out,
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
    context: Annotated[
        int, Option(help="How many neighbouring slices on each side a rater can scroll to.")
    ] = 2,
    seed: Seed = 0,
    finding: Annotated[
        str, Option(help="What raters are asked about: 'Do you see ... in this image?'")
    ] = "white matter lesions",
    force: Force = False,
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
        context=context,
        seed=seed,
        finding=finding,
        force=force,
        progress=True,
        **options,
    )
    _print_contents(prepared, json)


@app.command()
def prepare_detection(
    run: Annotated[Path, Argument(help="A finished run.")],
    cohort: Annotated[
        Path, Argument(help="The run's cohort, whose test patients are shown, or another.")
    ],
    out: Out,
    arm: Annotated[
        list[str] | None,
        Option(help="Set this arm against the reference, and not the winner. May be repeated."),
    ] = None,
    target: Annotated[
        str | None, Option(help="The binary target to look for, if the run has several.")
    ] = None,
    patients: Annotated[
        int | None, Option(help="Draw this many, positive and negative in turn. By default, all.")
    ] = None,
    slices: Annotated[
        int | None,
        Option(help="Show slabs of this many slices, with and without a lesion, not whole scans."),
    ] = None,
    margin: Annotated[
        float | None, Option(help="The loss of AUROC that would not matter. By default, the run's.")
    ] = None,
    finding: Annotated[
        str | None, Option(help="What readers are asked about: 'Do these slices show ...?'")
    ] = None,
    seed: Seed = 0,
    force: Force = False,
    json: Json = False,
) -> None:
    """Prepare a blinded detection study, in which people confirm a run's winner."""
    prepared = scantrial.prepare_detection(
        run,
        cohort,
        out=out,
        arms=arm or (),
        target=target,
        patients=patients,
        slices=slices,
        margin=margin,
        finding=finding,
        seed=seed,
        force=force,
        progress=True,
    )
    _print_contents(prepared, json)


def _print_contents(prepared: "ReaderStudyContents", json: bool) -> None:
    if json:
        print_json(prepared)
        return
    noun, out = "pictures" if prepared.positives is None else "stacks", prepared.folder
    print_table([("arm", noun), *prepared.arms.items()])
    if prepared.positives is not None:
        print(f"\nIn each arm, {prepared.positives} hold the finding. Do not tell the readers.")
    print_notes(prepared.notes)
    print(
        f"\nWrote {prepared.pictures} {noun} to {out}. Show them with: scantrial rate serve {out}"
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
    from scantrial.rating.reader_study.analysis import ANSWERS_FILE, READINGS_FILE, REPORT_FILE
    from scantrial.rating.reader_study.key import LESION

    analysis = scantrial.analyse_rating(folder, force=force)
    if json:
        print_json(analysis)
        return
    print(analysis.status, end="\n\n")
    if analysis.detection:
        _print_detection(analysis.detection)
    elif all(LESION in summaries for summaries in analysis.arms.values()):
        print_table(_tabulate_arms(analysis))
    if analysis.tests:
        print()
        print_table(_tabulate_tests(analysis))
    print_notes(analysis.notes)
    print(f"\nReport: {folder / REPORT_FILE}\nAnswers: {folder / ANSWERS_FILE}")
    if analysis.detection:
        print(f"For `scantrial compare`: {folder / READINGS_FILE}")


def _print_detection(results: "DetectionResults") -> None:
    print_comparison(results.comparison)
    if results.localisation:
        rows = [
            [arm, f"{marks.marked} of {marks.lesions}", f"{marks.false_marks_per_case:.2f}"]
            for arm, marks in results.localisation.items()
        ]
        print()
        print_table([["arm", "lesions marked", "false marks per case"], *rows])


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
