"""`python -m docs.reference > docs/study-reference.md` writes the page from the study's schema."""

import json

from scantrial import Study

SCHEMA = Study.model_json_schema()
TABLES = SCHEMA["$defs"]
BOUNDS = {
    "minimum": "from",
    "exclusiveMinimum": "over",
    "maximum": "to",
    "exclusiveMaximum": "under",
}
TYPES = {"string": "text", "boolean": "true or false"}
# The page that explains each table, by the key that holds it.
PAGES = {
    "sampling": "studies.md#samplings",
    "learn": "trajectories.md",
    "reconstruction": "reconstruction.md",
    "reader": "readers.md",
    "insertion": "inserted-lesions.md",
    "training": "readers.md#training",
    "scanner": "scanners.md",
    "sequence": "protocols.md",
    "protocol": "protocols.md",
    "geometry": "protocols.md",
    "safety": "protocols.md#safety",
    "source": "sequences.md#contrast",
    "search": "shortest-scan.md",
    "sweep": "shortest-scan.md#how-cheap",
    "frontier": "shortest-scan.md",
    "imperfections": "sequences.md#imperfections",
}
HEAD = """# Study file reference

Every key, with its type, range and default. `docs/reference.py` makes this page from the schema.
A table with a `kind` may be written as that word alone. Where no default stands, the key is off,
or the study works it out; a preset such as `varnet-small` brings its own. A run's `results.json`
has every value as it was used.
"""


def values(field):
    if "$ref" in field or "oneOf" in field:
        return "table"
    if choices := field.get("anyOf"):
        options = [values(choice) for choice in choices if choice.get("type") != "null"]
        return ", or ".join(dict.fromkeys(options))
    if named := field.get("enum") or "const" in field and [field["const"]]:  # noqa: RUF021
        return ", ".join(f"`{name}`" for name in named)
    if places := field.get("prefixItems"):
        return f"list of {len(places)} ({values(places[0])})"
    if field["type"] == "array":
        return f"list ({values(field['items'])})"
    limits = [f"{word} {field[key]:,.10g}" for key, word in BOUNDS.items() if key in field]
    kind = (
        "tables by name" if field["type"] == "object" else TYPES.get(field["type"], field["type"])
    )
    return " ".join([kind, *limits])


def inner(field):
    """The names of the tables that a field may hold."""
    if isinstance(field, dict) and "$ref" in field:
        return [field["$ref"].split("/")[-1]]
    parts = field.values() if isinstance(field, dict) else field if isinstance(field, list) else []
    return [name for part in parts for name in inner(part)]


def rows(table):
    for key, field in table["properties"].items():
        default = field.get("default")
        shown = "" if default in (None, []) or isinstance(default, dict) else json.dumps(default)
        shown = "required" if key in table.get("required", []) else shown
        yield f"| `{key}` | {values(field)} | {shown} |"


def page():
    sections, seen = [HEAD], set()
    queue = [("The study", "studies.md", [SCHEMA])]
    for title, link, tables in queue:
        sections.append(f"## {title}\n\n[What these mean]({link})\n")
        for table in tables:
            sections.append(
                "\n".join(["| Key | Values | Default |", "|---|---|---|", *rows(table), ""])
            )
            for key, field in table["properties"].items():
                if new := [name for name in dict.fromkeys(inner(field)) if name not in seen]:
                    seen.update(new)
                    heading = (
                        f"`{key}`" if table is SCHEMA else f"`{key}`, in {title.split(',')[0]}"
                    )
                    queue.append((heading, PAGES.get(key, link), [TABLES[name] for name in new]))
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
