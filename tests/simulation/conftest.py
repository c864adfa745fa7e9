import pytest

from scantrial.data.loader import load_source
from scantrial.simulation.forward import lines_needed, simulate
from scantrial.simulation.preparation import prepare


@pytest.fixture(scope="session")
def measure():
    """Simulate a scan's slices on the CPU: for testing, or with `rng` for training."""

    def run(scan, protocol, indices=None, rng=None, slices_per_example=1):
        slices = prepare(scan, protocol).slices(indices)
        source = load_source(slices, protocol.matrix, lines_needed(protocol), slices_per_example)
        return simulate(source, protocol, rng)

    return run
