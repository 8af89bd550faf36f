import pytest


@pytest.fixture(params=["lightning", "composer"])
def trainer(request):
    """The name of each installed trainer."""
    pytest.importorskip(request.param)
    return request.param
