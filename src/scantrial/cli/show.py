"""Results as a terminal shows them, or as JSON."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from scantrial.stats.comparison import Comparison
    from scantrial.trial.running import DryRun, Run
    from scantrial.viewing.inspection import Contents


def _table(rows: Sequence[Sequence[object]]) -> None:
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
    _table(
        [(key.replace("_", " "), _plain(fact)) for key, fact in facts.items() if fact is not None]
    )
    if targets:
        print()
        rows = [[name, *map(_plain, target.values())] for name, target in targets.items()]
        _table([["target", "kind", "level", "known", "positive"], *rows])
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
    for arm, outcomes in found.arms.items():
        for target, o in outcomes.items():
            area = "{:.3f} ({:.3f} to {:.3f})".format(o.auc, *o.auc_ci)
            difference = ""
            if o.difference is not None and o.difference_ci:
                difference = "{:+.3f} ({:+.3f} to {:+.3f})".format(o.difference, *o.difference_ci)
            difference += ", unpaired" if o.paired is False else ""
            rows.append([arm, target, area, difference, o.verdict or "reference"])
    _table(rows)


def run(finished: Run, json: bool) -> None:
    comparison(finished.results, json)
    if not json:
        print(f"\n{finished.results.answer}\n\nReport: {finished.report}")


def dry_run(estimate: DryRun, json: bool) -> None:
    from scantrial.base.progress import duration

    if json:
        print(estimate.model_dump_json(indent=1))
        return
    print(f"The study is valid: {estimate.fits} fits on {estimate.patients} patients.")
    _table([(arm, duration(seconds)) for arm, seconds in estimate.seconds_by_arm.items()])
    print(f"About {duration(estimate.seconds)} to go on this {estimate.device.upper()}.")


def predictions(table: pd.DataFrame, out: Path) -> None:
    counts = ", ".join(f"{count} {call}" for call, count in table["call"].value_counts().items())
    print(f"Wrote {out}: {counts}.")
    for reason in table["reason"].dropna().unique() if "reason" in table else []:
        print(f"Not assessed: {reason}", file=sys.stderr)
