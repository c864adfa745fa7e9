"""A protocol card: what a radiographer types into a stock scanner, and what the scan then gives."""

import numpy as np
from pydantic import BaseModel

from scantrial.physics.constants import RASTER_S
from scantrial.protocol import masks
from scantrial.protocol.card_wording import format_card
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.safety import head_sar_w_kg
from scantrial.protocol.sampling import MAX_GRAPPA
from scantrial.protocol.signal_model import DEFAULT_FIELD_T
from scantrial.protocol.tissues import TISSUES
from scantrial.protocol.train_design import peak_stimulation_percent


class TissueSignal(BaseModel):
    """A tissue's properties, and the size of its signal at the centre of k-space in a middle slice.

    A signal of 1 is that of an ideal 90 degree pulse on fully relaxed tissue of density 1.
    """

    density: float
    t1_ms: float
    t2_ms: float
    shift_ppm: float
    signal: float


class ConsoleSampling(BaseModel):
    """A sampling in a console's terms.

    Attributes:
        sampling: "regular" if a stock scanner can measure it. Any other needs the Pulseq file.
        acceleration: the step between lines, or for an irregular mask the mean of that.
    """

    sampling: str
    acceleration: float = 1
    reference_lines: int | None = None
    phase_resolution: float = 1
    partial_fourier: float = 1


class ProtocolCard(ConsoleSampling):
    """All of a protocol's settings, as they are played. docs/protocols.md explains each.

    Attributes:
        fov_mm: along the readout, and along the phase encoding.
        readouts: the lines or shots of one slice.
        simulates_contrast: false for a model whose study stated no sequence.
    """

    name: str
    scan_time_s: float
    field_t: float
    kind: str
    tr_ms: float
    te_ms: float
    ti_ms: float | None
    flip_deg: float
    refocusing_deg: float | None
    echo_train: int
    echo_spacing_ms: float | None
    bandwidth_hz: float
    fat_saturation: bool
    averages: int
    passes: int
    dummy_shots: int
    fov_mm: tuple[float, float]
    base_resolution: int
    phase_direction: str | None
    slab: bool
    slices: int
    slice_mm: float
    gap_mm: float
    readouts: int
    pns_percent: float
    b1_rms_ut: float
    sar_w_kg: float
    simulates_contrast: bool
    tissues: dict[str, TissueSignal]

    def __repr__(self) -> str:
        return format_card(self)

    __str__ = __repr__


def make_card(protocol: Protocol, name: str, simulates_contrast: bool = True) -> ProtocolCard:
    """Describe a protocol. Of several contrasts or frames, only the time is that of all."""
    sequence, schedule, timing = protocol.sequence, protocol.schedule(), protocol.timing()
    trains, field_t = schedule.trains, protocol.field_t or DEFAULT_FIELD_T
    samples = len(trains.encodings.shots)
    stated = {"ti_ms", "fat_saturation", "averages", "dummy_shots", "phase_direction", "slab"}
    return ProtocolCard(
        **describe_sampling(protocol).model_dump(),
        **sequence.model_dump(include=stated | {"fov_mm", "slices", "slice_mm", "gap_mm"}),
        **timing.model_dump(include={"scan_time_s", "tr_ms", "te_ms", "passes"}),
        name=name,
        field_t=field_t,
        kind=sequence.family,
        flip_deg=sequence.flip,
        refocusing_deg=sequence.refocusing_deg if trains.spin_echoes else None,
        echo_train=trains.echoes,
        echo_spacing_ms=round(trains.spacing * RASTER_S * 1e3, 2) if trains.echoes > 1 else None,
        bandwidth_hz=round(1 / (samples * trains.dwell_s), 1),
        base_resolution=protocol.matrix[0],
        readouts=timing.lines,
        pns_percent=round(peak_stimulation_percent(trains), 1),
        b1_rms_ut=round(schedule.b1_rms_ut, 2),
        sar_w_kg=round(head_sar_w_kg(schedule.b1_rms_ut, field_t), 3),
        simulates_contrast=simulates_contrast,
        tissues={
            tissue: TissueSignal(**properties._asdict(), signal=abs(signal))
            for tissue, properties, signal in zip(
                TISSUES, protocol.tissues, protocol.centre_signals(), strict=True
            )
        },
    )


def describe_sampling(protocol: Protocol) -> ConsoleSampling:
    """Find the console's settings that give a protocol's lines, if any do."""
    if protocol.trajectory:
        return ConsoleSampling(sampling="trajectory")
    lines, width = protocol.masks[0], protocol.matrix[1]
    step = int(np.diff(lines).max(initial=1))
    # An accelerated scan's outermost lines fall short of the width that it covers.
    reach = min(max(-2 * lines[0], 2 * lines[-1] + 1 + step), width)
    span = np.arange(lines[0], lines[-1] + 1)
    is_symmetric = abs(lines[0] + lines[-1]) <= step
    coverage = {
        "phase_resolution": round(reach / width, 3),
        "partial_fourier": 1 if is_symmetric else round((len(span) + step - 1) / reach, 3),
    }
    if not protocol.partitions and step <= MAX_GRAPPA and lines[0] <= 0 <= lines[-1]:
        # Of the counts that give these lines, a console would state the even one.
        for count in [*range(0, len(span) + 1, 2), *range(1, len(span) + 1, 2)]:
            if np.array_equal(masks.regular(span, step, count), lines):
                return ConsoleSampling(
                    sampling="regular", acceleration=step, reference_lines=count or None, **coverage
                )
    acceleration = len(span) * protocol.sequence.partitions / protocol.slab_mask().sum()
    return ConsoleSampling(sampling="mask", acceleration=round(acceleration, 2), **coverage)
