"""The flow of patients from the imported cohort to the test, as a paper draws it."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scantrial.report.plots.style import GREY, PANEL_IN
from scantrial.report.results import Results

_HALF_BOX = 0.085  # the height of a box of two lines is twice this, as a fraction of the figure's


def plot_patient_flow(results: Results) -> Figure:
    cohort = results.cohort
    figure = Figure(figsize=(PANEL_IN[0], 2.8))
    axes = figure.subplots()
    axes.set_axis_off()
    imported = cohort.imported_patients or cohort.patients
    _draw_box(axes, 0.5, 0.88, f"In the cohort\n{imported:,} patients")
    if left_out := imported - cohort.patients:
        axes.text(0.53, 0.69, f"{left_out:,} left out: no known label,\nor excluded", va="center")
    _draw_box(axes, 0.5, 0.5, f"Took part\n{cohort.patients:,} patients, {cohort.scans:,} scans")
    _draw_arrow(axes, (0.5, 0.88), (0.5, 0.5))
    parts = {name: counts["Patients"] for name, counts in cohort.sets.items() if name != "All"}
    if "Test" not in parts:
        parts = {f"Each tested in one of {len(parts)} folds" if parts else "Test": cohort.patients}
    for place, (name, patients) in enumerate(parts.items()):
        x = (place + 0.5) / len(parts)
        _draw_box(axes, x, 0.12, f"{name}\n{patients:,} patients")
        _draw_arrow(axes, (0.5, 0.5), (x, 0.12))
    return figure


def _draw_box(axes: Axes, x: float, y: float, text: str) -> None:
    box = {"boxstyle": "round,pad=0.4", "facecolor": "white", "edgecolor": GREY}
    axes.text(x, y, text, ha="center", va="center", bbox=box)


def _draw_arrow(axes: Axes, upper: tuple[float, float], lower: tuple[float, float]) -> None:
    """Join two boxes, given their centres."""
    start, end = (upper[0], upper[1] - _HALF_BOX), (lower[0], lower[1] + _HALF_BOX)
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": GREY})
