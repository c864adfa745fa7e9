"""`scantrial compare`, and the tables of statistics that `run` and `demo` also print."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import scantrial
from scantrial.cli.options import Json
from scantrial.cli.terminal import print_json, print_table

if TYPE_CHECKING:
    from scantrial.stats.comparison import Comparison


def compare(
    predictions: Annotated[
        Path,
        Argument(
            help="A CSV file with the columns arm, patient, truth and score. With a column "
            "reader too, the analysis is multi-reader, multi-case."
        ),
    ],
    reference: Annotated[str, Option(help="The arm to compare the others with.")],
    margin: Annotated[
        float, Option(help="The non-inferiority margin: the loss of AUROC that would not matter.")
    ] = 0.02,
    small_lesion_mm2: Annotated[
        float, Option(help="Lesions under this area are also reported separately.")
    ] = 400,
    prevalence: Annotated[
        float | None, Option(help="Give PPV and NPV at this prevalence, not at the cohort's.")
    ] = None,
    margin_db: Annotated[float, Option(help="The loss of PSNR that would not matter.")] = 1,
    margin_of: Annotated[
        list[str] | None,
        Option(
            help="TARGET=MARGIN, for a regression, multiclass or segmentation target. "
            "May be repeated."
        ),
    ] = None,
    in_order: Annotated[
        list[str] | None,
        Option(
            help="Arms to test in a fixed order, longest scan first, separated by commas. "
            "May be repeated. A run's table already holds its order."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Compute a trial's statistics from any table of predictions."""
    comparison = scantrial.compare(
        predictions,
        reference=reference,
        margin=margin,
        small_lesion_mm2=small_lesion_mm2,
        prevalence=prevalence,
        margin_db=margin_db,
        margins=_parse_margins(margin_of or []),
        in_order={arms: [arm.strip() for arm in arms.split(",")] for arms in in_order or []},
    )
    if json:
        print_json(comparison)
    else:
        print_comparison(comparison)


def print_comparison(comparison: Comparison) -> None:
    """Print a table for each kind of target that the trial has, and then its conclusions."""
    tables = [
        *_tabulate_binary_targets(comparison),
        _tabulate_other_targets(comparison),
        _tabulate_images(comparison),
        _tabulate_readers(comparison),
        _tabulate_study_sizes(comparison),
    ]
    tables_with_rows = [table for table in tables if len(table) > 1]
    for index, table in enumerate(tables_with_rows):
        if index > 0:
            print()
        print_table(table)
    if any(o.readers for outcomes in comparison.findings.values() for o in outcomes.values()):
        print(
            "\nAUROCs are means over readers. Intervals and verdicts hold for new readers and new "
            "patients\n(Obuchowski-Rockette, with Hillis's degrees of freedom)."
        )
    if reasons := comparison.reasons:
        print("\nWhy an arm is not non-inferior:")
        for reason, arms in reasons.items():
            print(f"  {', '.join(arms)}: {reason}")
    if comparison.shortest:
        print(f"\nShortest non-inferior scan: {comparison.shortest}")


def _parse_margins(assignments: list[str]) -> dict[str, float]:
    pairs = [assignment.rpartition("=") for assignment in assignments]
    try:
        return {target.strip(): float(margin) for target, _, margin in pairs}
    except ValueError:
        raise scantrial.InputError(
            "--margin-of takes a target and a number, such as lv_ef_percent=2.5."
        ) from None


def _tabulate_binary_targets(comparison: Comparison) -> list[list[list[str]]]:
    """Return a table for each endpoint, so that a verdict stands beside the figure behind it."""
    tables: dict[str, list[list[str]]] = {}
    for arm, outcomes in comparison.findings.items():
        for target, outcome in outcomes.items():
            endpoint, margin = outcome.endpoint, f"margin {comparison.margin_of(target):g}"
            header = ["arm", "target", f"{endpoint.name} (95% interval)", "difference", margin]
            estimate = _format_estimate(endpoint.value, endpoint.ci, ".3f")
            difference = _format_estimate(endpoint.difference, endpoint.difference_ci, "+.3f")
            if outcome.paired is False:
                difference += ", unpaired"
            row = [arm, target, estimate, difference, outcome.verdict or "reference"]
            tables.setdefault(endpoint.name, [header]).append(row)
    return list(tables.values())


def _tabulate_other_targets(comparison: Comparison) -> list[list[str]]:
    """Tabulate the regression, multiclass and segmentation targets."""
    rows = [["arm", "target", "measure", "value (95% interval)", "difference", "margin", ""]]
    for target, outcomes in comparison.measures.items():
        for arm, outcome in outcomes.items():
            metric, value, interval = outcome.figure
            estimate = _format_estimate(value, interval, outcome.form)
            difference = _format_estimate(
                outcome.difference, outcome.difference_ci, f"+{outcome.form}"
            )
            verdict = outcome.verdict or "reference"
            rows.append([arm, target, metric, estimate, difference, f"{outcome.margin:g}", verdict])
    return rows


def _tabulate_images(comparison: Comparison) -> list[list[str]]:
    margin = f"margin {comparison.margin_db:g} dB"
    rows = [["arm", "PSNR (95% interval)", "difference", "SSIM", "NMSE", margin]]
    for arm, outcome in comparison.images.items():
        psnr = _format_estimate(outcome.psnr, outcome.psnr_ci, ".2f")
        difference = _format_estimate(outcome.difference, outcome.difference_ci, "+.2f")
        verdict = "better" if outcome.superior else outcome.verdict or "reference"
        rows.append([arm, psnr, difference, f"{outcome.ssim:.3f}", f"{outcome.nmse:.4f}", verdict])
    return rows


def _tabulate_readers(comparison: Comparison) -> list[list[str]]:
    rows = [["reader", "target", *(f"AUROC, {arm}" for arm in comparison.arms)]]
    for target, standard in comparison.findings[comparison.reference].items():
        outcomes = [by_target.get(target) for by_target in comparison.findings.values()]
        for reader in standard.readers.auc if standard.readers else ():
            cells = [f"{o.readers.auc[reader]:.3f}" if o and o.readers else "" for o in outcomes]
            rows.append([reader, target, *cells])
    return rows


def _tabulate_study_sizes(comparison: Comparison) -> list[list[str]]:
    rows = [["arm", "target", "readers of a new study", "patients for 80% power"]]
    for arm, outcomes in comparison.findings.items():
        for target, outcome in outcomes.items():
            sizes = outcome.readers.sizes if outcome.readers else []
            rows += [[arm, target, str(s.readers), f"{s.patients:,}"] for s in sizes if s.patients]
    return rows


def _format_estimate(value: float | None, interval: tuple[float, float] | None, spec: str) -> str:
    if interval is None:
        return ""
    low, high = interval
    return f"{value:{spec}} ({low:{spec}} to {high:{spec}})"
