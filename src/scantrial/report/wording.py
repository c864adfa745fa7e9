"""A run's answer in words, worked out from its results."""

from collections.abc import Iterator

from scantrial.report.results import Results
from scantrial.stats.accuracy import Outcome
from scantrial.stats.comparison import AnyOutcome
from scantrial.stats.image_quality import IMAGE
from scantrial.stats.measures import MeasureOutcome


def percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def seconds(time_s: float | None) -> str:
    return f"{time_s or 0:,.0f} s" if (time_s or 0) >= 100 else f"{time_s or 0:.3g} s"


def conditions(results: Results, arm: str) -> str:
    cost, scanner = results.cost[arm], results.protocols[arm].scanner
    where = "on its simulated scanner" if scanner.name == arm else f"on the scanner {scanner.name}"
    parts = [where] if scanner.name else []
    if arm not in results.masks:
        parts.append(f"with {cost.lines} readouts in place of {cost.of_lines}")
    elif cost.fraction < 1 or not parts:
        parts.append(f"with {percent(cost.fraction)} of the lines")
    if (contrast := results.study["arms"][arm]["lesion_contrast"]) < 1:
        parts.append(f"at {percent(contrast)} lesion contrast")
    return " ".join(parts)


def answer(results: Results) -> str:
    """Return the trial's answer. Targets of diagnosis come before the look of the images."""
    reference = {name: results.arms[results.reference][name] for name in results.deciding_targets}
    arms = [
        arm
        for arm, outcomes in results.arms.items()
        if arm != results.reference and reference.keys() <= outcomes.keys()
    ]
    if not arms:
        figures = "; ".join(f"{' '.join(_figure(o))} on {name}" for name, o in reference.items())
        return f"No arm was compared with {results.reference}, which reached {figures}."
    for target, outcome in reference.items():
        if outcome.reason:
            return f"No answer on {target}. {outcome.reason}"
    if results.frontiers:
        return " ".join([_about_shortest(results, arms), *_about_scanners(results)])
    return _about_better_images(results) or _about_arms(results, arms)


def _about_arms(results: Results, arms: list[str]) -> str:
    """Say whether any arm passed, and otherwise why the closest did not."""
    if results.passed:
        arm = results.shortest or min(results.passed, key=lambda arm: results.cost[arm].fraction)
        claim = f"Yes: {arm}, {conditions(results, arm)}, was {_standard(results)}"
        no_saving = "" if results.shortest else f" It is no quicker than {results.reference}."
        return f"{claim} {_evidence(results, arm)}.{no_saving}"
    undecided = [arm for arm in arms if _weakest(results, arm)[1].verdict != "inferior"]
    arm = min(undecided or arms, key=lambda arm: _doubt(_weakest(results, arm)[1]))
    claim = "Inconclusive: no arm was shown to be" if undecided else "No: no arm was"
    return (
        f"{claim} {_standard(results)}. The closest was {arm}, {conditions(results, arm)} "
        f"{_evidence(results, arm)}. {_weakest(results, arm)[1].reason or ''}"
    ).rstrip()


def _about_better_images(results: Results) -> str | None:
    images = results.images
    better = [arm for arm in images if images[arm].superior]
    if not better or results.deciding_targets != [IMAGE]:
        return None
    arm = max(better, key=lambda arm: images[arm].psnr)
    shortest = f" The shortest scan that was {_standard(results)} is {results.shortest}."
    return (
        f"Better: {arm}, {conditions(results, arm)}, gave better images than {results.reference} "
        f"{_evidence(results, arm)}.{'' if results.shortest in (None, arm) else shortest}"
    )


def _about_shortest(results: Results, arms: list[str]) -> str:
    """Name the shortest scan of all arms, in a frontier or not."""
    standard, reference = _standard(results), _size(results, results.reference)
    if arm := results.shortest:
        scanner = results.protocols[arm].scanner.name
        return (
            f"{f'On {scanner}, the' if scanner else 'The'} shortest scan shown to be {standard} is "
            f"{arm}: {_size(results, arm)}, against {reference} {_evidence(results, arm)}."
        )
    if not results.passed:
        return f"No scan was shown to be {standard}."
    arm = min(results.passed, key=lambda arm: results.cost[arm].scan_time_s or 0)
    return (
        f"No quicker scan was shown to be {standard}. The arm {arm} passed, but takes as long or "
        f"longer: {_size(results, arm)}, against {reference} {_evidence(results, arm)}."
    )


def _about_scanners(results: Results) -> Iterator[str]:
    """Say how far each frontier came, if it did not give the shortest scan."""
    for scanner, frontier in results.frontiers.items():
        if frontier.shortest and frontier.shortest != results.shortest:
            size = _size(results, frontier.shortest)
            yield f"On {scanner}, the frontier reached {frontier.shortest}: {size}."
        elif not frontier.shortest and (arm := frontier.stopped_at):
            yield (
                f"On {scanner}, testing stopped at {arm}: {_size(results, arm)} "
                f"{_evidence(results, arm)}. {_weakest(results, arm)[1].reason}"
            )


def _size(results: Results, arm: str) -> str:
    cost = results.cost[arm]
    readouts = "1 readout" if cost.lines == 1 else f"{cost.lines} readouts"
    return f"{readouts} a slice in {seconds(cost.scan_time_s)}"


def _standard(results: Results) -> str:
    """Return what it means to pass, as in "as good as full to within 0.02 AUROC"."""
    standard, targets = f"as good as {results.reference}", results.deciding_targets
    if results.measures:  # whose margins differ
        return f"{standard} on every target" if len(targets) > 1 else standard
    if targets == [IMAGE]:
        return f"{standard} to within {results.margin_db:g} dB"
    return f"{standard} to within {results.margin:g} AUROC"


def _doubt(outcome: AnyOutcome) -> tuple[int, float, float]:
    """Rank outcomes from the surest pass to the surest failure."""
    verdicts = (None, "non-inferior", "inconclusive", "inferior")
    p_values = outcome.non_inferiority_p_adjusted or 0, outcome.non_inferiority_p or 0
    return verdicts.index(outcome.verdict), *p_values


def _weakest(results: Results, arm: str) -> tuple[str, AnyOutcome]:
    """Return the arm's least certain target and its outcome."""
    outcomes = results.arms[arm]
    targets = [name for name in results.deciding_targets if name in outcomes]
    target = max(targets, key=lambda name: _doubt(outcomes[name]))
    return target, outcomes[target]


def _format(outcome: AnyOutcome) -> str:
    if isinstance(outcome, MeasureOutcome):
        return outcome.form
    return ".3f" if isinstance(outcome, Outcome) else ".1f"


def _figure(outcome: AnyOutcome) -> tuple[str, str]:
    """Return the name of what is compared, and its value as text."""
    form = _format(outcome)
    if isinstance(outcome, MeasureOutcome):
        return outcome.figure[0], f"{outcome.figure[1]:{form}}"
    if isinstance(outcome, Outcome):
        return "AUROC", f"{outcome.auc:{form}}"
    return "PSNR", f"{outcome.psnr:{form}} dB"


def _evidence(results: Results, arm: str) -> str:
    """Return in brackets the arm's figures on its weakest target, and any loss on small lesions."""
    target, outcome = _weakest(results, arm)
    form, (low, high) = f"+{_format(outcome)}", outcome.difference_ci or (0, 0)
    where = f" on {target}, its weakest target" if len(results.deciding_targets) > 1 else ""
    small = [o.small_lesions for o in results.findings[arm].values() if o.small_lesions]
    lost = max((-(accuracy.difference or 0) for accuracy in small), default=0)
    caveat = f"; on small lesions it lost {lost:.3f}" if lost > results.margin else ""
    name, value = _figure(outcome)
    _, reference_value = _figure(results.arms[results.reference][target])
    return (
        f"({name} {value} against {reference_value}{where}; difference "
        f"{outcome.difference:{form}}, 95% interval {low:{form}} to {high:{form}}{caveat})"
    )
