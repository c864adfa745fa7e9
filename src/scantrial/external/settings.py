"""The table that names an external reader or reconstruction."""

import operator
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from scantrial.base.settings import Settings

SOURCES = ("command", "function", "onnx", "bundle")
INPUT, OUTPUT, PYTHON = "{input}", "{output}", "{python}"
Activation = Literal["sigmoid", "softmax"]


class ExternalOptions(Settings):
    """A frozen program of the user's. Give one of `command`, `function`, `onnx` and `bundle`.

    Runs and models store this table without those four keys. In their place are a `name` to show
    and a `fingerprint`, so nothing that is stored can be executed. A model also has its
    `behaviour`, which is a hash of what it made of one scan.

    Attributes:
        kind: a frozen program of your own. Give one of `command`, `function`, `onnx` and `bundle`.
        command: the words of a command, in which `{input}` and `{output}` are folders of NIfTI
            files.
        function: a Python function or module, as "FILE.py:NAME", "MODULE:NAME" or a registered
            name.
        onnx: an ONNX file.
        bundle: a MONAI bundle's folder.
        normalise: how each contrast is scaled first, for a function or an ONNX file that expects
            it.
        pad_to: each axis is padded to a multiple of this, as a U-Net may need.
    """

    kind: Literal["external"]
    command: tuple[str, ...] | None = Field(None, exclude_if=operator.not_)
    function: str | None = Field(None, min_length=1, exclude_if=operator.not_)
    onnx: str | None = Field(None, min_length=1, exclude_if=operator.not_)
    bundle: str | None = Field(None, min_length=1, exclude_if=operator.not_)
    normalise: Literal["z-score", "range"] | None = None
    pad_to: int = Field(1, ge=1, le=256)
    name: SkipJsonSchema[str | None] = None
    fingerprint: SkipJsonSchema[str | None] = None
    behaviour: SkipJsonSchema[str | None] = Field(None, exclude_if=operator.not_)

    @field_validator("command", mode="before")
    @classmethod
    def _is_a_list(cls, command: object) -> object:
        if isinstance(command, str):
            raise ValueError(
                "no shell reads it, so give each word apart, as in "
                f'["segment", "-i", "{INPUT}", "-o", "{OUTPUT}"].'
            )
        return command

    @model_validator(mode="after")
    def _names_one_program(self) -> Self:
        source_count = sum(getattr(self, key) is not None for key in SOURCES)
        if source_count > 1 or not (source_count or self.fingerprint):
            raise ValueError("give exactly one of command, function, onnx and bundle.")
        for folder in (INPUT, OUTPUT) if self.command is not None else ():
            if not any(folder in word for word in self.command or ()):
                raise ValueError(f"command: put {folder} where the program takes that folder.")
        if (self.command or self.bundle) and (self.normalise or self.pad_to > 1):
            raise ValueError(
                "a command or a bundle prepares its own input. Leave out normalise and pad_to."
            )
        return self
