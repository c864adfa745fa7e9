"""The error that users see, and help in wording it."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class InputError(Exception):
    """A mistake that the user can put right. The message names the file, cause and remedy.

    Example:
        >>> try:
        ...     scantrial.read_scan("missing.nii")
        ... except scantrial.InputError as error:
        ...     print(error)
        missing.nii does not exist. Check the path.
    """


def suggest(typed: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to what was typed, or else lists all."""
    by_lower_case = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(typed.casefold(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {format_list(list(by_lower_case.values()))}."


def format_list(items: Sequence[str], max_items: int = 12, separator: str = ", ") -> str:
    """Join the first few items, and count the rest: "a, b, and 3 more"."""
    rest = [f"and {len(items) - max_items} more"] if len(items) > max_items else []
    return separator.join([*items[:max_items], *rest])


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Put the file or key that an error concerns in front of its message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error.__cause__


def raise_problems(source: object, problems: Sequence[str]) -> None:
    """Report all of a file's problems at once, so that one edit can fix them."""
    if problems:
        raise join_problems(source, problems)


def join_problems(source: object, problems: Sequence[str]) -> InputError:
    if len(problems) == 1:
        return InputError(f"{source}: {problems[0]}")
    lines = format_list(problems, separator="\n  ")
    return InputError(f"{source} has {len(problems)} problems:\n  {lines}")
