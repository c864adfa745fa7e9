"""A step: a function and its arguments. Its result is stored under their hash."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, get_type_hints

from pydantic import BaseModel

from scantrial.base.files import Document, digest, unique_scratch_path, write_text
from scantrial.base.version import code_fingerprint
from scantrial.device import best_device, training_precision
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.preparation import PreparedCohort
from scantrial.training.loop import Monitor
from scantrial.trial.subset import Subset

PREPARED_SCANS = "scans"  # in the cache. Whatever is missing there is made again.
_RECORD = "step.json"  # in a step's folder: the hardware that it ran on, and its files' sizes


@dataclass(frozen=True)
class StepContext:
    """What a step's function gets beside its arguments. None of it changes the result."""

    cache: Path
    monitor: Monitor = field(default_factory=Monitor)

    def scans(self, subset: Subset, protocol: Protocol) -> PreparedCohort:
        return PreparedCohort(subset.cohort, protocol, self.cache / PREPARED_SCANS, subset.fading)


class StepDocument(Document):
    """A step's result that is plain data. It is stored and opened as a `Model` is."""

    def save(self, folder: Path) -> None:
        self.write(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.read(folder)


@dataclass(frozen=True, eq=False)
class Step:
    """A call of `function(context, **arguments)`, which returns a `Model` or a `StepDocument`.

    The function can reach nothing but its arguments, so its key cannot miss a dependency. An
    argument that is a `Step`, alone or in a list, is replaced by that step's result.

    Attributes:
        activity: what a progress line calls it.
        work: about how many pixels it trains on, or a third of those that it reads.
        is_distributed: whether several devices can share it.
        network_fingerprint: of a user's network, which an argument names but does not hold.
    """

    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    activity: str
    work: float
    is_distributed: bool = False
    network_fingerprint: str | None = None

    @cached_property
    def key(self) -> str:
        return self._hash_call(self.arguments)

    def content_key(self, cache: Path) -> str:
        """Return a key that rests on the inputs' stored results, and not on how they came about.

        Steps that share it give the same result, as when two searches choose the same protocol.
        """
        return self._hash_call(self.resolve_arguments(lambda step: step._hash_result(cache)))

    def _hash_call(self, arguments: Mapping[str, Any]) -> str:
        call = _describe(partial(self.function, **arguments))
        return digest(code_fingerprint(), call, self.network_fingerprint)

    def _hash_result(self, cache: Path) -> str:
        files = (cache / self.key / name for name in sorted(self.record(cache)["sizes"]))
        return digest([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])

    @property
    def inputs(self) -> list["Step"]:
        steps: list[Step] = []
        self.resolve_arguments(steps.append)
        return steps

    def resolve_arguments(self, result_of: Callable[["Step"], Any]) -> dict[str, Any]:
        """Return the arguments, with what `result_of` gives in place of each step."""

        def resolve(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(resolve, value))
            return result_of(value) if isinstance(value, Step) else value

        return {name: resolve(value) for name, value in self.arguments.items()}

    def with_ancestors(self) -> Iterator["Step"]:
        """Yield every step that this one rests on, each after its inputs, and then this one."""
        for step in self.inputs:
            yield from step.with_ancestors()
        yield self

    def compute(self, context: StepContext) -> Any:
        """Return the result. The results of the inputs must be stored already."""
        arguments = self.resolve_arguments(lambda step: step.load(context.cache))
        return self.function(context, **arguments)

    def store(self, result: Any, cache: Path) -> None:
        """Store the result, whole or not at all."""
        with self._replace_result(cache) as scratch:
            result.save(scratch)
            sizes = {file.name: file.stat().st_size for file in scratch.iterdir()}
            hardware = {"device": best_device().type, "precision": training_precision()}
            write_text(scratch / _RECORD, json.dumps(hardware | {"sizes": sizes}))

    def copy_result(self, twin: "Step", cache: Path) -> None:
        """Store the result of a step that has the same `content_key`."""
        with self._replace_result(cache) as scratch:
            shutil.copytree(cache / twin.key, scratch)

    @contextmanager
    def _replace_result(self, cache: Path) -> Iterator[Path]:
        folder, scratch = cache / self.key, unique_scratch_path(cache / self.key)
        try:
            yield scratch
            # A job that was thought lost may have finished after all.
            if not self.is_stored(cache):
                shutil.rmtree(folder, ignore_errors=True)
                scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        self.checkpoint(cache).unlink(missing_ok=True)

    def is_stored(self, cache: Path) -> bool:
        try:
            sizes = self.record(cache)["sizes"]
            return all((cache / self.key / name).stat().st_size == sizes[name] for name in sizes)
        except (FileNotFoundError, json.JSONDecodeError):
            return False

    def load(self, cache: Path) -> Any:
        return get_type_hints(self.function)["return"].load(cache / self.key)

    def record(self, cache: Path) -> dict[str, Any]:
        """Return the stored `device` and `precision`, which on a cluster are not this machine's."""
        return json.loads((cache / self.key / _RECORD).read_bytes())

    def checkpoint(self, cache: Path) -> Path:
        return cache / f"{self.key}-checkpoint.safetensors"


def _describe(value: Any) -> Any:
    """Return an argument as JSON can hold it. A type that is not foreseen fails in `digest`."""
    match value:
        case Step():
            return value.key
        case _ if hasattr(value, "content_fingerprint"):
            return value.content_fingerprint
        case BaseModel():
            return value.model_dump(mode="json")
        case list():
            return list(map(_describe, value))
        case partial():
            return [value.func.__qualname__, {k: _describe(v) for k, v in value.keywords.items()}]
    return value
