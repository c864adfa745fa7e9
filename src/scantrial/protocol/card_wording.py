"""A protocol card in a radiographer's words, for the terminal and for the report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from scantrial.protocol.scanner import format_field

if TYPE_CHECKING:
    from scantrial.protocol.card import ProtocolCard

_TISSUE_NAMES = {"grey": "Grey matter", "csf": "CSF", "lesion": "Lesion", "fat": "Fat"}


def name_sequence(card: ProtocolCard) -> str:
    """Return the sequence's usual name, such as "2-D turbo spin echo with inversion"."""
    name = {"gradient-echo": "spoiled gradient echo", "echo-planar": "spin-echo EPI"}.get(card.kind)
    name = name or ("turbo spin echo" if card.echo_train > 1 else "spin echo")
    is_single_shot = card.echo_train >= card.readouts > 1 and not card.slab
    words = ["3-D" if card.slab else "2-D", "single-shot" if is_single_shot else "", name]
    extras = [
        *(["inversion"] if card.ti_ms else []),
        *(["non-Cartesian readouts"] if card.sampling == "trajectory" else []),
    ]
    return " ".join(filter(None, words)) + (f" with {' and '.join(extras)}" if extras else "")


def summarise_card(card: ProtocolCard) -> str:
    """Return in one line the settings among which a search chooses."""
    is_cartesian = card.sampling != "trajectory"
    parts = [
        name_sequence(card),
        f"{card.fov_mm[0] / card.base_resolution:.2g} mm pixels",
        f"{card.slice_mm:.3g} mm slices",
        f"TR {card.tr_ms:g} ms",
        card.ti_ms and f"TI {card.ti_ms:g} ms",
        card.echo_train > 1 and f"{card.echo_train} echoes",
        not is_cartesian and f"{card.readouts} shots of {1000 / card.bandwidth_hz:.2g} ms",
        card.sampling == "mask" and f"{card.readouts} lines of its own",
        card.sampling == "regular" and card.acceleration > 1 and f"GRAPPA {card.acceleration:g}",
        card.phase_resolution < 1 and f"phase resolution {card.phase_resolution:.0%}",
        card.partial_fourier < 1 and f"partial Fourier {8 * card.partial_fourier:.2g}/8",
        card.averages > 1 and f"{card.averages} averages",
        not card.dummy_shots and "no dummy shot",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def format_duration(seconds: float) -> str:
    """Return a scan time as a console shows it, and in seconds."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02d} ({seconds:.4g} s)"


def card_sections(card: ProtocolCard) -> dict[str, dict[str, str]]:
    """Return each section's rows, by their names. Rows that do not apply are left out."""
    white = card.tissues["white"].signal or 1
    sections: dict[str, dict[str, object]] = {
        "Scan": {
            "Scan time": format_duration(card.scan_time_s),
            "Field": format_field(card.field_t),
            "Sequence": name_sequence(card),
        },
        "Contrast": {
            "TR": f"{card.tr_ms:g} ms",
            "TE": f"{card.te_ms:.4g} ms",
            "TI": card.ti_ms and f"{card.ti_ms:g} ms",
            "Flip angle": f"{card.flip_deg:g} degrees",
            "Refocusing flip angle": card.refocusing_deg and f"{card.refocusing_deg:g} degrees",
            "Fat saturation": "on" if card.fat_saturation else "off",
        },
        "Geometry": {
            "Field of view": f"{card.fov_mm[0]:.4g} x {card.fov_mm[1]:.4g} mm (read x phase)",
            "Base resolution": card.base_resolution,
            "Partitions" if card.slab else "Slices": f"{card.slices} of {card.slice_mm:.3g} mm",
            "Slice gap": not card.slab and f"{card.gap_mm:.3g} mm",
            "Concatenations": not card.slab and card.passes,
        },
        "Sampling": _sampling_rows(card)
        | {
            "Echo train length": card.echo_train,
            "Echo spacing": card.echo_spacing_ms and f"{card.echo_spacing_ms:g} ms",
            "Averages": card.averages,
            "Dummy shots": str(card.dummy_shots),
        },
        "Estimated safety": {
            "Nerve stimulation": f"{card.pns_percent:.0f}% of the threshold",
            "B1 RMS": f"{card.b1_rms_ut:.2g} uT",
            "Head SAR": f"{card.sar_w_kg:.2g} W/kg",
        },
        "Signal, where white matter's is 1": {
            label: f"{card.tissues[name].signal / white:.2f}"
            for name, label in _TISSUE_NAMES.items()
        },
    }
    return {
        title: {name: str(value) for name, value in rows.items() if value}
        for title, rows in sections.items()
    }


def _sampling_rows(card: ProtocolCard) -> dict[str, object]:
    if card.sampling == "trajectory":
        return {"Shots": f"{card.readouts} of {1000 / card.bandwidth_hz:.3g} ms"}
    if card.sampling == "regular":
        is_parallel = card.acceleration > 1
        parallel = f"GRAPPA {card.acceleration:g}, {card.reference_lines} reference lines"
        acceleration = {"Parallel imaging": parallel if is_parallel else "off"}
    else:
        acceleration = {"Undersampling": f"{card.acceleration:.2g}-fold, by a mask of its own"}
    return {
        "Phase direction": card.phase_direction or "as in the source scans",
        "Phase resolution": f"{card.phase_resolution:.0%}",
        "Partial Fourier": f"{8 * card.partial_fourier:.2g}/8"
        if card.partial_fourier < 1
        else "off",
        **acceleration,
        "Lines": card.readouts,
        "Bandwidth": f"{card.bandwidth_hz:.0f} Hz/pixel",
    }


def card_notes(card: ProtocolCard) -> list[str]:
    """Return what a radiographer must know beside the settings."""
    if card.sampling == "regular":
        notes = ["A stock scanner has its own pulses, so its echo spacing and time may differ."]
    else:
        notes = ["A stock scanner cannot measure just these samples. Play the file from `export`."]
    if not card.simulates_contrast:
        notes.append("Its study stated no sequence, so the trial did not simulate this contrast.")
    return notes


def format_card(card: ProtocolCard) -> str:
    """Return the whole card as aligned plain text."""
    lines = [card.name]
    for title, rows in card_sections(card).items():
        width = max(map(len, rows))
        lines += ["", title, *(f"  {name:<{width}}  {value}" for name, value in rows.items())]
    return "\n".join([*lines, "", *card_notes(card)])
