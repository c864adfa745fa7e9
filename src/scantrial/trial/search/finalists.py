"""The arms that a `[search]` or a `[sweep]` adds to a study, in their order of testing.

Each is planned as its baseline: the reference's protocol on its scanner. Every fit then puts the
best candidate for its own training and validation patients in that protocol's place.
"""

from collections.abc import Iterator
from typing import NamedTuple

from scantrial.base.errors import InputError
from scantrial.models.card import ModelCard
from scantrial.models.readers.dense import DenseSettings
from scantrial.protocol.coils import CoilArray
from scantrial.protocol.sampling import Full
from scantrial.protocol.scanner import Scanner, format_field
from scantrial.report.results import BY_TIME
from scantrial.trial.arm import Arm
from scantrial.trial.search.settings import (
    STOCK_FAMILIES,
    SWEEP_AXES,
    SearchOptions,
    SearchSettings,
    SearchSpace,
    SweepAxis,
    SweepSettings,
)
from scantrial.trial.setup import PARALLEL_IMAGING_COILS
from scantrial.trial.study import Study

_DEFAULT_SPEED_UPS = (2, 5, 9)
_NAMES = {
    "gradient_mt_m": "gradient-{:g}mT",
    "slew_t_m_s": "slew-{:g}",
    "coils": "coils-{:g}",
    "pixel_mm": "pixel-{:g}mm",
}


class Finalist(NamedTuple):
    """An arm whose protocol is searched for.

    Attributes:
        order: the label of its order of testing, which is `BY_TIME` or a sweep's axis.
        value: its budget in seconds, or its value of that axis.
        spaces: it gets the best candidate of any. The stock families and spirals are ranked apart.
        learns: whether its mask or trajectory is then learned.
    """

    name: str
    order: str
    value: float
    baseline: Arm
    spaces: tuple[SearchSpace, ...]
    learns: bool = False

    @property
    def is_stock(self) -> bool:
        """Whether a stock scanner can run whatever it turns out to be."""
        families = {family for space in self.spaces for family in space.families}
        return families <= set(STOCK_FAMILIES) and not self.learns


def list_finalists(study: Study, reference_s: float) -> Iterator[Finalist]:
    """Yield a study's finalists, given the reference's scan time."""
    if study.search:
        yield from _by_time(study, study.search, reference_s)
    if study.sweep:
        for axis in SWEEP_AXES:
            for value in study.sweep.strongest_first(axis):
                yield _by_scanner(study, study.sweep, axis, value, reference_s)


def _by_time(study: Study, search: SearchSettings, reference_s: float) -> Iterator[Finalist]:
    """A custom sequence may be a stock one too, so at each budget it is the likelier to pass."""
    defaults = (float(f"{reference_s / speed_up:.2g}") for speed_up in _DEFAULT_SPEED_UPS)
    baseline = _baseline(study, search, {})
    for seconds in sorted(set(search.seconds or defaults), reverse=True):
        spaces = _spaces(search, seconds)
        custom = Finalist(f"custom-{seconds:g}s", BY_TIME, seconds, baseline, spaces, search.learn)
        if not custom.is_stock:
            yield custom
        if stock := tuple(space for space in spaces if space.families[0] in STOCK_FAMILIES):
            yield Finalist(f"stock-{seconds:g}s", BY_TIME, seconds, baseline, stock)


def _by_scanner(
    study: Study, sweep: SweepSettings, axis: SweepAxis, value: float, reference_s: float
) -> Finalist:
    baseline = _baseline(study, sweep, {axis: value} if axis in Scanner.model_fields else {})
    if axis == "coils":
        usual = study.arms[study.reference].coils or study.coils
        if not (usual and usual.kind == "simulated"):
            raise InputError(
                "coils: an array's SNR is relative to the reference's, so state that one, as in "
                'coils = { kind = "simulated", count = 16 }.'
            )
        coils = CoilArray(kind="simulated", count=int(value), layout=usual.layout)
        baseline = baseline.model_copy(update={"coils": coils})
    name = f"field-{format_field(value, '')}" if axis == "field_t" else _NAMES[axis].format(value)
    spaces = _spaces(sweep, sweep.seconds or reference_s, value if axis == "pixel_mm" else None)
    return Finalist(name, axis, value, baseline, spaces)


def _spaces(
    options: SearchOptions, seconds: float, pixel_mm: float | None = None
) -> tuple[SearchSpace, ...]:
    stock = tuple(family for family in STOCK_FAMILIES if family in options.families)
    custom = tuple({*options.families} - {*STOCK_FAMILIES})
    return tuple(
        SearchSpace(seconds=seconds, families=families, pixel_mm=pixel_mm)
        for families in (stock, custom)
        if families
    )


def _baseline(study: Study, options: SearchOptions, changes: dict[str, float]) -> Arm:
    """Return the reference on the scanner to search. Another preset brings its own sequence."""
    reference = study.arms[study.reference]
    stated = options.scanner.model_dump(exclude_unset=True) if options.scanner else {}
    keys: dict[str, object] = {
        "sampling": Full(kind="full"),
        "coils": reference.coils or study.coils or PARALLEL_IMAGING_COILS,
        "reconstruction": None,
    }
    if "preset" in stated:
        keys |= {"protocol": None, "sequence": None}
    elif reference.scanner:
        stated = reference.scanner.model_dump(exclude_unset=True) | stated
    scanner = Scanner.model_validate(stated | changes) if stated or changes else None
    return reference.model_copy(update=keys | {"scanner": scanner})


def check_searchable(card: ModelCard, shares_reader: bool) -> None:
    """Refuse a baseline whose variants could not be ranked, or would cost nothing."""
    if not (isinstance(card.reader, DenseSettings) and shares_reader):
        raise InputError(
            "it ranks protocols with the shared dense reader, which needs a target with masks or "
            "boxes. Leave out the keys that ask for another reader, or add an [insertion]."
        )
    if not card.protocol.signal_model:
        raise InputError(
            "it varies the reference's sequence, which must be of one contrast and frame. Give "
            'the reference a protocol file or a DICOM series, or a scanner such as "3T".'
        )
    if card.protocol.scanner.empirical:
        raise InputError(
            "the scanner's noise was fitted to images, and does not follow a protocol's settings. "
            "Give it an snr or a field_t in place of `empirical`."
        )
