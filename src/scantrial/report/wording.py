"""A run's answer in words, worked out from its results."""

from collections.abc import Iterator

from scantrial.report.results import Results
from scantrial.stats.accuracy import Outcome
from scantrial.stats.comparison import AnyOutcome
from scantrial.stats.image_quality import IMAGE
from scantrial.stats.measures import MeasureOutcome


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def format_seconds(time_s: float | None) -> str:
    time_s = time_s or 0
    return f"{time_s:,.0f} s" if time_s >= 100 else f"{time_s:.3g} s"


def _describe_conditions(results: Results, arm: str) -> str:
    """Return how an arm scans, as in "with 25% of the lines"."""
    cost, scanner = results.cost[arm], results.protocols[arm].scanner
    where = "on its simulated scanner" if scanner.name == arm else f"on the scanner {scanner.name}"
    parts = [where] if scanner.name else []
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
            f"{' '.join(_format_metric(outcome))} on {target}"
            for target, outcome in reference.items()
        )
        return f"No arm was compared with {results.reference}, which reached {metrics}."
    for target, outcome in reference.items():
        if outcome.reason:
            return f"No answer on {target}. {outcome.reason}"
    if results.frontiers:
        return " ".join([_answer_for_shortest(results), *_describe_frontiers(results)])
    return _answer_for_images(results) or _answer_for_arms(results, arms)


def _answer_for_arms(results: Results, arms: list[str]) -> str:
    """Say whether any arm passed, and otherwise why the closest did not."""
    standard = _describe_standard(results)
    if results.passed:
        arm = results.shortest or min(results.passed, key=lambda arm: results.cost[arm].fraction)
        claim = f"Yes: {arm}, {_describe_conditions(results, arm)}, was {standard}"
        no_saving = "" if results.shortest else f" It is no quicker than {results.reference}."
        return f"{claim} {_cite_evidence(results, arm)}.{no_saving}"
    weakest = {arm: _find_weakest(results, arm)[1] for arm in arms}
    undecided = [arm for arm in arms if weakest[arm].verdict != "inferior"]
    arm = min(undecided or arms, key=lambda arm: _rank_outcome(weakest[arm]))
    claim = "Inconclusive: no arm was shown to be" if undecided else "No: no arm was"
    return (
        f"{claim} {standard}. The closest was {arm}, {_describe_conditions(results, arm)} "
        f"{_cite_evidence(results, arm)}. {weakest[arm].reason or ''}"
    ).rstrip()


def _answer_for_images(results: Results) -> str | None:
    """Name the arm with the best images, if any beat the reference and no other target decides."""
    images = results.images
    better = [arm for arm in images if images[arm].superior]
    if not better or results.deciding_targets != [IMAGE]:
        return None
    arm = max(better, key=lambda arm: images[arm].psnr)
    shortest = ""
    if results.shortest not in (None, arm):
        shortest = (
            f" The shortest scan that was {_describe_standard(results)} is {results.shortest}."
        )
    return (
        f"Better: {arm}, {_describe_conditions(results, arm)}, gave better images than "
        f"{results.reference} {_cite_evidence(results, arm)}.{shortest}"
    )


def _answer_for_shortest(results: Results) -> str:
    """Name the shortest scan of all arms, in a frontier or not."""
    standard, reference = _describe_standard(results), _describe_cost(results, results.reference)
    if arm := results.shortest:
        scanner = results.protocols[arm].scanner.name
        opening = f"On {scanner}, the" if scanner else "The"
        return (
            f"{opening} shortest scan shown to be {standard} is {arm}: "
            f"{_describe_cost(results, arm)}, against {reference} {_cite_evidence(results, arm)}."
        )
    if not results.passed:
        return f"No scan was shown to be {standard}."
    arm = min(results.passed, key=lambda arm: results.cost[arm].scan_time_s or 0)
    return (
        f"No quicker scan was shown to be {standard}. The arm {arm} passed, but takes as long or "
        f"longer: {_describe_cost(results, arm)}, against {reference} "
        f"{_cite_evidence(results, arm)}."
    )


def _describe_frontiers(results: Results) -> Iterator[str]:
    """Say how far each frontier came, if it did not give the shortest scan."""
    for scanner, frontier in results.frontiers.items():
        if frontier.shortest and frontier.shortest != results.shortest:
            cost = _describe_cost(results, frontier.shortest)
            yield f"On {scanner}, the frontier reached {frontier.shortest}: {cost}."
        elif not frontier.shortest and (arm := frontier.stopped_at):
            yield (
                f"On {scanner}, testing stopped at {arm}: {_describe_cost(results, arm)} "
                f"{_cite_evidence(results, arm)}. {_find_weakest(results, arm)[1].reason}"
            )


def _describe_cost(results: Results, arm: str) -> str:
    cost = results.cost[arm]
    readouts = "1 readout" if cost.lines == 1 else f"{cost.lines} readouts"
    return f"{readouts} a slice in {format_seconds(cost.scan_time_s)}"


def _describe_standard(results: Results) -> str:
    """Return what it means to pass, as in "as good as full to within 0.02 AUROC"."""
    standard, targets = f"as good as {results.reference}", results.deciding_targets
    if results.measures:  # whose margins differ
        return f"{standard} on every target" if len(targets) > 1 else standard
    if targets == [IMAGE]:
        return f"{standard} to within {results.margin_db:g} dB"
    outcomes = results.findings[results.reference]
    margins = (f"{results.margin_of(name):g} {outcomes[name].endpoint.name}" for name in targets)
    return f"{standard} to within {' and '.join(dict.fromkeys(margins))}"


def _rank_outcome(outcome: AnyOutcome) -> tuple[int, float, float]:
    """Rank outcomes from the surest pass to the surest failure."""
    verdicts = (None, "non-inferior", "inconclusive", "inferior")
    p_values = outcome.non_inferiority_p_adjusted or 0, outcome.non_inferiority_p or 0
    return verdicts.index(outcome.verdict), *p_values


def _find_weakest(results: Results, arm: str) -> tuple[str, AnyOutcome]:
    """Return the arm's least certain target and its outcome."""
    outcomes = results.arms[arm]
    targets = [name for name in results.deciding_targets if name in outcomes]
    target = max(targets, key=lambda name: _rank_outcome(outcomes[name]))
    return target, outcomes[target]


def _choose_format(outcome: AnyOutcome) -> str:
    if isinstance(outcome, MeasureOutcome):
        return outcome.form
    return ".3f" if isinstance(outcome, Outcome) else ".1f"


def _format_metric(outcome: AnyOutcome) -> tuple[str, str]:
    """Return the name of what is compared, and its value as text."""
    precision = _choose_format(outcome)
    if isinstance(outcome, MeasureOutcome):
        return outcome.figure[0], f"{outcome.figure[1]:{precision}}"
    if isinstance(outcome, Outcome):
        return outcome.endpoint.name, f"{outcome.endpoint.value:{precision}}"
    return "PSNR", f"{outcome.psnr:{precision}} dB"


def _cite_evidence(results: Results, arm: str) -> str:
    """Return in brackets the arm's figures on its weakest target, and any loss on small lesions."""
    target, outcome = _find_weakest(results, arm)
    signed = f"+{_choose_format(outcome)}"
    compared = outcome.endpoint if isinstance(outcome, Outcome) else outcome
    low, high = compared.difference_ci or (0, 0)
    where = f" on {target}, its weakest target" if len(results.deciding_targets) > 1 else ""
    small_lesions = filter(
        None, (binary.small_lesions for binary in results.findings[arm].values())
    )
    loss = max((-(accuracy.difference or 0) for accuracy in small_lesions), default=0)
    caveat = f"; on small lesions it lost {loss:.3f}" if loss > results.margin else ""
    name, value = _format_metric(outcome)
    _, reference_value = _format_metric(results.arms[results.reference][target])
    return (
        f"({name} {value} against {reference_value}{where}; difference "
        f"{compared.difference:{signed}}, 95% interval {low:{signed}} to {high:{signed}}{caveat})"
    )
