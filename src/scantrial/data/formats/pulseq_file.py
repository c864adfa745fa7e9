"""The tables of a Pulseq file, of format 1.2 to 1.5.

pypulseq's reader is not used. It decodes every block of a file older than 1.5, which takes minutes
for a long scan, and it refuses rotations and any label that it does not know.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError

Floats = NDArray[np.float64]
_MAX_BYTES = 500_000_000
_MAX_SHAPE_SAMPLES = 20_000_000
_HEADING = re.compile(r"^(?:\[(\w+)\]|extension +(\w+) +(\d+))[ \t]*$", re.MULTILINE)
# The columns after an event's ID, by the minor version that introduced them. Times are in us,
# but for an ADC's dwell, which is in ns.
_COLUMNS = {
    "RF": {
        2: "amplitude magnitude_id phase_id delay frequency phase",
        4: "amplitude magnitude_id phase_id time_id delay frequency phase",
        5: "amplitude magnitude_id phase_id time_id centre delay frequency_ppm phase_ppm "
        "frequency phase use",
    },
    "GRADIENTS": {
        2: "amplitude shape_id delay",
        4: "amplitude shape_id time_id delay",
        5: "amplitude first last shape_id time_id delay",
    },
    "TRAP": {2: "amplitude rise flat fall delay"},
    "ADC": {2: "samples dwell delay"},
}


class PulseqFile:
    """A file's sections, each parsed when it is asked for.

    Attributes:
        definitions: the words of each definition.
        extension_ids: by name, the number under which blocks refer to each kind of extension.
    """

    def __init__(self, path: Path) -> None:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError("it is over the limit of 500 MB for a sequence.")
        text = re.sub(r"#.*", "", path.read_text(encoding="latin-1"))
        pieces = _HEADING.split(text)[1:]
        self._sections: dict[str, str] = {}
        self.extension_ids: dict[str, int] = {}
        for start in range(0, len(pieces), 4):
            section, extension, number, body = pieces[start : start + 4]
            self._sections[section or f"extension {extension}"] = body
            if extension:
                self.extension_ids[extension] = int(number)
        version = {row[0]: row[-1] for row in self.rows("VERSION")}
        if not version or "BLOCKS" not in self._sections:
            raise InputError("it is not a Pulseq text file. Give the .seq file that was played.")
        self._minor = int(version["minor"])
        if version["major"] != "1" or not 2 <= self._minor <= 5:
            raise InputError(
                f"its format is Pulseq {version['major']:.4}.{self._minor}, and 1.2 to 1.5 can be "
                "read. Write it in one of those."
            )
        self.definitions = {row[0]: row[1:] for row in self.rows("DEFINITIONS")}
        self._packed_shapes = {}
        for shape in self._sections.get("SHAPES", "").split("shape_id")[1:]:
            number, _, count, values = shape.split(maxsplit=3)
            self._packed_shapes[int(number)] = int(count), values
        self._shapes: dict[int, Floats] = {}

    def rows(self, section: str) -> Iterator[list[str]]:
        """Yield the words of each line of a section, such as "RF" or "extension LABELSET"."""
        return filter(None, map(str.split, self._sections.get(section, "").splitlines()))

    def numbers(self, name: str) -> list[float]:
        """Return a definition's numbers, of which there are none if it is missing."""
        return [float(word) for word in self.definitions.get(name, [])]

    def events(self, section: str) -> dict[int, dict[str, str]]:
        """Return, by ID, the named columns of "RF", "GRADIENTS", "TRAP" or "ADC"."""
        layouts = _COLUMNS[section]
        names = layouts[max(minor for minor in layouts if minor <= self._minor)].split()
        return {int(row[0]): dict(zip(names, row[1:], strict=False)) for row in self.rows(section)}

    def blocks(self) -> NDArray[np.int64]:
        """Return (blocks, 6) the IDs of each one's RF, x, y and z gradients, ADC and extensions."""
        columns = 8 if self._minor > 2 else 7  # format 1.2 has no extensions
        table = np.array(self._sections["BLOCKS"].split(), np.int64).reshape(-1, columns)
        return np.pad(table[:, 2:], [(0, 0), (0, 8 - columns)])

    def shape(self, number: int) -> Floats:
        """Return a shape's samples."""
        if number not in self._shapes:
            count, words = self._packed_shapes[number]
            values = np.array(words.split(), float)
            is_packed = len(values) != count or self._minor < 4
            self._shapes[number] = _unpack(values.tolist(), count) if is_packed else values
        return self._shapes[number]


def _unpack(packed: list[float], count: int) -> Floats:
    """Decode a shape's derivative, in which a repeated value is followed by its further repeats."""
    steps, repeats, index = [], [], 0
    while index < len(packed):
        is_run = index + 2 < len(packed) and packed[index] == packed[index + 1]
        steps.append(packed[index])
        repeats.append(int(packed[index + 2]) + 2 if is_run else 1)
        index += 3 if is_run else 1
    if sum(repeats) != count or count > _MAX_SHAPE_SAMPLES:
        raise InputError("one of its shapes is cut short or damaged. Copy it again.")
    return np.cumsum(np.repeat(steps, repeats))
