"""Results as a terminal shows them, or as JSON."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from scantrial.scanning.calibration import ScannerFit
    from scantrial.stats.comparison import Comparison
    from scantrial.trial.export import Export
    from scantrial.trial.run import Run
    from scantrial.viewing.inspection import Contents


def columns(rows: Sequence[Sequence[object]]) -> None:
    """Aligned columns, never wrapped or cut."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def contents(found: Contents, json: bool) -> None:
    if json:
        print(found.model_dump_json(indent=1))
        return
    facts = found.model_dump()
    apart = ("targets", "skipped", "notes", "conflicts")
    targets, skipped, notes, conflicts = (facts.pop(key, {}) for key in apart)
    columns(
        [(key.replace("_", " "), _plain(fact)) for key, fact in facts.items() if fact is not None]
    )
    if targets:
        print()
        rows = [[name, *map(_plain, target.values())] for name, target in targets.items()]
        columns([["target", "kind", "level", "known", "positive"], *rows])
    if skipped:
        print(f"\nSkipped {len(skipped)}:")
        for item in skipped:
            print(f"  {item['source']}: {item['reason']}")
    if conflicts:
        print("\nDifferent patients share files. No study will run until that is corrected:")
        print(*(f"  {conflict}" for conflict in conflicts), sep="\n")
    for note in notes:
        print(f"\nNote: {note}")


def _plain(fact: object) -> str:
    if isinstance(fact, tuple | list):
        return (" x " if isinstance(fact, tuple) else ", ").join(map(_plain, fact))
    if isinstance(fact, bool):
        return "yes" if fact else "no"
    return "" if fact is None else f"{fact:g}" if isinstance(fact, float) else str(fact)


def comparison(found: Comparison, json: bool) -> None:
    if json:
        print(found.model_dump_json(indent=1))
        return
    rows = [["arm", "target", "AUROC (95% interval)", "difference", f"margin {found.margin:g}"]]
    for arm, outcomes in found.findings.items():
        for target, o in outcomes.items():
            difference = _with_interval(o.difference, o.difference_ci, "+.3f")
            difference += ", unpaired" if o.paired is False else ""
            area = _with_interval(o.auc, o.auc_ci, ".3f")
            rows.append([arm, target, area, difference, o.verdict or "reference"])
    if len(rows) > 1:
        columns(rows)
        print(end="\n" if found.images or found.measures else "")
    rows = [["arm", "target", "measure", "value (95% interval)", "difference", "margin", ""]]
    for target, measures in found.measures.items():
        for arm, m in measures.items():
            value = _with_interval(*m.figure[1:], m.form)
            difference = _with_interval(m.difference, m.difference_ci, "+" + m.form)
            judged = [f"{m.margin:g}", m.verdict or "reference"]
            rows.append([arm, target, m.figure[0], value, difference, *judged])
    if found.measures:
        columns(rows)
        print(end="\n" if found.images else "")
    rows = [["arm", "PSNR (95% interval)", "difference", "SSIM", "NMSE"]]
    rows[0].append(f"margin {found.margin_db:g} dB")
    for arm, q in found.images.items():
        psnr = _with_interval(q.psnr, q.psnr_ci, ".2f")
        difference = _with_interval(q.difference, q.difference_ci, "+.2f")
        verdict = "better" if q.superior else q.verdict or "reference"
        rows.append([arm, psnr, difference, f"{q.ssim:.3f}", f"{q.nmse:.4f}", verdict])
    if found.images:
        columns(rows)
    if reasons := found.reasons:
        print("\nWhy an arm is not non-inferior:")
        for reason, subjects in reasons.items():
            print(f"  {', '.join(subjects)}: {reason}")
    if found.shortest:
        print(f"\nShortest non-inferior scan: {found.shortest}")


def _with_interval(value: float | None, interval: tuple[float, float] | None, form: str) -> str:
    return f"{value:{form}} ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""


def exported(found: Export, out: Path, json: bool) -> None:
    if json:
        print(found.model_dump_json(indent=1))
        return
    print(f"Wrote {out}: {found.shots} readouts a slice.")
    if found.sequence and found.verified:
        print("\nSequence:")
        columns([(f"  {key}", _plain(fact)) for key, fact in found.sequence.items()])
        print("\nVerified on reading it back:")
        columns([(f"  {key}", _plain(fact)) for key, fact in found.verified.items()])
        print(f"\n{found.caution}")


def scanner_fit(found: ScannerFit, out: Path, json: bool) -> None:
    if json:
        print(found.model_dump_json(indent=1))
        return
    own = found.agreement
    print("With each patient left out:" if found.left_out else "On the one patient fitted:")
    entropies = (own.entropy_high, own.entropy_simulated, own.entropy_real)
    distances = (own.spectrum_db_high, own.spectrum_db_simulated, 0)
    columns(
        [
            ["", "high field", "simulated", "real"],
            ["gradient entropy, bits", *(f"{bits:.2f}" for bits in entropies)],
            ["spectrum's distance, dB", *(f"{db:.1f}" for db in distances)],
            ["correlation", f"{own.correlation_of_blur:.3f} blurred", f"{own.correlation:.3f}", ""],
        ]
    )
    print(f"\nWrote {out}. Check the registration in {found.page}.")


def run(finished: Run, json: bool) -> None:
    comparison(finished.results, json)
    if not json:
        print(f"\n{finished.results.answer}\n\nReport: {finished.report}")


def predictions(table: pd.DataFrame, out: Path) -> None:
    cases = table.drop_duplicates(
        table.columns.intersection(["patient", "scan", "slice", "target"])
    )
    counts = ", ".join(f"{count} {call}" for call, count in cases["call"].value_counts().items())
    print(f"Wrote {out}: {counts or f'{len(table)} rows'}.")
    if "note" in table:
        strange = len(
            table[table["note"].notna()].drop_duplicates(
                table.columns.intersection(["patient", "scan"])
            )
        )
        print(f"Empty, or unlike what the model was trained on: {strange} scans.", file=sys.stderr)
    for reason in table["reason"].dropna().unique() if "reason" in table else []:
        print(f"Not assessed: {reason}", file=sys.stderr)
