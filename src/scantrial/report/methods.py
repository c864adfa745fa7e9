"""Each arm's acquisition, reconstruction and reader, in a phrase for the table of methods."""

from typing import Any

from scantrial.report.results import ProtocolSummary, Results
from scantrial.report.wording import percent

Table = dict[str, Any]  # of the study, as the results hold it


def methods(results: Results) -> dict[str, list[str]]:
    """By arm. One with no reader has two phrases."""
    return {
        name: [
            _joined(_acquisition(arm, own, results, name in results.masks)),
            _reconstruction(arm["reconstruction"], own),
            *([_joined(_reader(arm, own))] if arm["reader"] else []),
        ]
        for name, arm in results.study["arms"].items()
        for own in [results.protocols[name]]
    }


def _joined(parts: list[object]) -> str:
    return "; ".join(str(part) for part in parts if part)


def _acquisition(
    arm: Table, own: ProtocolSummary, results: Results, of_lines: bool
) -> list[object]:
    sampling, learn, coils = arm["sampling"], arm["learn"], arm["coils"]
    kind = {
        "searched": f"searched: best of {sampling.get('candidates')} by validation likelihood, "
        "after training under random masks",
        "learned": "learned by gradient, with the reader",
        "loupe": "loupe, learned with a VarNet",
    }.get(sampling["kind"], sampling["kind"])
    goal = "the diagnosis"
    if learn and learn["goal"] == "image":
        goal = f"{learn['reconstruction']['kind']} in {learn['steps']} steps"
    single = coils and coils["kind"].endswith("single")
    return [
        kind if of_lines else f"{kind}, {own.samples} samples a shot",
        sampling.get("retrain") and "then retrained",
        learn and f"{learn['kind']} learned for {goal}",
        sampling.get("acceleration") and f"R = {sampling['acceleration']:g}",
        own.frames and f"a cine of {own.frames} frames",
        isinstance(arm["contrast"], list) and f"contrasts {', '.join(map(str, arm['contrast']))}",
        coils and ("emulated single coil" if single else f"{coils['count']} {coils['kind']} coils"),
        own.scanner.name and f"scanner {own.scanner.name}",
        own.matrix != results.cohort.matrix
        and "matrix {} \N{MULTIPLICATION SIGN} {}".format(*own.matrix),
        own.snr and f"full-scan SNR {own.snr:.3g}",
        arm["lesion_contrast"] < 1 and f"lesion contrast {percent(arm['lesion_contrast'])}",
    ]


def _reconstruction(method: Table | None, own: ProtocolSummary) -> str:
    if not method:
        return "zero-filled"
    if method["kind"] == "interpolation":
        return "each line interpolated in time"
    if "regularisation" in method:
        steps = f"{method['iterations']} iterations, " if method["iterations"] else ""
        tuned = " (tuned)" if method["regularisation"] is None else ""
        return f"{method['kind']}, {steps}weight {own.regularisation:.2g}{tuned}"
    if "width" in method:
        size = "{layers} layers of width {width}, {cascades} cascades"
    elif "unrolls" in method:
        size = "{unrolls} unrolls of {layers} layers and {channels} channels"
    else:
        size = "{cascades} cascades of {channels} channels"
    return f"{method['kind']}, {size.format(**method)}, {method['steps']} steps"


def _reader(arm: Table, own: ProtocolSummary) -> list[object]:
    reader, training, rates = arm["reader"], arm["training"], arm["train_rates"]
    weights = {"none": "from scratch", "imagenet": "ImageNet weights"}
    start = weights.get(reader["weights"], "weights from a file")
    start = f"starting from {arm['start_from']}" if arm["start_from"] else start
    optimiser = "Muon" if training.get("optimiser") else "AdamW"
    pooling = {"volumes": "a patient's targets from the outlines' volumes"}
    return [
        f"{reader['kind']}, {_size(reader)}, {start}",
        own.pretraining_psnr
        and f"pre-trained for {reader['pretraining']['steps']} steps to "
        f"{own.pretraining_psnr:.1f} dB",
        reader.get("frozen") and "encoder frozen",
        f"{training['epochs']} epochs, batch {training['batch_size']}, {optimiser} "
        f"{training['learning_rate']}",
        rates and f"trained at rates from {percent(min(rates))} to {percent(max(rates))}",
        reader.get("context") and f"{reader['context']} of context on each side",
        arm["pooling"] and pooling.get(arm["pooling"], f"{arm['pooling']} pooling"),
    ]


def _size(reader: Table) -> str:
    if "backbone" in reader:
        reduced = f"image reduced {reader['downsample']}\N{MULTIPLICATION SIGN}"
        return f"{reader['backbone']}, {'native matrix' if reader['downsample'] == 1 else reduced}"
    if "width" in reader:
        cascades = f", {reader['cascades']} cascades" if reader.get("cascades") else ""
        return "{layers} + {decoder_layers} layers of width {width}".format(**reader) + cascades
    return reader.get("network") or f"{reader['channels']} channels"
