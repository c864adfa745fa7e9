"""A trial's report: its page with and without pictures of patients, and its files for a paper."""

from functools import partial
from itertools import chain, cycle
from pathlib import Path

import pandas as pd

from scantrial.base.files import write_text
from scantrial.protocol.card_wording import card_notes, card_sections, summarise_card
from scantrial.report.methods import describe_methods
from scantrial.report.page import render
from scantrial.report.page_contents import list_headings, read_paragraphs, read_tables
from scantrial.report.paper_files import PaperFiles
from scantrial.report.plots import overlays
from scantrial.report.plots.tiles import draw_tiles
from scantrial.report.reconstruction_table import tabulate_reconstructions
from scantrial.report.references import Bibliography
from scantrial.report.results import (
    BY_TIME,
    METHODS,
    REPORT,
    REPORT_WITHOUT_PICTURES,
    Figures,
    Results,
)
from scantrial.report.scanners import describe_scanner, name_order
from scantrial.report.search import (
    list_other_choices,
    list_shortest_scans,
    list_sweeps,
    name_smallest_found,
)
from scantrial.report.trial_figures import draw_figures
from scantrial.report.wording import (
    describe_misses,
    describe_standard,
    format_percent,
    format_seconds,
)


def write_report(
    folder: Path, results: Results, predictions: pd.DataFrame, figures: Figures
) -> None:
    """Write both pages, `figures/`, `tables/` and the methods, given `predictions.csv`'s table."""
    files = PaperFiles(folder)
    render_page = partial(
        render,
        "trial.html",
        plots=draw_figures(results, predictions, figures, files),
        **_gather_pictures(figures),
        **_gather_text(results),
    )
    write_text(folder / REPORT, render_page(with_pictures=True))
    page = render_page(with_pictures=False)
    write_text(folder / REPORT_WITHOUT_PICTURES, page)
    write_text(folder / METHODS, "\n\n".join(read_paragraphs(page, "methods-text")) + "\n")
    for name, table in read_tables(page):
        files.save_table(name, table)


def _gather_pictures(figures: Figures) -> dict[str, object]:
    """Return the templates' variables that show single patients."""
    mistakes = list(dict.fromkeys(chain.from_iterable(figures.mistakes.values())))
    return {
        "examples": figures.cases,
        "mistakes": figures.mistakes,
        "pictured_mistakes": [
            case for case in mistakes if figures.mistakes.keys() <= case.images.keys()
        ],
        "tiles": {case: draw_tiles(case) for case in {*figures.cases, *mistakes} if case.images},
        "structures": list(zip(figures.structures, cycle(overlays.STRUCTURE_COLOURS))),
        "segmentations": [(case.title, overlays.draw_overlays(case)) for case in figures.outlines],
    }


def _gather_text(results: Results) -> dict[str, object]:
    """Return the templates' other variables, and the functions that word them."""
    return {
        "results": results,
        "study": results.study,
        "cohort": results.cohort,
        "standard": describe_standard(results),
        "methods": describe_methods(results),
        "bibliography": Bibliography(results.versions["scantrial"]),
        "shortest_scans": list_shortest_scans(results) if BY_TIME in results.frontiers else [],
        "sweeps": list_sweeps(results),
        "reconstruction_table": tabulate_reconstructions(results) if results.images else None,
        "card_sections": card_sections,
        "card_notes": card_notes,
        "summarise_card": summarise_card,
        "describe_scanner": describe_scanner,
        "describe_misses": partial(describe_misses, results),
        "list_headings": list_headings,
        "name_order": partial(name_order, results),
        "other_choices": partial(list_other_choices, results),
        "smallest_found": partial(name_smallest_found, results),
        "percent": format_percent,
        "seconds": format_seconds,
    }
