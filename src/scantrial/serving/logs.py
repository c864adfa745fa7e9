"""What the server logs, which never quotes a header or a path."""

import logging
import traceback
from pathlib import Path

from scantrial.serving.result import Result

_log = logging.getLogger(__name__)


def log_fault(error: BaseException) -> None:
    """Where an unexpected error arose, and not its text."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = ", ".join(f"{Path(own.filename).name}:{own.lineno}" for own in frames)
    _log.error("Unexpected %s at %s", type(error).__name__, places)


def log_result(result: Result) -> None:
    _log.info("Scan %s: %s. %s", result.id, result.headline, result.reason or "")
