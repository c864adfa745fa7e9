"""Validated settings, with errors that name the key and the likely fix."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from scantrial.base.errors import InputError, join_problems, suggest

_PATH_KEYS = ("preset", "weights", "file", "site_file", "protocol", "shapes")


class Settings(BaseModel):
    """A table of a study file. Keys may be typed in any letter case, with `-` for `_`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        table = normalise_keys(table)
        for key in table:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest(key, cls.model_fields)}")
        return table


def normalise_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Return the table with its keys in lower case, and with `_` for `-`."""
    normalised = {_normalise_key(key): value for key, value in table.items()}
    if len(normalised) < len(table):
        raise ValueError("a key is given twice, in two spellings. Keep one.")
    return normalised


def expand_kind(value: Any) -> Any:
    """Let `"full"` stand for `{ kind = "full" }`, in any letter case."""
    table = {"kind": value} if isinstance(value, str) else value
    if isinstance(table, dict):
        table = normalise_keys(table)
        if isinstance(table.get("kind"), str):
            table["kind"] = table["kind"].strip().lower()
    return table


def _parse_fraction(value: Any) -> Any:
    """Read "8%" as 0.08, and refuse a bare 8, which was probably meant as a percentage."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    if isinstance(value, int | float) and 1 < value <= 100:
        raise ValueError(f"this is a fraction. For {value:g}%, write {value / 100:g}.")
    return value


Fraction = Annotated[float, BeforeValidator(_parse_fraction), Field(ge=0, le=1)]
SettingsT = TypeVar("SettingsT", bound=Settings)


def validate_settings(
    settings_type: type[SettingsT], table: dict[str, Any], source: object
) -> SettingsT:
    """Return a table as validated settings, or raise all its mistakes, naming `source`."""
    try:
        return settings_type.model_validate(table)
    except ValidationError as error:
        raise explain_mistakes(error, table, source) from None


def explain_mistakes(error: ValidationError, table: dict[str, Any], source: object) -> InputError:
    """Return all of a table's mistakes as one error, in the words of whoever typed it."""
    return join_problems(source, [_explain(detail, table) for detail in error.errors()])


def without_absolute_paths(settings: SettingsT) -> SettingsT:
    """Return the settings with each absolute path cut to its file's name, fit to be shared."""

    def strip(key: str, value: Any) -> Any:
        if isinstance(value, Settings):
            return without_absolute_paths(value)
        if isinstance(value, dict):
            return {name: strip("", item) for name, item in value.items()}
        if isinstance(value, tuple):
            return tuple(strip(key, item) for item in value)
        is_path = key in _PATH_KEYS and isinstance(value, str)
        return Path(value).name if is_path and Path(value).is_absolute() else value

    stripped = {key: strip(key, value) for key, value in settings}
    changed = {key: value for key, value in stripped.items() if value != getattr(settings, key)}
    return settings.model_copy(update=changed)


def _explain(error: ErrorDetails, table: Any) -> str:
    """Word one of pydantic's errors for the user who typed `table`."""
    context = error.get("ctx", {})
    match error["type"]:
        case "value_error":
            cause = str(context["error"])
        case "missing":
            cause = "this key is required. Add it."
        case "union_tag_not_found":
            cause = "say which kind this is, with the key 'kind'."
        case "union_tag_invalid":
            kinds = context["expected_tags"].replace("'", "").split(", ")
            cause = f"unknown kind '{context['tag']}'. {suggest(context['tag'], kinds)}"
        case "tuple_type" | "list_type":
            cause = f"should be a list in square brackets, not {error['input']!r:.60}."
        case _:
            cause = f"{error['msg'].replace('Input should', 'should')}, not {error['input']!r:.60}."
    key = ".".join(_typed_keys(error, table))
    return f"{key}: {cause}" if key else cause


def _typed_keys(error: ErrorDetails, table: Any) -> list[str]:
    """Return the keys that lead to an error, without the union tags that pydantic inserts."""
    keys = []
    for part in error["loc"]:
        if isinstance(table, dict):
            table = {_normalise_key(key): value for key, value in table.items()}
        if isinstance(table, dict) and _normalise_key(str(part)) in table:
            table = table[_normalise_key(str(part))]
        elif isinstance(table, list) and isinstance(part, int) and part < len(table):
            table = table[part]
        elif error["type"] != "missing" or part != error["loc"][-1]:
            continue
        keys.append(str(part))
    return keys


def _normalise_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")
