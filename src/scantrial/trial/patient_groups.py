"""Grouping patients by a column of the cohort, such as site, sex or age."""

from collections.abc import Collection

import numpy as np

from scantrial.base.errors import InputError, suggest
from scantrial.base.tables import column_name
from scantrial.data.cohort import Cohort
from scantrial.models.targets.settings import comparable

Groups = dict[str, list[str]]  # the patients under each value's name
NOT_STATED = "not stated"
MAX_GROUPS = 30
_MAX_CODES = 6  # A column of numbers with more values than this is a quantity.


def read_patient_values(cohort: Cohort, column: str) -> dict[str, list[float | str]]:
    """Return the values that each patient's scans state in a patient-level column."""
    column = column_name(column)
    choices = [name for name, target in cohort.targets.items() if target.level == "patient"]
    if column not in choices:
        hint = suggest(column, choices) if choices else "Import it with that column."
        raise InputError(f"the cohort has no column '{column}' with one value for a scan. {hint}")
    values: dict[str, list[float | str]] = {}
    for member in cohort.members:
        if isinstance(value := member.labels.get(column), float | int | str):
            values.setdefault(member.patient, []).append(value)
    return values


def group_by_site(cohort: Cohort, column: str, patients: Collection[str]) -> Groups:
    """Return the patients of each value. Every patient must have one, and only one."""
    values = read_patient_values(cohort, column)
    if missing := sum(patient not in values for patient in patients):
        raise InputError(f"{missing} patients have no '{column}'. Fill it in, and import again.")
    if any(len(set(map(comparable, values[patient]))) > 1 for patient in patients):
        raise InputError(f"'{column}' differs between one patient's scans. Give them one value.")
    return _group_by_value({patient: values[patient][0] for patient in patients}, column)


def group_patients(cohort: Cohort, column: str, patients: Collection[str]) -> Groups:
    """Return subgroups by each patient's first value. A quantity is cut into thirds."""
    values = read_patient_values(cohort, column)
    first = {patient: values[patient][0] for patient in patients if patient in values}
    numbers = {patient: value for patient, value in first.items() if not isinstance(value, str)}
    is_quantity = len(numbers) == len(first) and len(set(numbers.values())) > _MAX_CODES
    groups = _group_by_thirds(numbers) if is_quantity else _group_by_value(first, column)
    if unknown := [patient for patient in patients if patient not in first]:
        groups.setdefault(NOT_STATED, []).extend(unknown)
    return groups


def _group_by_value(values: dict[str, float | str], column: str) -> Groups:
    names: dict[str, str] = {}
    groups: Groups = {}
    for patient, value in sorted(values.items(), key=lambda pair: comparable(pair[1])):
        key = comparable(value)
        name = names.setdefault(key, value if isinstance(value, str) else key)
        groups.setdefault(name, []).append(patient)
    # The values are printed in the report, where a name or an accession number must not be.
    if len(groups) > min(MAX_GROUPS, len(values) / 2):
        raise InputError(
            f"'{column}' has {len(groups)} values among {len(values)} patients, and could identify "
            f"them. Give a column with at most {MAX_GROUPS} values, which patients share."
        )
    return groups


def _group_by_thirds(values: dict[str, float]) -> Groups:
    thirds = np.quantile(list(values.values()), [1 / 3, 2 / 3])
    low, high = (float(f"{cut:.3g}") for cut in thirds)
    names = f"under {low:g}", f"{low:g} to under {high:g}", f"{high:g} or more"
    groups: Groups = {name: [] for name in names}
    for patient, value in values.items():
        groups[names[int(np.searchsorted([low, high], value, side="right"))]].append(patient)
    return {name: members for name, members in groups.items() if members}
