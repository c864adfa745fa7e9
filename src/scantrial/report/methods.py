"""Each arm's acquisition, reconstruction and reader, in a phrase for the table of methods."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from scantrial.base.errors import format_list
from scantrial.report.results import ProtocolSummary, Results
from scantrial.report.scanners import describe_scanner
from scantrial.report.wording import format_percent

StudyTable = dict[str, Any]  # a part of the study, as `results.json` holds it

_TIMES = "\N{MULTIPLICATION SIGN}"
_STARTING_WEIGHTS = {"none": "from scratch", "imagenet": "ImageNet weights"}
_PLAIN_RECONSTRUCTIONS = {
    "interpolation": "each line interpolated in time",
    "grappa": "GRAPPA, with homodyne detection of any partial Fourier",
    "homodyne": "homodyne detection",
    "gridding": "gridded, with its shots evened out",
}
_RECONSTRUCTION_SIZES = (
    "{layers} layers of width {width}, {cascades} cascades",
    "{unrolls} unrolls of {layers} layers and {channels} channels",
    "{cascades} cascades of {channels} channels",
)
_READER_SIZES = (
    "{layers} + {decoder_layers} layers of width {width}",
    "{network}",
    "{channels} channels",
)


def describe_methods(results: Results) -> dict[str, list[str]]:
    """Return by arm its acquisition, its reconstruction and, if it has one, its reader."""
    methods = {}
    for name, arm in results.study["arms"].items():
        protocol = results.protocols[name]
        is_cartesian = name in results.masks
        sampling = _describe_sampling(arm, protocol, is_cartesian)
        if finalist := results.finalists.get(name):
            sampling = chain([f"the best of {finalist.ranked:,} protocols"], sampling)
        acquisition = [*sampling, *_describe_scan(arm, protocol, results.cohort.matrix)]
        reconstruction = _describe_reconstruction(arm["reconstruction"], protocol, is_cartesian)
        methods[name] = ["; ".join(acquisition), reconstruction]
        if arm["reader"]:
            reader = [*_describe_reader(arm, protocol), *_describe_sharing(results, protocol)]
            methods[name].append("; ".join(reader))
    return methods


def _describe_sampling(
    arm: StudyTable, protocol: ProtocolSummary, is_cartesian: bool
) -> Iterator[str]:
    sampling, learn = arm["sampling"], arm["learn"]
    route = ", through the reconstruction" if arm["reconstruction"] else ""
    if not is_cartesian:
        yield f"{sampling['kind']}, {protocol.samples} samples a shot"
    elif sampling["kind"] == "cartesian":
        yield _describe_console(sampling)
        return
    elif sampling["kind"] == "searched":
        yield (
            f"searched: the best of {sampling['candidates']} masks on validation patients, for a "
            f"reader trained under random masks{route}"
        )
    elif sampling["kind"] == "learned":
        yield f"lines learned by gradient with the reader{route}"
    elif sampling["kind"] == "loupe":
        yield "lines learned by LOUPE with a VarNet"
    else:
        yield sampling["kind"]
    if sampling.get("retrain"):
        yield "the reader was then retrained on that mask"
    if learn and learn["goal"] == "image":
        reconstruction = learn["reconstruction"]["kind"]
        yield f"{learn['kind']} learned for {reconstruction} in {learn['steps']} steps"
    elif learn:
        yield f"{learn['kind']} learned for the diagnosis{route}"
    if sampling.get("acceleration"):
        yield f"R = {sampling['acceleration']:g}"


def _describe_console(sampling: StudyTable) -> str:
    phrases = ["Cartesian lines"]
    if (acceleration := sampling["acceleration"]) > 1:
        kind = "compressed sensing" if sampling["compressed_sensing"] else "parallel imaging"
        phrases.append(f"{kind} at R = {acceleration:g}")
    if sampling["phase_resolution"] < 1:
        phrases.append(f"phase resolution {format_percent(sampling['phase_resolution'])}")
    if sampling["partial_fourier"] < 1:
        phrases.append(f"partial Fourier {8 * sampling['partial_fourier']:.2g}/8")
    return ", ".join(phrases)


def _describe_scan(
    arm: StudyTable, protocol: ProtocolSummary, cohort_matrix: tuple[int, int]
) -> Iterator[str]:
    if protocol.frames:
        yield f"a cine of {protocol.frames} frames"
    if isinstance(arm["contrast"], list):
        yield f"contrasts {', '.join(map(str, arm['contrast']))}"
    if coils := arm["coils"]:
        is_single = coils["kind"].endswith("single")
        yield "emulated single coil" if is_single else f"{coils['count']} {coils['kind']} coils"
    if scanner := describe_scanner(protocol.scanner):
        yield f"on {scanner}"
    if protocol.matrix != cohort_matrix:
        yield f"matrix {protocol.matrix[0]} {_TIMES} {protocol.matrix[1]}"
    if protocol.snr:
        yield f"full-scan SNR {protocol.snr:.3g}"
    if arm["lesion_contrast"] < 1:
        yield f"lesion contrast {format_percent(arm['lesion_contrast'])}"


def _describe_reconstruction(
    method: StudyTable | None, protocol: ProtocolSummary, is_cartesian: bool
) -> str:
    if not method:
        return "zero-filled" if is_cartesian else "gridded"
    if method["kind"] == "external":
        return f"external: {method['name']}, frozen"
    if method["kind"] in _PLAIN_RECONSTRUCTIONS:
        return _PLAIN_RECONSTRUCTIONS[method["kind"]]
    if {"regularisation", "iterations"} <= method.keys() and protocol.regularisation is not None:
        iterations = f"{method['iterations']} iterations, " if method["iterations"] else ""
        tuned = " (tuned)" if method["regularisation"] is None else ""
        return f"{method['kind']}, {iterations}regularisation {protocol.regularisation:.2g}{tuned}"
    phrases = [method["kind"], _describe_size(method, _RECONSTRUCTION_SIZES)]
    if "steps" in method:
        phrases.append(f"trained for {method['steps']} steps")
    return ", ".join(filter(None, phrases))


def _describe_reader(arm: StudyTable, protocol: ProtocolSummary) -> Iterator[str]:
    reader, training = arm["reader"], arm["training"]
    if reader["kind"] == "external":
        yield f"external: {reader['name']}, frozen and not calibrated; {arm['pooling']} pooling"
        return
    if reader["kind"] == "hotelling":
        yield f"Hotelling observer, {reader['channels']} Laguerre-Gauss channels"
        return
    if (arm["reconstruction"] or {}).get("kind") == "external":
        yield "trained on fully sampled images, and not through the reconstruction"
    if arm["start_from"]:
        start = f"starting from the reader of {arm['start_from']}"
    else:
        start = _STARTING_WEIGHTS.get(reader["weights"], "weights from a file")
    yield ", ".join(filter(None, [reader["kind"], _describe_network(reader, protocol), start]))
    if protocol.pretraining_psnr:
        steps = reader["pretraining"]["steps"]
        yield f"pre-trained for {steps} steps, to a PSNR of {protocol.pretraining_psnr:.1f} dB"
    if reader.get("frozen"):
        yield "encoder frozen"
    optimiser = "Muon" if training.get("optimiser") == "muon" else "AdamW"
    yield (
        f"{training['epochs']} epochs in batches of {training['batch_size']}, {optimiser} at a "
        f"learning rate of {training['learning_rate']}"
    )
    if rates := arm["train_rates"]:
        lowest, highest = map(format_percent, sorted(rates))
        yield f"trained on {lowest} to {highest} of the lines"
    if reader.get("context"):
        yield f"neighbouring slices: {reader['context']} on each side"
    if arm["pooling"] == "volumes":
        yield "patient-level targets from the segmented volumes"
    elif arm["pooling"]:
        yield f"{arm['pooling']} pooling"


def _describe_sharing(results: Results, protocol: ProtocolSummary) -> Iterator[str]:
    if not protocol.reader_family:
        return
    epochs = results.study["fine_tune_epochs"]
    afterwards = f"fine-tuned on this arm for {epochs} epochs" if epochs else "frozen"
    family = [arm for arm in protocol.reader_family if arm not in results.finalists]
    if len(family) < len(protocol.reader_family):
        family.append("the search's candidates")
    yield f"trained once in each fit, over {format_list(family)}, then {afterwards}"


def _describe_network(reader: StudyTable, protocol: ProtocolSummary) -> str:
    if protocol.reader_pixel_mm:
        return f"{reader['backbone']} on {protocol.reader_pixel_mm:.2g} mm pixels"
    if {"backbone", "downsample"} <= reader.keys():
        factor = reader["downsample"]
        resolution = "native matrix" if factor == 1 else f"downsampled {factor}{_TIMES}"
        return f"{reader['backbone']}, {resolution}"
    cascades = f"{reader['cascades']} cascades" if reader.get("cascades") else ""
    return ", ".join(filter(None, [_describe_size(reader, _READER_SIZES), cascades]))


def _describe_size(table: StudyTable, phrases: Sequence[str]) -> str:
    """Fill in the first phrase whose keys the table has. A network may fit none of them."""
    for phrase in phrases:
        if set(re.findall(r"{(\w+)}", phrase)) <= table.keys():
            return phrase.format(**table)
    return ""
