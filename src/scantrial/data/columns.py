"""Choosing the columns of a user's table to store: those that are plainly targets, or asked for.

Tables from a hospital carry names, dates and record numbers under every kind of heading, and a
cohort gets copied about. So a column's values must show that it is a target.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from scantrial.base.errors import format_list
from scantrial.base.tables import Table
from scantrial.data.entries import Listing
from scantrial.data.targets import Value

MAX_CATEGORIES = 20
MAX_CATEGORY_WORDS = 4
_GRADE = re.compile(r".|[-+/]+|\d\+|[IV]+|train(ing)?|val(id|idation)?|test(ing)?", re.IGNORECASE)
_DATE_OR_CONTACT = re.compile(r"@|(\d\D*){5}|\d[/.-]\d+[/.-]\d")
_ENDS_IN_UNIT = re.compile(r"(^|[\W_])(mm[23]?|ml|ul|m?g|ms|days|voxels|pixels|count)\W*$")
# Values alone cannot tell a short record number from an age, or a shared surname from a site.
_HINTS_AT_IDENTIFIER = re.compile(
    r"name|birth|phone|mobile|address|postcode|postal|initials|accession"
    r"|(^|[\W_])(dob|tel|zip|mrn|ssn|date)([\W_]|$)|date\W*$"
    r"|(^|[\W_]|patient|subject|record|hospital)(id|no|nr|number)\W*$|#"
    r"|^(patient|participant|subject|record)$"
)


def read_targets(
    table: Table, other_columns: Collection[str | None], source: Listing
) -> dict[str, list[Value]]:
    """Return the values of each column that is to be stored, and note those that are left out.

    Args:
        table: a manifest or label table, with a column `patient`.
        other_columns: the columns that are not targets, such as `image`.
        source: the import, which says what columns the user asked for and takes the note.
    """
    patients = table.names("patient").tolist()
    targets: dict[str, list[Value]] = {}
    left_out = []
    for name in table.cells:
        if name == "patient" or name in other_columns:
            continue
        source.table_columns.add(name)
        if name in source.keep_columns or _is_plainly_a_target(table, name, patients):
            targets[name] = table.values(name)
        else:
            left_out.append(f"'{name}'{_describe_stray_text(table, name)}")
    if left_out:
        source.notes.append(
            "These columns were not stored, as they are not plainly targets and might identify "
            f"patients: {format_list(left_out, max_items=100)}. To store one, import with "
            "--keep-column NAME (in Python, keep_columns)."
        )
    return targets


def _describe_stray_text(table: Table, name: str) -> str:
    """Return a remark on the first cell of text in a column of numbers, or else nothing."""
    cells = table.cells[name][~table.unknown(name)]
    is_number = cells.str.fullmatch(r"[-+]?[\d.,]+%?").astype(bool)
    if is_number.all() or 2 * is_number.sum() <= len(cells):
        return ""
    return f" (row {is_number.idxmin()} is not a number)"


def _is_plainly_a_target(table: Table, name: str, patients: Sequence[str]) -> bool:
    if _HINTS_AT_IDENTIFIER.search(name):
        return False
    cells = table.cells[name][~table.unknown(name)]
    if cells.str.match(r"0\d{3}|\+\d{2}\D*\d{2}").any():  # written as codes, not as quantities
        return False
    rows = zip(patients, table.values(name), strict=True)
    known = [(patient, value) for patient, value in rows if value is not None]
    numbers = [value for _, value in known if not isinstance(value, str)]
    if not _are_quantities(numbers, name, len(set(patients))):
        return False
    if len(numbers) == len(known):
        return True
    # A name repeats on each of its patient's rows, so a value counts once for each patient, unless
    # it changes from slice to slice.
    by_patient = set(known)
    describes_slices = "slice" in table and len(by_patient) > 1.5 * len(dict(known))
    occurrences = known if describes_slices else by_patient
    return _are_categories(Counter(value for _, value in occurrences))


def _are_quantities(numbers: Sequence[float], name: str, num_patients: int) -> bool:
    """Return whether these are unlike record numbers, phone numbers, postcodes and dates."""
    if not numbers or _ENDS_IN_UNIT.search(name):
        return True
    whole = [abs(number) for number in numbers if number == round(number)]
    are_mostly_long = 2 * sum(number >= 1000 for number in whole) >= len(numbers)
    distinct = set(whole)
    counts_patients = (
        len(distinct) == num_patients >= 10 and max(whole) - min(whole) == num_patients - 1
    )
    return not (are_mostly_long or counts_patients or max(map(abs, numbers)) >= 1e6)


def _are_categories(counts: Counter[float | str]) -> bool:
    """Return whether these are a few short labels that patients share, however small the table."""
    labels = [value if isinstance(value, str) else f"{value:g}" for value in counts]
    if len(labels) > MAX_CATEGORIES:
        return False
    if all(_GRADE.fullmatch(label) for label in labels):
        return True
    if any(len(label.split()) > MAX_CATEGORY_WORDS for label in labels):
        return False
    if any(_DATE_OR_CONTACT.search(label) for label in labels):
        return False
    unshared = sum(count == 1 for count in counts.values())
    return 2 * unshared <= len(labels) and len(labels) > 1
