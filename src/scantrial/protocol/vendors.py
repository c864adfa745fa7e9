"""What each vendor's Pulseq interpreter demands of a file.

Siemens' values are those of Pulseq's MATLAB toolbox and its demos (github.com/pulseq/pulseq). GE's
are those of the pge2 interpreter's design rules and checks (github.com/HarmonizedMRI, in
SequenceExamples-GE and PulCeq).
"""

from dataclasses import dataclass
from typing import Literal

VendorName = Literal["siemens", "ge"]


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """One interpreter's rasters, guard times and limits.

    Attributes:
        gradient_raster_s: the step of gradient delays, ramps and samples.
        rf_raster_s: the step of RF delays and samples.
        block_raster_s: the step of block durations.
        dwell_step_s: the step of the ADC's dwell time.
        adc_raster_s: the step of the ADC's delay.
        allows_coarser_rasters: whether a file's rasters may be multiples of these.
        rf_dead_time_s, rf_ringdown_s: the time to switch the transmitter on, and off.
        adc_dead_time_s, adc_ringdown_s: the time to switch the receiver on, and off.
        adc_samples_divisor: what the number of an ADC's samples must be a multiple of.
        max_adc_samples: the most samples in one piece. A longer ADC is split into equal pieces,
            whose length the definition `MaxAdcSegmentLength` states.
        max_adc_segments: the most such pieces.
        needs_trid: whether blocks are played in segments, each begun by a `TRID` label. Guard
            times must lie within a segment, and otherwise within a block.
        segment_overhead_s: the time that the interpreter adds to each such segment.
    """

    name: str
    gradient_raster_s: float
    rf_raster_s: float
    block_raster_s: float
    dwell_step_s: float
    adc_raster_s: float = 1e-6
    allows_coarser_rasters: bool = False
    rf_dead_time_s: float
    rf_ringdown_s: float
    adc_dead_time_s: float
    adc_ringdown_s: float
    adc_samples_divisor: int = 1
    max_adc_samples: int | None = None
    max_adc_segments: int = 1
    needs_trid: bool = False
    segment_overhead_s: float = 0

    def pulseq_options(self) -> dict[str, float]:
        """Return the arguments of `pypulseq.Opts` that follow from the vendor."""
        return {
            "grad_raster_time": self.gradient_raster_s,
            "rf_raster_time": self.rf_raster_s,
            "block_duration_raster": self.block_raster_s,
            "adc_raster_time": self.dwell_step_s,
            "rf_dead_time": self.rf_dead_time_s,
            "rf_ringdown_time": self.rf_ringdown_s,
            "adc_dead_time": self.adc_dead_time_s,
            "adc_samples_divisor": self.adc_samples_divisor,
            "adc_samples_limit": self.max_adc_samples or 0,
        }


VENDORS: dict[VendorName, Vendor] = {
    "siemens": Vendor(
        name="Siemens",
        gradient_raster_s=10e-6,
        rf_raster_s=1e-6,
        block_raster_s=10e-6,
        dwell_step_s=100e-9,
        rf_dead_time_s=100e-6,
        rf_ringdown_s=20e-6,
        adc_dead_time_s=10e-6,
        adc_ringdown_s=10e-6,
        adc_samples_divisor=4,
        max_adc_samples=8192,
        max_adc_segments=128,
    ),
    "ge": Vendor(
        name="GE",
        gradient_raster_s=4e-6,
        rf_raster_s=2e-6,
        block_raster_s=4e-6,
        dwell_step_s=2e-6,
        allows_coarser_rasters=True,
        rf_dead_time_s=72e-6,
        rf_ringdown_s=56e-6,
        adc_dead_time_s=40e-6,
        adc_ringdown_s=0,
        needs_trid=True,
        segment_overhead_s=117e-6,
    ),
}
