"""`python -m docs.reference > docs/study-reference.md` writes the page from the code.

A key's values and default come from the study's schema, and its meaning from the `Attributes` in
its class's docstring.
"""

import inspect
import json
import re

from scantrial import Study
from scantrial.base.settings import Settings

SCHEMA = Study.model_json_schema()
TABLES = SCHEMA["$defs"] | {"Study": SCHEMA}
BOUNDS = {
    "minimum": "from",
    "exclusiveMinimum": "over",
    "maximum": "to",
    "exclusiveMaximum": "under",
}
TYPES = {"string": "text", "boolean": "true or false"}
# The page that explains each table, by the key that holds it.
PAGES = {
    "targets": "studies.md#targets",
    "endpoint": "statistics.md#as-the-endpoint",
    "arms": "studies.md#arms",
    "coils": "studies.md#arms",
    "sampling": "studies.md#samplings",
    "learn": "trajectories.md",
    "reconstruction": "reconstruction.md",
    "reader": "readers.md",
    "pretraining": "cardiac.md#readers",
    "insertion": "inserted-lesions.md",
    "training": "readers.md#training",
    "scanner": "scanners.md",
    "tissues": "sequences.md#contrast",
    "sequence": "protocols.md",
    "protocol": "protocols.md",
    "safety": "protocols.md#safety",
    "source": "sequences.md#contrast",
    "search": "shortest-scan.md",
    "sweep": "shortest-scan.md#how-cheap",
    "frontier": "shortest-scan.md#one-design-at-several-budgets",
    "imperfections": "sequences.md#imperfections",
}
HEAD = """# Study file reference

This page has every key of a study, a protocol and a scanner, and is generated from the code. A
table with a `kind` may be written as that word alone. A preset such as `varnet-small` brings its
own defaults, and a run's `results.json` has every value as it was used. Paths start from the
study's folder.
"""


def list_classes(base=Settings):
    for subclass in base.__subclasses__():
        yield subclass
        yield from list_classes(subclass)


CLASSES = {one.__name__: one for one in list_classes()}


def describe_keys(name):
    """Each key's meaning, from the nearest class that documents it."""
    meanings = {}
    for owner in reversed(CLASSES[name].__mro__):
        docstring = inspect.cleandoc(owner.__doc__ or "") if issubclass(owner, Settings) else ""
        section = docstring.partition("Attributes:\n")[2].partition("\n\n")[0]
        for entry in re.split(r"\n    (?=\S)", section) if section else []:
            keys, _, text = " ".join(entry.split()).partition(": ")
            meanings |= dict.fromkeys(keys.split(", "), text[0].upper() + text[1:])
    return meanings


def list_choices(field):
    return field.get("enum") or ([field["const"]] if "const" in field else [])


def describe_values(field):
    if "$ref" in field or "oneOf" in field:
        return "table"
    if choices := field.get("anyOf"):
        options = [describe_values(choice) for choice in choices if choice.get("type") != "null"]
        return ", or ".join(dict.fromkeys(options))
    if named := list_choices(field):
        return ", ".join(f"`{name}`" for name in named)
    if places := field.get("prefixItems"):
        return f"list of {len(places)} ({describe_values(places[0])})"
    if field["type"] == "array":
        return f"list ({describe_values(field['items'])})"
    limits = [f"{word} {field[key]:,.10g}" for key, word in BOUNDS.items() if key in field]
    kind = (
        "tables by name" if field["type"] == "object" else TYPES.get(field["type"], field["type"])
    )
    return " ".join([kind, *limits])


def describe_default(table, key):
    if key in table.get("required", []):
        return "required"
    default = table["properties"][key].get("default")
    is_table = isinstance(default, dict) or "{" in json.dumps(default)
    return "" if default in (None, []) or is_table else json.dumps(default)


def list_inner_tables(field):
    """The names of the tables that a field may hold."""
    if isinstance(field, dict) and "$ref" in field:
        return [field["$ref"].split("/")[-1]]
    parts = field.values() if isinstance(field, dict) else field if isinstance(field, list) else []
    return [name for part in parts for name in list_inner_tables(part)]


def format_section(names, section_of):
    """One table for all the kinds of a key. Kinds that agree on a key share its row."""
    kinds_by_row = {}
    for name in names:
        table, meanings = TABLES[name], describe_keys(name)
        kinds = list_choices(table["properties"].get("kind", {}))
        # Keys that are explained together stand in one row.
        for meaning in dict.fromkeys(meanings[key] for key in table["properties"]):
            fields = {
                key: field for key, field in table["properties"].items() if meanings[key] == meaning
            }
            labels = ", ".join(format_key(key, field, section_of) for key, field in fields.items())
            values = "; ".join(dict.fromkeys(map(describe_values, fields.values())))
            defaults = [describe_default(table, key) for key in fields]
            default = "; ".join(one or "none" for one in defaults) if any(defaults) else ""
            kinds_by_row.setdefault((labels, meaning, values, default), []).extend(kinds)
    rows = [["Key", "Meaning", "Values", "Default"], ["---"] * 4]
    for row in sorted(kinds_by_row, key=lambda row: row[0] != "`kind`"):
        labels, meaning, *rest = row
        if len(names) > 1 and labels != "`kind`" and kinds_by_row[row]:
            kinds = ", ".join(f"`{kind}`" for kind in dict.fromkeys(kinds_by_row[row]))
            meaning += f" *For {kinds}.*"
        rows.append([labels, meaning, *rest])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def format_key(key, field, section_of):
    inner = list_inner_tables(field)
    return f"[`{key}`](#{section_of[inner[-1]]})" if inner else f"`{key}`"


def page():
    # Each key that holds tables gets a section, with every kind of table that it may hold anywhere.
    sections, section_of, queue = {"study": ["Study"]}, {"Study": "study"}, ["Study"]
    links = {"study": "studies.md"}
    for name in queue:
        for key, field in TABLES[name]["properties"].items():
            for inner in list_inner_tables(field):
                if inner not in section_of:
                    section_of[inner] = key
                    sections.setdefault(key, []).append(inner)
                    links.setdefault(key, PAGES.get(key, links[section_of[name]]))
                    queue.append(inner)
    parts = [
        f"## `{key}`\n\n[More on these]({links[key]})\n\n{format_section(names, section_of)}"
        for key, names in sections.items()
    ]
    return "\n".join([HEAD, *parts])


if __name__ == "__main__":
    print(page(), end="")
