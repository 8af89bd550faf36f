"""The model and the settings of the small GRPO runs."""

import sys

import pytest

from tests.recipe.objectives import plain_grpo
from tests.recipe.objectives.plain_grpo import CALLS, ROWS

LORA = "model.peft_config={r: 4, target_modules: all-linear}"
NO_EXPORT = "callbacks.hf_checkpointer=false"
TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return plain_grpo.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings(work, model):
    CALLS.clear()
    yield lambda rows=ROWS, **keys: plain_grpo.settings(model, work.write("rows.jsonl", rows), **keys)
    sys.modules.pop("own_rewards", None)


def own(work, body, name="score"):
    """Returns the keys for a function of the user's, which lies in the working folder."""
    work.write("own_rewards.py", body)
    sys.modules.pop("own_rewards", None)
    return {"rewards": [f"own_rewards:{name}"], "reward_weights": None}
