import contextlib

import pytest

from tests.server.harness import Served


@pytest.fixture(scope="session")
def _shared():
    with contextlib.closing(Served()) as served:
        yield served


@pytest.fixture
def served(_shared):
    _shared.say(None)
    return _shared


@pytest.fixture
def serve():
    """Makes servers of a test's own."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Served(**options)))


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
