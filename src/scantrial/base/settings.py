"""Validated settings, with errors that name the key and the likely fix."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from scantrial.base.errors import raise_problems, suggest


class Settings(BaseModel):
    """A table of a study file. Keys may be typed in any letter case, with `-` for `_`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        table = plain_keys(given)
        for key in table:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest(key, cls.model_fields)}")
        return table


def plain_keys(table: dict[str, Any]) -> dict[str, Any]:
    """The table with its keys as the settings spell them."""
    plain = {_plain(key): value for key, value in table.items()}
    if len(plain) < len(table):
        raise ValueError("a key is given twice, in two spellings. Keep one.")
    return plain


def with_kind(given: Any) -> Any:
    """Let `"full"` stand for `{ kind = "full" }`, in any letter case."""
    table = {"kind": given} if isinstance(given, str) else given
    if isinstance(table, dict):
        table = plain_keys(table)
        if isinstance(table.get("kind"), str):
            table["kind"] = table["kind"].strip().lower()
    return table


def _as_fraction(given: Any) -> Any:
    if isinstance(given, str) and given.strip().endswith("%"):
        return float(given.strip()[:-1]) / 100
    if isinstance(given, int | float) and 1 < given <= 100:
        raise ValueError(f"this is a fraction. For {given:g}%, write {given / 100:g}.")
    return given


Fraction = Annotated[float, BeforeValidator(_as_fraction), Field(ge=0, le=1)]
SettingsT = TypeVar("SettingsT", bound=Settings)


def validated(kind: type[SettingsT], table: dict[str, Any], source: object) -> SettingsT:
    """Check a table against `kind`; mistakes are reported as found in `source`."""
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        problems = [_explain(detail, table) for detail in error.errors()]
    raise_problems(source, problems)
    raise AssertionError("a ValidationError holds at least one error")


def without_absolute_paths(settings: SettingsT) -> SettingsT:
    """Return the settings with each absolute path cut to its file's name, fit to be shared."""

    def strip(key: str, value: Any) -> Any:
        if isinstance(value, Settings):
            return without_absolute_paths(value)
        if isinstance(value, dict):
            return {name: strip("", item) for name, item in value.items()}
        if isinstance(value, tuple):
            return tuple(strip(key, item) for item in value)
        is_path = key in ("preset", "weights", "file") and isinstance(value, str)
        return Path(value).name if is_path and Path(value).is_absolute() else value

    stripped = {key: strip(key, value) for key, value in settings}
    changed = {key: value for key, value in stripped.items() if value != getattr(settings, key)}
    return settings.model_copy(update=changed)


def _explain(error: ErrorDetails, table: Any) -> str:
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
        case _:
            cause = f"{error['msg'].replace('Input should', 'should')}, not {error['input']!r:.60}."
    key = ".".join(_typed_keys(error, table))
    return f"{key}: {cause}" if key else cause


def _typed_keys(error: ErrorDetails, table: Any) -> list[str]:
    """The error's place, without the kinds that pydantic puts between the user's keys."""
    keys = []
    for part in error["loc"]:
        if isinstance(table, dict):
            table = {_plain(key): value for key, value in table.items()}
        if isinstance(table, dict) and _plain(str(part)) in table:
            table = table[_plain(str(part))]
        elif isinstance(table, list) and isinstance(part, int) and part < len(table):
            table = table[part]
        elif error["type"] != "missing" or part != error["loc"][-1]:
            continue
        keys.append(str(part))
    return keys


def _plain(key: str) -> str:
    return key.strip().lower().replace("-", "_")
