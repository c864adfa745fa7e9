"""Scanners in words. A preset's name says nothing once a study overrides its values."""

from scantrial.protocol.scanner import Scanner, format_field
from scantrial.report.results import BY_TIME, Results


def describe_scanner(scanner: Scanner, with_gradients: bool = True) -> str | None:
    """Return a phrase such as "a 50 mT scanner", or None if nothing sets the scanner apart."""
    gradients = f" ({scanner.gradient_mt_m:g} mT/m, {scanner.slew_t_m_s:g} T/m/s)"
    if scanner.field_t:
        field = format_field(scanner.field_t)
        article = "an" if field.startswith(("8", "11 ", "11.", "18 ", "18.")) else "a"
        return f"{article} {field} scanner{gradients if with_gradients else ''}"
    if scanner.simulates_low_field and scanner.name:
        sizes = " \N{MULTIPLICATION SIGN} ".join(f"{size:.3g}" for size in scanner.voxel_mm or ())
        return "a simulated scanner" + (f" with {sizes} mm voxels" if sizes else "")
    return f"a scanner{gradients}" if scanner.name and with_gradients else None


def name_order(results: Results, label: str) -> str:
    """Return what to call the arms of one order of testing, as in "scans on a 3 T scanner"."""
    if label == BY_TIME:
        return "searched scans"
    scanners = {
        key: describe_scanner(results.protocols[frontier.order[0]].scanner)
        for key, frontier in results.frontiers.items()
    }
    name = f"scans on {scanners[label]}" if scanners[label] else "shorter scans"
    is_ambiguous = list(scanners.values()).count(scanners[label]) > 1
    return f"{name}, from {results.frontiers[label].order[0]} on" if is_ambiguous else name
