"""A user's own table: a row for each patient or, with a `slice` column, for each slice."""

from pathlib import Path

from scantrial.base.errors import raise_problems
from scantrial.base.tables import PATIENT, folded, read_table
from scantrial.data.entries import IDENTIFYING, Entry, Listing, SliceLabels
from scantrial.data.formats import stem_of


def add_labels(path: Path, listing: Listing) -> int:
    table = read_table(path, {"patient": [*PATIENT, "file", "image"]})
    names = [name for name in table.cells if name not in {"slice", "scan", *IDENTIFYING}]
    by_slice, entries = "slice" in table, listing.entries
    taken = {name for entry in entries for name in (*entry.values, *entry.slice_labels)}
    problems = [f"the cohort already has '{n}'. Rename the column." for n in names if n in taken]
    raise_problems(path, problems)
    scans: dict[str, list[Entry]] = {}
    files: dict[str, list[Entry]] = {}
    for entry in entries:
        scans.setdefault(folded(entry.patient), []).append(entry)
        files.setdefault(folded(entry.name), []).append(entry)
    unpadded = {folded(entry.patient).lstrip("0"): entry.patient for entry in entries}
    slices = table.indices("slice").tolist() if by_slice else []
    visits = table.indices("scan").tolist() if "scan" in table else []
    columns = {name: table.values(name) for name in names}

    absent: dict[str, int] = {}
    labelled = set()
    for index, (row, key) in enumerate(table.cells["patient"].items()):
        of_file = files.get(folded(stem_of(Path(key))), []) if key and not visits else []
        own = of_file if len(of_file) == 1 else scans.get(folded(key), [])
        if not own:
            if near := unpadded.get(folded(key).lstrip("0")):
                problems.append(f"row {row}: '{key}' is '{near}' elsewhere. Match the zeros.")
            absent.setdefault(key, row)
            continue
        if (visits[index] >= len(own)) if visits else (by_slice and len(own) > 1):
            problems.append(
                f"row {row}: this patient has {len(own)} scans. "
                "Say which in a 'scan' column, counting from 0 in the cohort's order."
            )
            continue
        for entry in [own[visits[index]]] if visits else own:
            labelled.add(id(entry))
            for name, column in columns.items():
                if by_slice:
                    labels = entry.slice_labels.setdefault(name, SliceLabels())
                    kept = labels.values.setdefault(slices[index], column[index])
                    labels.origin[slices[index]] = f"{path.name}, row {row},"
                else:
                    kept = entry.values.setdefault(name, column[index])
                if kept != column[index]:
                    what = "slice" if by_slice else "patient"
                    problems.append(f"row {row} gives a {what} a second '{name}'. Keep one.")
    raise_problems(path, list(dict.fromkeys(problems)))
    for row in absent.values() if labelled else []:
        listing.skip(f"{path.name}, row {row}", "no scan has this ID, so its labels are unused.")
    for entry in entries if by_slice and labelled else []:
        entry.slice_labels = {name: SliceLabels() for name in names} | entry.slice_labels
    return len(labelled)
