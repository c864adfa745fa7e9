"""The report's table of each sampling's image quality under each reconstruction."""

from typing import NamedTuple

from scantrial.base.files import digest
from scantrial.report.results import Results


class QualityCell(NamedTuple):
    """One arm's image quality.

    Attributes:
        is_learned_for: whether the sampling was learned for this reconstruction.
        is_best: whether no other sampling has a higher PSNR under it.
    """

    psnr: float
    ssim: float
    is_learned_for: bool
    is_best: bool


class ReconstructionTable(NamedTuple):
    """`rows` holds each sampling's label, and its cells by the kind of reconstruction."""

    reconstructions: list[str]
    rows: list[tuple[str, dict[str, QualityCell]]]


def tabulate_reconstructions(results: Results) -> ReconstructionTable | None:
    """Return the table, or None if it would have only one row, or only one cell in each."""
    samplings = _group_by_sampling(results)
    if len(samplings) < 2 or max(map(len, samplings)) < 2:
        return None
    outcomes = results.images

    def make_cell(kind: str, arm: str) -> QualityCell:
        best_psnr = max(outcomes[arms[kind]].psnr for arms in samplings if kind in arms)
        learn = results.study["arms"][arm]["learn"] or {}
        is_learned_for = (learn.get("reconstruction") or {}).get("kind") == kind
        psnr = outcomes[arm].psnr
        return QualityCell(psnr, outcomes[arm].ssim, is_learned_for, psnr == best_psnr)

    rows = []
    for arms in samplings:
        names = dict.fromkeys(arm.removesuffix(f"+{kind}") for kind, arm in arms.items())
        rows.append((", ".join(names), {kind: make_cell(kind, arm) for kind, arm in arms.items()}))
    kinds = dict.fromkeys(kind for arms in samplings for kind in arms)
    return ReconstructionTable(list(kinds), rows)


def _group_by_sampling(results: Results) -> list[dict[str, str]]:
    """Return groups of arms that differ only in their reconstruction, keyed by its kind."""
    groups: dict[str, dict[str, str]] = {}
    for name in results.images:
        arm = results.study["arms"][name]
        kind = arm["reconstruction"]["kind"] if arm["reconstruction"] else "rss"
        group = groups.setdefault(digest(arm | {"reconstruction": None}), {})
        if kind in group:  # A second arm of one kind, with other settings, gets a row to itself.
            group = groups.setdefault(name, {})
        group[kind] = name
    return list(groups.values())
