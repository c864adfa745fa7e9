"""A run's answer in words, worked out from its results."""

from collections.abc import Iterator

from scantrial.report.results import BY_TIME, Results
from scantrial.report.scanners import describe_scanner, name_order
from scantrial.report.search import describe_search, list_sweeps
from scantrial.report.wording import (
    cite_evidence,
    describe_standard,
    find_weakest,
    format_metric,
    format_percent,
    format_seconds,
    rank_outcome,
)


def _describe_conditions(results: Results, arm: str) -> str:
    """Return how an arm scans, as in "with 25% of the lines"."""
    cost, scanner = results.cost[arm], describe_scanner(results.protocols[arm].scanner)
    parts = [f"on {scanner}"] if scanner else []
    if arm not in results.masks:
        parts.append(f"with {cost.lines} readouts in place of {cost.of_lines}")
    elif cost.fraction < 1 or not parts:
        parts.append(f"with {format_percent(cost.fraction)} of the lines")
    if (contrast := results.study["arms"][arm]["lesion_contrast"]) < 1:
        parts.append(f"at {format_percent(contrast)} lesion contrast")
    return " ".join(parts)


def compose_answer(results: Results) -> str:
    """Return the trial's answer. Targets of diagnosis come before the look of the images."""
    reference = {name: results.arms[results.reference][name] for name in results.deciding_targets}
    arms = [
        arm
        for arm, outcomes in results.arms.items()
        if arm != results.reference and reference.keys() <= outcomes.keys()
    ]
    if not arms:
        metrics = "; ".join(
            f"{' '.join(format_metric(outcome))} on {target}"
            for target, outcome in reference.items()
        )
        return f"No arm was compared with {results.reference}, which reached {metrics}."
    for target, outcome in reference.items():
        if outcome.reason:
            return f"No answer on {target}. {outcome.reason}"
    if results.finalists:
        search = describe_search(results) if BY_TIME in results.frontiers else []
        sweeps = (sweep.conclusion for sweep in list_sweeps(results))
        return " ".join([*search, *sweeps, *_describe_frontiers(results)])
    if results.frontiers:
        return " ".join([_answer_for_shortest(results), *_describe_frontiers(results)])
    return _answer_for_images(results) or _answer_for_arms(results, arms)


def _answer_for_arms(results: Results, arms: list[str]) -> str:
    """Say whether any arm passed, and otherwise why the closest did not."""
    standard = describe_standard(results)
    if results.passed:
        arm = results.shortest or min(results.passed, key=lambda arm: results.cost[arm].fraction)
        claim = f"Yes: {arm}, {_describe_conditions(results, arm)}, was {standard}"
        no_saving = "" if results.shortest else f" It is no quicker than {results.reference}."
        return f"{claim} {cite_evidence(results, arm)}.{no_saving}"
    weakest = {arm: find_weakest(results, arm)[1] for arm in arms}
    undecided = [arm for arm in arms if weakest[arm].verdict != "inferior"]
    arm = min(undecided or arms, key=lambda arm: rank_outcome(weakest[arm]))
    claim = "Inconclusive: no arm was shown to be" if undecided else "No: no arm was"
    return (
        f"{claim} {standard}. The closest was {arm}, {_describe_conditions(results, arm)} "
        f"{cite_evidence(results, arm)}. {weakest[arm].reason or ''}"
    ).rstrip()


def _answer_for_images(results: Results) -> str | None:
    """Name the arm with the best images, if any beat the reference and no other target decides."""
    if not (arm := results.best_images):
        return None
    shortest = ""
    if results.shortest not in (None, arm):
        shortest = (
            f" The shortest scan that was {describe_standard(results)} is {results.shortest}."
        )
    return (
        f"Better: {arm}, {_describe_conditions(results, arm)}, gave better images than "
        f"{results.reference} {cite_evidence(results, arm)}.{shortest}"
    )


def _answer_for_shortest(results: Results) -> str:
    """Name the shortest scan of all arms, in a frontier or not."""
    standard, reference = describe_standard(results), _describe_cost(results, results.reference)
    if arm := results.shortest:
        scanner = describe_scanner(results.protocols[arm].scanner)
        opening = f"On {scanner}, the" if scanner else "The"
        return (
            f"{opening} shortest scan shown to be {standard} is {arm}: "
            f"{_describe_cost(results, arm)}, against {reference} {cite_evidence(results, arm)}."
        )
    if not results.passed:
        return f"No scan was shown to be {standard}."
    arm = min(results.passed, key=lambda arm: results.cost[arm].scan_time_s or 0)
    return (
        f"No quicker scan was shown to be {standard}. The arm {arm} passed, but takes as long or "
        f"longer: {_describe_cost(results, arm)}, against {reference} "
        f"{cite_evidence(results, arm)}."
    )


def _describe_frontiers(results: Results) -> Iterator[str]:
    """Say how far each frontier came, if it did not give the shortest scan."""
    for label, frontier in results.frontiers.items():
        if frontier.order[0] in results.finalists:
            continue
        series = name_order(results, label)
        if frontier.shortest and (results.finalists or frontier.shortest != results.shortest):
            cost = _describe_cost(results, frontier.shortest)
            yield f"Of the {series}, the shortest to pass was {frontier.shortest}: {cost}."
        elif not frontier.shortest and (arm := frontier.stopped_at):
            yield (
                f"Of the {series}, testing stopped at {arm}: {_describe_cost(results, arm)} "
                f"{cite_evidence(results, arm)}. {find_weakest(results, arm)[1].reason}"
            )


def _describe_cost(results: Results, arm: str) -> str:
    cost = results.cost[arm]
    readouts = "1 readout" if cost.lines == 1 else f"{cost.lines} readouts"
    return f"{readouts} a slice in {format_seconds(cost.scan_time_s)}"
