from functools import cache

import pytest

from tests.models import BEFORE_5
from tests.recipe.images import models
from tests.recipe.support import IN_ORDER, data, pretrained


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a family's tiny model and processor."""
    if BEFORE_5:
        pytest.skip("these configs are laid out for transformers 5")
    return cache(lambda family: models.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def seeing(work, saved):
    """Gives the overrides for a family and rows: conversations, other rows, or the name of a file."""
    models.write_images(work.path)

    def settings(family, rows=models.TALKS):
        if isinstance(rows, list):
            rows = work.write("rows.jsonl", [x if isinstance(x, dict) else {"messages": x} for x in rows])
        return [*pretrained(saved(family)), "tokenizer=null", data(rows), "max_seq_len=256", *IN_ORDER]

    return settings
