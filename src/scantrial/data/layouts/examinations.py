"""Making one scan of each examination, from the series that the whole cohort has in common.

A patient's T1 and FLAIR are contrasts of one scan, or else one of them is left out. As two visits
they would be taken for the same measurement.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from scantrial.base.errors import InputError, format_list
from scantrial.data.entries import Entry, Listing, SliceLabels, contrasts_entry
from scantrial.data.layouts.walk import FolderFiles
from scantrial.data.targets import LESION
from scantrial.data.volume import Volume
from scantrial.data.weighting import STRUCTURAL, WEIGHTINGS, matches_choice

_CHOICE_NOTE = (
    "Examinations had several series, and were imported as {}. `scantrial series` lists them all, "
    "and --series chooses others."
)
_INTERPOLATION_NOTE = (
    "A contrast that lay on another grid than its examination's {} was interpolated onto that "
    "grid, by the positions in the headers and without registration."
)
_UNCHOSEN = (
    "has several series, so it is unclear whose slices the table counts. Name that one first with "
    "--series."
)


@dataclass(eq=False)
class Candidate:
    """A series that may become a contrast of its examination's scan.

    Attributes:
        source: how messages name it.
        weighting: one of `WEIGHTINGS`, or nothing.
        texts: its description, and other names by which it can be chosen. They are never stored.
        frame_of_reference: series that differ in it are not aligned.
        is_single_image: whether it has one image for each slice, as far as is known.
        masks: those that were drawn on it.
    """

    source: str
    weighting: str
    texts: tuple[str, ...]
    files: Sequence[Path]
    read: Callable[[], Volume]
    number: str = ""
    plane: str = ""
    frame_of_reference: str = ""
    is_derived: bool = False
    is_single_image: bool = True
    masks: list[Path] = field(default_factory=list)

    @property
    def kind(self) -> str:
        """What makes it the same series as another patient's."""
        return self.weighting or " ".join(self.texts[0].casefold().split())


@dataclass(eq=False)
class Examination:
    """One patient's visit: its series in the order of acquisition, and masks that name none."""

    patient: str
    source: str
    series: list[Candidate] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)


def list_examinations(
    examinations: Sequence[Examination], files: FolderFiles, listing: Listing
) -> dict[Examination, Entry]:
    """Return the entry of each examination that has the chosen series, and list all the rest."""
    if not examinations:
        return {}
    choices = listing.series
    contrasts = _match_choices(examinations, choices) if choices else _choose_common(examinations)
    entries = {}
    for examination in examinations:
        chosen = {
            name: matches[examination]
            for name, matches in contrasts.items()
            if examination in matches
        }
        if missing := [name for name in contrasts if name not in chosen]:
            lacking = f"{missing[0]} series" if missing[0] else "series like most examinations'"
            listing.skip(examination.source, f"it has no {lacking}. See --series.")
            _pass_over_masks(examination, [], files, "its examination was not imported.")
            continue
        unchosen = [series for series in examination.series if series not in chosen.values()]
        for series in unchosen:
            kind = f"{series.weighting} series".strip()
            listing.skip(series.source, f"this {kind} was not chosen. See --series.")
        entries[examination] = _create_entry(examination, chosen, files, listing)
        if not choices and len(examination.series) > 1:
            listing.notes.append(_CHOICE_NOTE.format(format_list(list(contrasts)) or "one of them"))
    if len(contrasts) > 1:
        listing.notes.append(_INTERPOLATION_NOTE.format(next(iter(contrasts))))
    if any(entry.mask for entry in entries.values()):
        for entry in entries.values():
            entry.slice_labels[LESION] = SliceLabels()
    return entries


_Matches = dict[Examination, Candidate]


def _match_choices(
    examinations: Sequence[Examination], choices: Sequence[str]
) -> dict[str, _Matches]:
    """Return, by the contrast's name, each examination's series for each of the user's choices."""
    contrasts: dict[str, _Matches] = {}
    for choice in choices:
        matches = _pick_best(examinations, partial(_is_meant_by, choice), choice)
        if not matches:
            kinds = {series.kind for examination in examinations for series in examination.series}
            raise InputError(
                f"--series: no series matches '{choice}'. There are: {format_list(sorted(kinds))}."
            )
        weighting, *others = {series.weighting for series in matches.values()}
        is_named = weighting and not others and weighting not in contrasts
        name = weighting if is_named else "_".join(re.findall(r"\w+", choice.casefold()))
        for earlier in contrasts.values():
            if any(earlier.get(examination) is series for examination, series in matches.items()):
                raise InputError(f"--series: '{choice}' matches a series that is already chosen.")
        contrasts[name] = matches
    return contrasts


def _is_meant_by(choice: str, series: Candidate) -> bool:
    return matches_choice(choice, series.weighting, series.number, series.texts)


def _choose_common(examinations: Sequence[Examination]) -> dict[str, _Matches]:
    """Choose the commonest or most segmented series, and the contrasts that always go with it."""
    votes: Counter[str] = Counter()
    for examination in examinations:
        votes.update({series.kind for series in examination.series})
        votes.update({series.kind for series in examination.series if series.masks})
    preference = list(dict.fromkeys([*STRUCTURAL, *WEIGHTINGS, *sorted(votes)]))
    main = min(votes, key=lambda kind: (-votes[kind], preference.index(kind)))
    first = _pick_best(examinations, lambda series: series.kind == main)
    contrasts = {main if main in WEIGHTINGS else "": first}
    for weighting in STRUCTURAL if main in STRUCTURAL else ():
        aligned = {
            series
            for examination, reference in first.items()
            for series in examination.series
            if series.weighting == weighting != main and _go_together(series, reference)
        }
        matches = _pick_best(examinations, aligned.__contains__)
        if len(matches) == len(first):
            contrasts[weighting] = matches
    if len(contrasts) == 1:  # sites name a series as they like, and a lone one was exported for use
        for examination in examinations:
            if len(examination.series) == 1 and not examination.series[0].weighting:
                first[examination] = examination.series[0]
    return contrasts


def _go_together(series: Candidate, other: Candidate) -> bool:
    is_aligned = (
        series.plane == other.plane and series.frame_of_reference == other.frame_of_reference
    )
    return is_aligned and series.is_single_image and other.is_single_image


def _pick_best(
    examinations: Sequence[Examination], fits: Callable[[Candidate], bool], description: str = ""
) -> _Matches:
    """Return each examination's best series among those that fit.

    That is the one that has the very description, or was segmented, or else an original in the
    cohort's usual plane. Of equals it is the last, as a scan is repeated when it fails.
    """
    fitting = {examination: list(filter(fits, examination.series)) for examination in examinations}
    planes = Counter(series.plane for candidates in fitting.values() for series in candidates)

    def rank(series: Candidate) -> tuple[object, ...]:
        is_named = bool(description) and series.texts[0].casefold() == description.casefold()
        is_original = not series.is_derived
        return (
            is_named,
            bool(series.masks),
            is_original,
            planes[series.plane],
            series.plane == "axial",
        )

    return {
        examination: max(reversed(candidates), key=rank)
        for examination, candidates in fitting.items()
        if candidates
    }


def _create_entry(
    examination: Examination, chosen: dict[str, Candidate], files: FolderFiles, listing: Listing
) -> Entry:
    first = next(iter(chosen.values()))
    masks = first.masks or list(_list_masks(examination))
    _pass_over_masks(examination, masks, files, "the imported series has a mask of its own.")
    is_unclear = not listing.series and len(examination.series) > 1
    entry = contrasts_entry(
        examination.patient,
        first.source,
        {name: (series.files, series.read) for name, series in chosen.items()},
        masks,
        listing.segments,
        files.redactor,
    )
    entry.numbering_doubt = _UNCHOSEN if is_unclear else ""
    return entry


def _list_masks(examination: Examination) -> Iterator[Path]:
    yield from examination.masks
    for series in examination.series:
        yield from series.masks


def _pass_over_masks(
    examination: Examination, used: Sequence[Path], files: FolderFiles, reason: str
) -> None:
    for mask in _list_masks(examination):
        if mask not in used:
            files.pass_over(mask, f"it is a mask, and {reason}")
