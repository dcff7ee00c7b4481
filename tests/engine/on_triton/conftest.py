import pytest

from tests.engine.on_triton.rigs import (
    GPU,
    INTERPRETER,
    Rig,
)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(GPU, id="gpu", marks=pytest.mark.gpu),
        pytest.param(INTERPRETER, id="interpreter"),
    ],
)
def machine(request):
    pytest.importorskip("triton")
    return request.param


@pytest.fixture(scope="module")
def start(machine):
    """Gives a Rig. At the end, checks that none of them compiled a kernel while it served."""
    rigs = []

    def start(checkpoint, **overrides):
        rigs.append(Rig(machine, checkpoint, **overrides))
        return rigs[-1]

    yield start
    assert [name for rig in rigs for name in rig.compiled] == []
