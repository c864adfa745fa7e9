"""The `scantrial quality` commands, which say whether a scan is good enough."""

import sys
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import scantrial
from scantrial.cli.help import App
from scantrial.cli.options import Force, Json, PageHost, PagePort, add_read_options
from scantrial.cli.terminal import print_json, print_page_address, print_table, stop_on_ctrl_c

if TYPE_CHECKING:
    from scantrial.report.quality import QualityReport

app = App(
    help="Say whether scans are good enough: noise, motion, blur and artefacts.",
)

CohortFolder = Annotated[Path, Argument(help="A cohort's folder.")]
ModelFolder = Annotated[
    Path | None, Option(help="A model from `quality train`, in place of the shipped one.")
]
RulerFolder = Annotated[
    Path | None, Option(help="A ruler from `quality ruler`, in place of the model's own.")
]
Seed = Annotated[int, Option(help="The random seed of the slices and the noise.")]


@app.command()
@add_read_options
def score(
    paths: Annotated[list[Path], Argument(help="Scan files, folders of them, or cohorts.")],
    model: ModelFolder = None,
    ruler: RulerFolder = None,
    out: Annotated[
        Path | None, Option(help="Write a sortable .html page, or a .png of one scan's plots.")
    ] = None,
    pictures: Annotated[bool, Option(help="Show each scan's worst slice on the page.")] = True,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Judge each scan as pass, moderate, fail or not assessed, and give the reason."""
    report = scantrial.score_quality(
        paths,
        model=model,
        ruler=ruler,
        out=out,
        pictures=pictures,
        force=force,
        progress=True,
        **options,
    )
    if json:
        print(dumps([scan.model_dump() for scan in report.scans], indent=1))
    else:
        _print_verdicts(report)
        if out:
            print(f"Wrote {out}.")
        elif len(report.scans) > 1:
            print("For a sortable page with plots, add --out quality.html.")
    for unread in report.unread:
        print(f"Not scored: {unread.error}", file=sys.stderr)
    # A file that was asked for by name is an error. One of a folder's many files is not.
    if {Path(unread.file) for unread in report.unread} & set(paths):
        raise typer.Exit(1)


@app.command()
def label(
    cohort: CohortFolder,
    out: Annotated[
        Path, Option(help="The folder to write the labels to. The same command resumes.")
    ],
    sets: Annotated[int, Option(help="How many slices to show.")] = 100,
    ruler: Annotated[
        Path | None,
        Option(help="Ask raters to match single images to this ruler, to test a model."),
    ] = None,
    seed: Seed = 0,
    force: Annotated[bool, Option("--force", help="Allow --out to hold other files.")] = False,
    host: PageHost = "127.0.0.1",
    port: PagePort = 8765,
) -> None:
    """Serve a page that shows five versions of a slice, and asks for the least acceptable."""
    with stop_on_ctrl_c():
        scantrial.label_quality(
            cohort,
            out,
            sets=sets,
            ruler=ruler,
            seed=seed,
            force=force,
            host=host,
            port=port,
            ready=print_page_address,
        )


@app.command()
def train(
    cohort: CohortFolder,
    out: Annotated[Path, Option(help="The folder to write the model to.")],
    labels: Annotated[Path | None, Option(help="A folder from `quality label`.")] = None,
    heuristic: Annotated[
        str, Option(help="The noise estimate to learn from: chen, weak-texture, block-dct or meon.")
    ] = "chen",
    eta: Annotated[float, Option(help="The strength of calibration, 0 to 1.")] = 0.85,
    sets: Annotated[int, Option(help="How many slices to draw if there are no labels.")] = 300,
    steps: Annotated[int, Option(help="How many steps to train for.")] = 1000,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Train the noise score on a cohort, and calibrate it if there are labels."""
    model = scantrial.train_quality(
        cohort,
        out,
        labels=labels,
        heuristic=heuristic,
        eta=eta,
        sets=sets,
        steps=steps,
        seed=seed,
        force=force,
        progress=True,
    )
    print(
        f"{model.card.basis}\nWrote {out}. Use it with: scantrial quality score FILE --model {out}"
    )


@app.command()
@add_read_options
def ruler(
    path: Annotated[Path, Argument(help="A clean scan of the kind to be judged.")],
    out: Annotated[Path, Option(help="The folder to write the ruler to.")],
    slice_index: Annotated[
        int | None, Option("--slice", help="The slice to use, from 0. By default, the middle one.")
    ] = None,
    pass_level: Annotated[int | None, Option(help="The least acceptable level, 1 to 7.")] = None,
    force: Force = False,
    **options: Any,
) -> None:
    """Make a ruler of eight levels of noise for one kind of scan."""
    new_ruler = scantrial.make_ruler(
        path, out, slice_index=slice_index, pass_level=pass_level, force=force, **options
    )
    snrs_db = [f"{snr_db:.1f}" for snr_db in new_ruler.snr_db]
    print_table([("level", *range(len(snrs_db))), ("SNR, dB", *snrs_db)])
    print(f"\nWrote {out}. The least acceptable level is {new_ruler.pass_level}.")
    print(f"To pick it by eye: scantrial quality mark {out}")


@app.command()
def mark(
    ruler: Annotated[Path, Argument(help="A ruler's folder.")],
    level: Annotated[
        int | None, Option(help="Set this level, 1 to 7, without serving a page.")
    ] = None,
    host: PageHost = "127.0.0.1",
    port: PagePort = 8765,
) -> None:
    """Serve a page on which to pick a ruler's least acceptable level."""
    if level is None:
        from scantrial.rating.quality import pick_pass_level

        with stop_on_ctrl_c():
            pick_pass_level(ruler, host=host, port=port, ready=print_page_address)
    else:
        from scantrial.quality.ruler import set_pass_level

        print(f"The least acceptable level is {set_pass_level(ruler, level).pass_level}.")


@app.command()
def agreement(
    cohort: CohortFolder,
    labels: Annotated[Path, Option(help="A folder from `quality label`.")],
    model: ModelFolder = None,
    ruler: RulerFolder = None,
    out: Annotated[Path | None, Option(help="Write a .html page with confusion matrices.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Say how far raters agree with each other and with a model."""
    result = scantrial.quality_agreement(
        cohort, labels, model=model, ruler=ruler, out=out, force=force
    )
    if json:
        print_json(result)
        return
    rows = [
        (pair.first, pair.second, pair.cases, f"{pair.accuracy:.1%}", f"{pair.class_error:.2f}")
        for pair in result.comparisons
    ]
    print_table([("judge", "against", "cases", "pass or fail agrees", "class error"), *rows])
    closing_line = f"Wrote {out}." if out else "For confusion matrices, add --out agreement.html."
    print("", *result.notes, closing_line, sep="\n")


def _print_verdicts(report: "QualityReport") -> None:
    """Print a table of the scans with the worst first, and why each one did not pass."""
    scans = sorted(report.scans, key=lambda scan: scan.rank)
    rows = [["file", "verdict", "reason", "score", "motion", "detail, px", "slices that fail"]]
    for scan in scans:
        failing = sum(quality.verdict == "fail" for quality in scan.slices)
        widths = " x ".join("-" if width is None else f"{width:.1f}" for width in scan.resolution)
        figures = [f"{scan.score:.1f}", f"{scan.motion:.2f}", widths]
        rows.append(
            [
                scan.file,
                scan.verdict,
                scan.reason or "-",
                *figures,
                f"{failing} of {len(scan.slices)}",
            ]
        )
    print_table(rows)
    for scan in scans:
        if scan.verdict != "pass":
            print(f"{scan.file}: {scan.explanation}")
    first = report.scans[0]
    print(f"\nA score passes from {first.passes_from:.1f} and fails below {first.fails_below:.1f}.")
    print(report.basis)
