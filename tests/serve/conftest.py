import pytest
from support.stock import BUILDS, program_of, usual_program


@pytest.fixture(params=BUILDS)
def program(request):
    """An unpatched llama-server. `make test-full` has each build in turn."""
    return program_of(request.param)


@pytest.fixture
def usual():
    """One unpatched llama-server, for what does not depend on the build."""
    return usual_program()
