"""What a search and a sweep found: the two shortest scans, and the weakest scanner that will do."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from scantrial.protocol.card_wording import name_sequence, summarise_card
from scantrial.protocol.scanner import format_field
from scantrial.report.results import BY_TIME, Results
from scantrial.report.scanners import describe_scanner
from scantrial.report.wording import cite_evidence, describe_standard, find_weakest, format_seconds
from scantrial.stats.detection import RELIABLE_SENSITIVITY


class Axis(NamedTuple):
    """A property of the scanner that a sweep varies. `weakest` names its last value to pass."""

    title: str
    unit: str
    weakest: str

    def format(self, value: float) -> str:
        return format_field(value) if self.unit == "T" else f"{value:g} {self.unit}"


AXES = {
    "field_t": Axis("Field strength", "T", "lowest field"),
    "gradient_mt_m": Axis("Gradient strength", "mT/m", "weakest gradient"),
    "slew_t_m_s": Axis("Slew rate", "T/m/s", "lowest slew rate"),
    "coils": Axis("Receive array", "coils", "smallest array"),
    "pixel_mm": Axis("Pixel size", "mm", "coarsest pixel"),
}


class Sweep(NamedTuple):
    """One axis of a sweep.

    Attributes:
        values: by arm, the strongest scanner first.
        seconds: the most that any arm's scan may take.
        conclusion: in a sentence or two.
    """

    key: str
    axis: Axis
    values: dict[str, float]
    seconds: float
    conclusion: str


class ShortestScan(NamedTuple):
    """One of a search's two answers. With no `arm`, the `note` says why there is none.

    Attributes:
        repeats_stock: whether it is the custom answer, and has the stock answer's protocol.
    """

    is_stock: bool
    arm: str | None
    note: str
    prospective_patients: int | None
    repeats_stock: bool


def list_shortest_scans(results: Results) -> list[ShortestScan]:
    """Return the stock answer and then the custom one, of the kinds that the study tried."""
    tried = [arm for arm in results.arms if arm not in (results.reference, *results.swept_arms)]
    sizes = {arm: n for f in results.frontiers.values() for arm, n in f.prospective_by_arm.items()}
    answers = []
    for is_stock, arm in ((True, results.shortest_stock), (False, results.shortest_custom)):
        if of_kind := [name for name in tried if results.is_stock(name) == is_stock]:
            note = _note_custom_is_stock(results, arm) if arm else _explain_none(results, of_kind)
            repeats_stock = bool(arm and _repeats_stock_answer(results, arm))
            answers.append(ShortestScan(is_stock, arm, note, sizes.get(arm or ""), repeats_stock))
    return answers


def _note_custom_is_stock(results: Results, arm: str) -> str:
    card = results.protocols[arm].card
    if results.is_stock(arm) or not card or card.sampling != "regular":
        return ""
    if any(fold.sampling != "regular" for fold in results.finalists[arm].folds):
        return "Its saved protocol is a stock one, though some folds chose a custom sequence."
    return "It turned out to be a stock protocol: no custom sequence was clearly better."


def _explain_none(results: Results, arms: list[str]) -> str:
    """Say why the longest of these arms, which had the best chance, is no answer."""
    arm = max(arms, key=lambda name: results.cost[name].scan_time_s or 0)
    if arm in results.passed:
        return f"{arm} passed, but is no quicker than {results.reference}."
    outcome = find_weakest(results, arm)[1]
    return (
        f"The longest, {arm}, was {outcome.verdict} {cite_evidence(results, arm)}. {outcome.reason}"
    )


def describe_search(results: Results) -> Iterator[str]:
    """Yield the sentences that answer "How short?"."""
    standard = describe_standard(results)
    reference_s = format_seconds(results.cost[results.reference].scan_time_s)
    for answer in list_shortest_scans(results):
        kind = "stock scan" if answer.is_stock else "scan with a custom Pulseq sequence"
        if answer.arm is None:
            yield f"No quicker {kind} was shown to be {standard}. {answer.note}"
        elif answer.repeats_stock:
            yield f"The shortest {kind} allowed, {answer.arm}, is the same scan. {answer.note}"
        else:
            protocol = results.protocols[answer.arm]
            time_s = results.claimed_time_s(answer.arm)
            assert protocol.card is not None
            scanner = describe_scanner(protocol.scanner, with_gradients=False)
            kind = kind if answer.is_stock else f"{kind} allowed"
            yield (
                f"The shortest {kind} that was shown to be {standard} is {answer.arm}: "
                f"{name_sequence(protocol.card)}{f' on {scanner}' if scanner else ''}, in "
                f"{format_seconds(time_s)} against {reference_s} "
                f"{cite_evidence(results, answer.arm)}. {answer.note}"
            ).rstrip()
        standard = "as good"


def _repeats_stock_answer(results: Results, arm: str) -> bool:
    if (stock := results.shortest_stock) in (None, arm):
        return False
    card, stock_card = results.protocols[arm].card, results.protocols[stock or arm].card
    return bool(card and stock_card and summarise_card(card) == summarise_card(stock_card))


def list_other_choices(results: Results, arm: str) -> dict[str, int]:
    """Return each protocol other than the saved one that a tested fit chose, and how many did."""
    card, finalist = results.protocols[arm].card, results.finalists.get(arm)
    if not (card and finalist):
        return {}
    choices = Counter(map(summarise_card, finalist.folds))
    del choices[summarise_card(card)]
    return dict(choices)


def list_sweeps(results: Results) -> list[Sweep]:
    sweeps = []
    for key, frontier in results.frontiers.items():
        if key != BY_TIME and frontier.order[0] in results.finalists:
            values = {arm: results.finalists[arm].value for arm in frontier.order}
            seconds = results.finalists[frontier.order[0]].seconds
            conclusion = _conclude_sweep(results, AXES[key], values, seconds)
            sweeps.append(Sweep(key, AXES[key], values, seconds, conclusion))
    return sweeps


def _conclude_sweep(results: Results, axis: Axis, values: dict[str, float], seconds: float) -> str:
    opening, standard = f"Within {format_seconds(seconds)}", describe_standard(results)
    if passed := [arm for arm in values if arm in results.passed]:
        tried = " (the last that was tried)" if len(passed) == len(values) else ""
        return (
            f"{opening}, the {axis.weakest} that was shown to be {standard} is "
            f"{axis.format(values[passed[-1]])}{tried}."
        )
    conclusion = f"{opening}, no {axis.title.lower()} that was tried was shown to be {standard}."
    target = next(iter(results.cohort.targets))
    sizes = {axis.format(values[arm]): name_smallest_found(results, arm, target) for arm in values}
    if not any(sizes.values()):
        return f"{conclusion} Nor was any shown to find lesions of some size reliably."
    found = ", ".join(f"{size or 'none'} with {value}" for value, size in sizes.items())
    return f"{conclusion} The smallest lesions found reliably are {found}."


def name_smallest_found(results: Results, arm: str, target: str) -> str | None:
    """Return the diameter from which the lower 95% bound of sensitivity is 80% or more.

    Where the slices have too few misses for a curve to be fitted, it is the smallest class of
    lesions from which on each class reaches that bound.
    """
    outcome = results.findings[arm][target]
    if outcome.detection:
        return f"{mm:.2g} mm" if (mm := outcome.detection.smallest_mm) else None
    smallest = None
    for size, accuracy in reversed(outcome.lesions.by_size.items()) if outcome.lesions else ():
        if accuracy.sensitivity_ci:
            if accuracy.sensitivity_ci[0] < RELIABLE_SENSITIVITY:
                break
            smallest = size
    return smallest
