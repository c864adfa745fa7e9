"""An external program: any of the four kinds, behind one way of running it on volumes.

Only a study that the user gives can make a program runnable, through `enable`. A stored model holds
a fingerprint, which finds a program that was enabled in this process and nothing else.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import nn

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import digest, expand_home, strip_folders
from scantrial.external import bundle, functions, networks, outputs
from scantrial.external.command import run_command
from scantrial.external.settings import SOURCES, Activation, ExternalOptions
from scantrial.external.volume import Volume, Voxels

OptionsT = TypeVar("OptionsT", bound=ExternalOptions)
_ENABLED: dict[str, "Program"] = {}


@dataclass(frozen=True)
class Program:
    """A program as a study names it. Nothing is imported or opened until it is first run.

    Attributes:
        folder: the study's, from which its paths start.
        registered: its function, if that came from `register_function`.
    """

    settings: ExternalOptions
    folder: Path
    registered: functions.Function | None = None

    @property
    def name(self) -> str:
        """What reports and messages call it. It holds no folder and no argument."""
        settings = self.settings
        if settings.command:
            scripts = [path.name for path in self._files()]
            return " ".join(dict.fromkeys([Path(settings.command[0].strip("{}")).name, *scripts]))
        return Path(settings.function or settings.onnx or settings.bundle or "").name

    def fingerprint(self) -> str:
        """Return a hash of its table, and of the content of its script, network or weights."""
        checksums = []
        with self._blamed():
            for path in self._files():
                with path.open("rb") as file:
                    checksums.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digest(self.settings.model_dump(mode="json"), checksums)

    def read(self, volumes: Iterable[Volume], activation: Activation | None) -> Iterator[Voxels]:
        """Yield each volume's probabilities or labels (channels, x, y, z).

        Args:
            activation: what turns its output into probabilities. By default, a network's output
                is activated if it can only be logits.
        """
        is_command = self.settings.command is not None
        for output in self._run(volumes, lambda volume: self._read(volume, activation)):
            yield outputs.activate(output, activation) if is_command and activation else output

    def restore(self, volumes: Iterable[Volume]) -> Iterator[Voxels]:
        """Yield the image (channels, x, y, z) that it makes of each volume, in that one's units."""
        return self._run(volumes, self._restore)

    def call(self, *arguments: object) -> Any:
        """Call its function or module with these arguments, as they are."""
        with self._blamed():
            function = self._opened
            return (function.eval() if isinstance(function, nn.Module) else function)(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the program for itself."""
        return Program, (self.settings, self.folder, self.registered)

    def _run(
        self, volumes: Iterable[Volume], run_one: Callable[[Volume], Voxels]
    ) -> Iterator[Voxels]:
        def run_each() -> Iterator[Voxels]:
            for volume in volumes:
                with self._blamed(with_name=False):
                    output = run_one(volume)
                yield output

        command = self.settings.command
        with prefix_errors(self.name):
            for output in run_command(command, self.folder, volumes) if command else run_each():
                if not np.isfinite(output).all():
                    raise InputError("its output holds NaN or infinite values. Correct it.")
                yield output

    def _read(self, volume: Volume, activation: Activation | None) -> Voxels:
        opened = self._opened
        if isinstance(opened, bundle.Bundle):
            _, output, affine = opened(volume)
            if (activation := activation or opened.activation) or outputs.holds_logits(output):
                output = outputs.activate(output, activation)
            has_background = outputs.has_background(output)
            outside = [float(has_background)] + [0.0] * (len(output) - 1)
            return bundle.resample(output, affine, volume.grid, outside)
        output = self._apply(volume, *self._normalisation(volume))
        is_network = isinstance(opened, nn.Module | networks.OnnxNetwork)
        if activation or (is_network and outputs.holds_logits(output)):
            return outputs.activate(output, activation)
        return output

    def _restore(self, volume: Volume) -> Voxels:
        opened = self._opened
        if not isinstance(opened, bundle.Bundle):
            offset, scale = self._normalisation(volume)
            return self._apply(volume, offset, scale) * scale + offset
        image, output, affine = opened(volume)
        return bundle.in_units_of(volume, output, image, affine)

    def _normalisation(self, volume: Volume) -> tuple[Voxels, Voxels]:
        """Return each contrast's offset and scale, (contrasts, 1, 1, 1)."""
        voxels = volume.voxels.reshape(len(volume.voxels), 1, 1, -1).astype(float)
        offset, scale = np.zeros_like(voxels[..., :1]), np.ones_like(voxels[..., :1])
        if self.settings.normalise == "z-score":
            offset, scale = voxels.mean(3, keepdims=True), voxels.std(3, keepdims=True)
        elif self.settings.normalise == "range":
            offset, scale = voxels.min(3, keepdims=True), np.ptp(voxels, 3, keepdims=True)
        return offset.astype(np.float32), np.where(scale > 0, scale, 1).astype(np.float32)

    def _apply(self, volume: Volume, offset: Voxels, scale: Voxels) -> Voxels:
        opened, multiple, grid = self._opened, self.settings.pad_to, volume.grid
        shape = tuple(-(-length // multiple) * multiple for length in grid.shape)
        voxels = networks.pad_to((volume.voxels - offset) / scale, shape)
        if isinstance(opened, networks.OnnxNetwork):
            output = opened(replace(volume, voxels=voxels))
        elif isinstance(opened, nn.Module):
            output = networks.run_module(opened, voxels)
        else:
            output = opened(voxels, grid.affine.copy())
        return networks.crop_to(networks.as_channels(output, shape), grid.shape)

    @cached_property
    def _opened(self) -> Any:
        if self.settings.function:
            return self.registered or functions.import_function(self.settings.function, self.folder)
        return (networks.OnnxNetwork if self.settings.onnx else bundle.Bundle)(self._path)

    @property
    def _path(self) -> Path:
        return self.folder / expand_home(self.settings.onnx or self.settings.bundle or "")

    def _files(self) -> list[Path]:
        settings = self.settings
        if settings.command:  # A later word may name a file that the command writes, such as a log.
            paths = (self.folder / expand_home(word) for word in settings.command[:2])
            # Unlike `Path.is_file`, this also takes a word that is too long to be a path.
            return list(filter(os.path.isfile, paths))
        if settings.function:
            file = None if self.registered else functions.file_of(settings.function, self.folder)
            return [file] if file else []
        return list(bundle.bundle_files(self._path)) if settings.bundle else [self._path]

    @contextmanager
    def _blamed(self, with_name: bool = True) -> Iterator[None]:
        """Turn whatever the user's code raises into an `InputError`."""
        prefix = f"{self.name}: " if with_name else ""
        try:
            yield
        except InputError as error:
            raise InputError(f"{prefix}{error}") from error.__cause__
        except (Exception, SystemExit) as error:
            cause = strip_folders(" ".join(str(error).split()), [self.folder / "any"])[:400]
            is_network = self.settings.onnx or isinstance(vars(self).get("_opened"), nn.Module)
            hint = " If it needs sizes that are a multiple of some number, state that as pad_to."
            raise InputError(
                f"{prefix}it failed with {type(error).__name__}: {cause.rstrip('.')}. Correct the "
                f"program, or its table in the study.{hint if is_network else ''}"
            ) from error


def enable(settings: OptionsT, folder: Path) -> OptionsT:
    """Make the program that a study names runnable in this process.

    Returns:
        The table as runs and models store it, which names nothing that could be executed.
    """
    if not any(getattr(settings, key) for key in SOURCES):
        find_program(settings)
        return settings
    registered = functions.registered_function(settings.function or "")
    program = Program(settings, folder.absolute(), registered)
    fingerprint = program.fingerprint()
    _ENABLED[fingerprint] = program
    stored_keys = {"name": program.name, "fingerprint": fingerprint}
    return settings.model_copy(update=dict.fromkeys(SOURCES) | stored_keys)


def find_program(settings: ExternalOptions) -> Program:
    """Return the enabled program that a stored table stands for."""
    if settings.fingerprint not in _ENABLED:
        raise InputError(
            f"It needs the external program {settings.name!r:.80}, and nothing is run because a "
            "stored model or run names it. Give the study file that names this program, unchanged: "
            "--study STUDY, or scantrial.enable_external(STUDY) in Python."
        )
    return _ENABLED[settings.fingerprint]


def is_command(settings: ExternalOptions) -> bool:
    """Return whether a stored table stands for a command, which is slow to start."""
    return find_program(settings).settings.command is not None


def find_programs(tables: Iterable[ExternalOptions]) -> dict[str, Program]:
    """Return programs by fingerprint, for `adopt_programs` in a run's other processes."""
    return {str(settings.fingerprint): find_program(settings) for settings in tables}


def adopt_programs(programs: Mapping[str, Program]) -> None:
    """Enable a parent process's programs."""
    _ENABLED.update(programs)
