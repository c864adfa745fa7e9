"""Keeping a program's outputs, so that a command that is slow to start reads many scans at once."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from scantrial.external.volume import Volume, Voxels

Run = Callable[[Iterable[Volume]], Iterator[Voxels]]


class OutputCache:
    """A program's outputs by the content of their inputs: those prefetched, and the latest.

    Args:
        run: yields the output for each of some volumes.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._latest: dict[str, Voxels] = {}
        self._folder: Path | None = None

    @contextmanager
    def prefetching(self, volumes: Iterable[Volume]) -> Iterator[None]:
        """Run the program once on all of these, and hold the outputs on disk during the block."""
        keys: dict[str, None] = {}

        def distinct_volumes() -> Iterator[Volume]:
            for volume in volumes:
                if (key := _key(volume)) not in keys:
                    keys[key] = None
                    yield volume

        with tempfile.TemporaryDirectory(prefix="scantrial-") as scratch:
            for number, output in enumerate(self._run(distinct_volumes())):
                np.save(Path(scratch, f"{list(keys)[number]}.npy"), output)
            self._folder = Path(scratch)
            try:
                yield
            finally:
                self._folder = None

    def outputs(self, volumes: Sequence[Volume]) -> list[Voxels]:
        """Return each volume's output. The program runs on those that it has not just read."""
        keys = [_key(volume) for volume in volumes]
        known = {key: output for key in keys if (output := self._find(key)) is not None}
        missing = {key: volumes[place] for place, key in enumerate(keys) if key not in known}
        if missing:
            known |= dict(zip(missing, self._run(missing.values()), strict=True))
        self._latest = known
        return [known[key] for key in keys]

    def _find(self, key: str) -> Voxels | None:
        if self._folder and (path := self._folder / f"{key}.npy").exists():
            return np.load(path)
        return self._latest.get(key)


def _key(volume: Volume) -> str:
    content = hashlib.sha256(volume.voxels.data)
    content.update(f"{volume.voxels.shape} {volume.grid.affine.tolist()}".encode())
    return content.hexdigest()
