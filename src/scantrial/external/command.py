"""Running a command that reads a folder of NIfTI volumes and writes another."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from scantrial.base.errors import InputError, format_list
from scantrial.base.files import expand_home, strip_folders
from scantrial.data import geometry
from scantrial.data.formats import naming_file_in_errors, nifti
from scantrial.external.settings import INPUT, OUTPUT, PYTHON
from scantrial.external.volume import Grid, Volume, Voxels

_QUOTED_CHARACTERS = 400  # from the end of what a failed command printed


def run_command(
    command: Sequence[str], folder: Path, volumes: Iterable[Volume]
) -> Iterator[Voxels]:
    """Call a command once for all the volumes, and yield each one's output (channels, x, y, z).

    Only one volume is in memory at a time. The files are numbered, and name no patient.

    Args:
        command: its words, which no shell reads.
        folder: the one that it runs in.
    """
    with tempfile.TemporaryDirectory(prefix="scantrial-") as scratch:
        inputs, outputs = Path(scratch, "input"), Path(scratch, "output")
        outputs.mkdir()
        grids = {}
        for number, volume in enumerate(volumes):
            name = f"scan{number:05d}"
            volume.write(inputs, name)
            grids[name] = volume.grid
        if not grids:
            return
        words = [word.replace(INPUT, str(inputs)).replace(OUTPUT, str(outputs)) for word in command]
        try:
            _execute([_expand_word(word) for word in words], folder, Path(scratch, "log"))
            for name, grid in grids.items():
                yield _read_output(_find_output(outputs, name), grid)
        except InputError as error:
            raise InputError(strip_folders(str(error), [outputs / "any"])) from None


def _expand_word(word: str) -> str:
    """Put this Python in place of the word `{python}`, and the home folder in place of `~/`."""
    if word == PYTHON:
        return sys.executable
    return str(expand_home(word)) if word.startswith("~/") else word


def _execute(words: list[str], folder: Path, log: Path) -> None:
    with log.open("wb") as file:
        try:
            status = subprocess.run(
                words, cwd=folder, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            ).returncode
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InputError(
                f"it could not be started ({cause}). Install it, or give its path from the "
                "study's folder."
            ) from None
    if status:
        lines = log.read_text(errors="replace").strip().splitlines()
        last_line = lines[-1][-_QUOTED_CHARACTERS:] if lines else ""
        raise InputError(
            f"it ended with status {status}, and last printed {last_line!r}. Run it by hand on a "
            "folder of NIfTI files to see more."
        )


def _find_output(outputs: Path, name: str) -> Path:
    """Return the file with the input's name, from which nnU-Net drops the channel's number."""
    for stem in (f"{name}_0000", name):
        for suffix in (".nii.gz", ".nii"):
            if (path := outputs / f"{stem}{suffix}").is_file():
                return path
    written = format_list(sorted(path.name for path in outputs.iterdir()), 3) or "nothing"
    raise InputError(
        f"it wrote no {name}_0000.nii.gz or {name}.nii.gz, but {written}. For each input, it must "
        f"write a file of the same name into {OUTPUT}."
    )


def _read_output(path: Path, grid: Grid) -> Voxels:
    with naming_file_in_errors(path):
        volume = nifti.read_image(path, {})
        shape = volume.voxels.shape[:3]
        output_grid = geometry.Grid(volume.affine, shape)
        if not geometry.lie_on_one_grid(output_grid, geometry.Grid(grid.affine, grid.shape)):
            raise InputError(
                f"its {shape} voxels do not lie where the {grid.shape} of its input do. "
                "Resample it onto its input."
            )
        channels_last = volume.voxels.reshape(*shape, -1)
        voxels, _ = geometry.reorient_like(channels_last, volume.affine, grid.affine)
        return np.moveaxis(voxels, -1, 0).astype(np.float32)
