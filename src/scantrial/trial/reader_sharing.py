"""Which of a study's arms share one dense reader, and over which arms' protocols it is trained."""

from collections.abc import Mapping

from scantrial.base.errors import InputError, suggest
from scantrial.models.readers.dense import DenseSettings
from scantrial.protocol.sampling import Searched
from scantrial.trial.arm import Arm
from scantrial.trial.setup import phase_direction_of
from scantrial.trial.study import Study

# Arms that agree in these would train the same reader on the same images, but for their protocols.
_SHARED_KEYS = ("reader", "training", "contrast", "frame", "lesion_contrast")


def shares_reader(arm: Arm, study: Study) -> bool:
    """Return whether a spelled-out arm has the dense reader, and learns nothing with it."""
    learns = arm.learns_with_reader or isinstance(arm.sampling, Searched) or arm.train_rates
    is_dense = isinstance(arm.reader, DenseSettings)
    return study.share_reader and is_dense and not (learns or arm.start_from)


def find_sharers(name: str, arms: Mapping[str, Arm], study: Study) -> list[str]:
    """Return the arms that have this arm's reader, with the reference first, if it is shared."""
    if not shares_reader(arms[name], study):
        return []
    sharers = [
        other
        for other, arm in arms.items()
        if shares_reader(arm, study)
        and phase_direction_of(arm, study) == phase_direction_of(arms[name], study)
        and all(getattr(arm, key) == getattr(arms[name], key) for key in _SHARED_KEYS)
    ]
    # The order of a study's tables must not change its results.
    return sorted(sharers, key=lambda other: (other != study.reference, other))


def find_family(name: str, study: Study) -> list[str]:
    """Return the arms over whose protocols this arm's shared reader is trained, if it has one."""
    sharers = find_sharers(name, study.arms, study)
    if study.reader_family is None:
        return sharers
    listed = {study.reference, *study.reader_family}
    return [other for other in sharers if other in listed] or sharers


def list_family_arms(study: Study) -> tuple[str, ...]:
    """Return the spelled-out study's `reader_family`: every arm that a shared reader trains on."""
    for name in study.reader_family or ():
        if name not in study.arms:
            raise InputError(
                f"reader_family: there is no arm '{name}'. {suggest(name, study.arms)}"
            )
    return tuple(name for name in study.arms if name in find_family(name, study))
