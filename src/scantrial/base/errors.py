"""The error that users see, and help in wording it."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class InputError(Exception):
    """A mistake that the user can put right. The message names the file, cause and remedy."""


def suggest(given: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if near := difflib.get_close_matches(given.casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[near[0]]}'?"
    return f"Choose from: {listing(list(by_folded.values()))}."


def listing(items: Sequence[str], most: int = 12, separator: str = ", ") -> str:
    """The first few items, then a count of the rest."""
    rest = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *rest])


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Put the file or key that an error concerns in front of its message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error.__cause__


def raise_problems(source: object, problems: Sequence[str]) -> None:
    """Report all of a file's problems at once, so that one edit can fix them."""
    if len(problems) == 1:
        raise InputError(f"{source}: {problems[0]}")
    if problems:
        lines = listing(problems, separator="\n  ")
        raise InputError(f"{source} has {len(problems)} problems:\n  {lines}")
