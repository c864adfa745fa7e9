"""The version of the package, and a name for its exact code."""

import hashlib
from functools import cache
from pathlib import Path

VERSION = "0.4.0"


@cache
def code_fingerprint() -> str:
    """Return a name that changes with the package's source or weights, even within a version."""
    content = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".safetensors"):
            content.update(path.read_bytes())
    return content.hexdigest()[:24]
