"""What a table of predictions says about its arms: their order of testing and their scan times."""

import pandas as pd

from scantrial.base.errors import InputError
from scantrial.stats.predictions import FRONTIER, FRONTIER_STEP, SCAN_TIME


def read_orders(frame: pd.DataFrame, reference: str, source: object) -> dict[str, list[str]]:
    """Return by label the sequences that the table states, without the reference.

    Args:
        frame: the predictions.
        reference: the arm that the others are tested against.
        source: what error messages call the table.
    """
    labels, steps = (_read_by_arm(frame, column, source) for column in (FRONTIER, FRONTIER_STEP))
    orders = {}
    for label, members in labels.drop(reference, errors="ignore").groupby(labels, sort=False):
        places = steps.reindex(members.index)
        if places.isna().any() or places.duplicated().any():
            raise InputError(
                f"{source}: each arm of the frontier '{label}' needs a '{FRONTIER_STEP}' of its "
                "own. Number them from the longest scan to the shortest."
            )
        orders[str(label)] = list(places.sort_values().index)
    return orders


def read_scan_times(frame: pd.DataFrame, source: object) -> dict[str, float]:
    """Return the scan time in seconds of each arm for which the table states one."""
    return _read_by_arm(frame, SCAN_TIME, source).astype(float).to_dict()


def _read_by_arm(frame: pd.DataFrame, column: str, source: object) -> pd.Series:
    """Return a column's one value for each arm that has any."""
    pairs = frame.reindex(columns=["arm", column]).dropna().drop_duplicates()
    values = pairs.astype({"arm": str}).set_index("arm")[column]
    if values.index.has_duplicates:
        arm = values.index[values.index.duplicated()][0]
        raise InputError(f"{source}: arm '{arm}' has several values of '{column}'. Give it one.")
    return values
