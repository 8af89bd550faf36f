"""Updates in a backward pass that CUDA graphs replay. Without a GPU, a tape stands for the graphs."""

from tests.models import batch
from tests.optim.test_in_backward import assert_as_ordinary
from tests.rewrite.runtime.graphs.twins import graphs_anywhere, narrow, twins  # noqa: F401


def test_replayed_layers_take_the_ordinary_steps():
    model = assert_as_ordinary(lambda: twins(narrow())[1], [batch((5, 3)), batch((4,))])
    assert model.report.ran["graphs"] == 2
