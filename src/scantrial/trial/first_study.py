"""Writes a commented study that suits a cohort. This is `scantrial init`."""

import json
import os
import tomllib
from pathlib import Path

import jinja2

from scantrial.base.errors import InputError, suggest
from scantrial.base.files import PathLike, check_output, write_text
from scantrial.base.settings import validate_settings
from scantrial.data.cohort import Cohort
from scantrial.data.targets import LESION
from scantrial.stats.comparison import MARGIN
from scantrial.trial.plan import make_plan
from scantrial.trial.study import Study

# Ruling out outright failures takes about this many affected patients, over the margin.
_PATIENTS_TIMES_MARGIN = 1.6
_WIDE_MARGIN = 0.05


def init_study(
    cohort: Cohort | PathLike,
    out: PathLike = "study.toml",
    *,
    target: str | None = None,
    protocol: PathLike | None = None,
    force: bool = False,
) -> Path:
    """Write a study for a cohort, check it against that cohort, and return its path.

    Given a protocol and outlined lesions, it searches for the shortest protocol. Otherwise it
    compares the reference with a half and a quarter of the lines.

    Args:
        target: the label to answer. By default it is `lesion`, or else the cohort's first label.
            A cohort with no labels is asked about image quality.
        protocol: the current protocol's file or DICOM series, as the reference.
        force: whether to replace an existing file.
    """
    cohort, path = cohort if isinstance(cohort, Cohort) else Cohort(cohort), Path(out)
    check_output(path, force, (".toml",), [protocol])
    if target is not None and target not in cohort.targets:
        hint = suggest(target, cohort.targets)
        raise InputError(f"{cohort.folder} has no label '{target}'. {hint}")
    target = target or (LESION if LESION in cohort.targets else next(iter(cohort.targets), None))
    _, contrasts, frames, *_ = cohort.members[0].scan.shape
    has_outlines = any(target and member.largest_lesions_mm2(target) for member in cohort.members)
    is_binary = target is not None and cohort.targets[target].kind == "binary"
    affected = _count_affected(cohort, target) if target and is_binary else 0
    margin = MARGIN if affected >= _PATIENTS_TIMES_MARGIN / MARGIN else _WIDE_MARGIN
    context: dict[str, object] = {
        "target": target,
        "kind": target and cohort.targets[target].kind,
        "affected": affected,
        "margin": margin,
        "patients_needed": round(_PATIENTS_TIMES_MARGIN / margin),
        "contrasts": contrasts,
        "can_search": has_outlines and frames == 1,
    }
    # A study's paths start from its own folder, and a study in memory has none.
    stated = protocol and os.path.relpath(protocol, path.parent)
    checked = _render(context, protocol)
    make_plan(validate_settings(Study, tomllib.loads(checked), "The study"), cohort)
    write_text(path, _render(context, stated))
    return path


def _count_affected(cohort: Cohort, target: str) -> int:
    def is_positive(label: object) -> bool:
        return 1 in label if isinstance(label, list) else label == 1

    return len({one.patient for one in cohort.members if is_positive(one.labels.get(target))})


def _render(context: dict[str, object], protocol: PathLike | None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), trim_blocks=True, keep_trailing_newline=True
    )
    # A JSON string is a TOML string too, so a label's name stays text on one line.
    environment.filters["quoted"] = lambda text: json.dumps(str(text), ensure_ascii=False)
    return environment.get_template("first-study.toml.jinja").render(context, protocol=protocol)
