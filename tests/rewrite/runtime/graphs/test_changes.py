"""A change to the layers, their hooks or their weights is followed by a replay, or is an error."""

import collections
import copy
import gc

import pytest
import torch

from tests.accuracy import DEVICE
from tests.block.test_block import with_lora
from tests.models import (
    assert_trains_alike,
    batch,
    loss_and_gradients,
)
from tests.rewrite.runtime.graphs.twins import (
    assert_alike,
    narrow,
    runner_of,
    twins,
)
from tests.rewrite.runtime.graphs.twins import graphs_anywhere as graphs_anywhere


def last_up(model):
    return model.base_model.model.model.layers[-1].mlp.up_proj


def replace_weight(model):
    up = last_up(model).lora_B["default"]
    up.weight = torch.nn.Parameter(up.weight.detach() * 2)


def move_weight(model):
    weight = last_up(model).base_layer.weight
    weight.data = weight.data * 2


def replace_adapter(model):
    adapters = last_up(model).lora_B
    adapters["default"] = copy.deepcopy(adapters["default"])
    adapters["default"].weight.data.mul_(2)


CHANGES = {
    "another module": replace_adapter,
    "replaced": replace_weight,
    "moved": move_weight,
    "frozen": lambda model: last_up(model).lora_A.requires_grad_(False),
    "thawed": lambda model: last_up(model).base_layer.requires_grad_(True),
    "rescaled": lambda model: last_up(model).set_scale("default", 3),
    "switched off": lambda model: last_up(model).enable_adapters(False),
    "in eval mode": lambda model: model.eval(),
}


def test_changes_to_the_layers_are_noticed():
    model = with_lora(narrow(num_hidden_layers=1), lora_dropout=0.25, target_modules=["v_proj", "up_proj"])
    (eager, replayed), inputs = twins(model), batch((4,))
    for name, change in CHANGES.items():
        replayed(**inputs)
        assert replayed.report.ran["graphs"], name
        change(eager), change(replayed)
        assert_alike(eager, replayed, inputs, 0)
    loaded = {name: x * 0.5 for name, x in eager.state_dict().items()}
    eager.load_state_dict(loaded), replayed.load_state_dict(loaded)
    assert_alike(eager, replayed, inputs, 1)


@pytest.mark.filterwarnings("ignore:.*liger_lightning")
def test_a_tensor_that_takes_the_place_of_an_equal_scale_gets_its_gradient():
    models, inputs = twins(with_lora(narrow(num_hidden_layers=1), target_modules=["up_proj"])), batch((4,))
    assert_alike(*models, inputs, 1)
    grads = []
    for model in models:
        scales = last_up(model).scaling
        scales["default"] = torch.tensor(scales["default"], device=DEVICE, requires_grad=True)
        model(**inputs).loss.backward()
        grads.append(scales["default"].grad)
    assert grads[0].abs() > 0
    torch.testing.assert_close(*grads)


def replace_list(backbone):
    backbone.layers = copy.deepcopy(backbone.layers)


def trim_and_replace_layer(backbone):
    del backbone.layers[1:]
    backbone.layers[0] = copy.deepcopy(backbone.layers[0])


@pytest.mark.parametrize("change", [replace_list, trim_and_replace_layer])
def test_layers_that_take_the_place_of_like_ones_are_trained(change):
    plain, inputs = narrow(num_hidden_layers=1), batch((4,))
    replayed = twins(plain)[1]
    loss_and_gradients(replayed, inputs)
    change(plain.model), change(replayed.model)
    for _ in range(2):
        assert_trains_alike(plain, replayed, inputs)
    assert replayed.report.ran["graphs"]


def doubled(module, args, output):
    return 2 * output


def hook_in_a_new_table(linear):
    linear._forward_hooks = collections.OrderedDict()
    linear.register_forward_hook(doubled)


def patch_forward(linear):
    linear.forward = lambda x: 2 * torch.nn.Linear.forward(linear, x)


@pytest.mark.filterwarnings("ignore:.*liger_lightning")
@pytest.mark.parametrize("change", [hook_in_a_new_table, patch_forward])
def test_a_plain_linear_layer_that_is_changed_is_called(change):
    models, inputs = twins(with_lora(narrow(num_hidden_layers=1), target_modules=["up_proj"])), batch((4,))
    before = assert_alike(*models, inputs, 1)
    for model in models:
        change(last_up(model).lora_B["default"])
    assert assert_alike(*models, inputs, 0)["loss"] != before["loss"]


def with_cleared_hooks(plain, inputs):
    """Returns the model and a replayed twin, whose modules have been given new tables since the capture."""
    replayed = twins(plain)[1]
    loss_and_gradients(replayed, inputs)
    for module in replayed.modules():
        module._forward_hooks = collections.OrderedDict()
    return plain, replayed


@pytest.mark.filterwarnings("ignore:.*liger_lightning")
@pytest.mark.parametrize("path", ["mlp.down_proj", "mlp.up_proj.lora_B.default"])
def test_a_hook_in_a_new_table_is_given_the_batchs_rows(path):
    plain, inputs = with_lora(narrow(num_hidden_layers=1), target_modules=["up_proj"]), batch((4, 3))
    models = with_cleared_hooks(plain, inputs)
    for model in models:
        linear = model.base_model.model.model.layers[0].get_submodule(path)
        linear.register_forward_hook(lambda _, __, y: y + y[:, :1])
    assert_trains_alike(*models, inputs)


@pytest.mark.filterwarnings("ignore:.*liger_lightning")
def test_pad_positions_are_not_computed_without_a_hook_in_a_new_table():
    inputs, logits = batch((4, 3)), []
    for model in with_cleared_hooks(narrow(num_hidden_layers=1), inputs):
        model.model.embed_tokens.register_forward_hook(lambda _, __, y: 1.01 * y)
        with torch.no_grad():
            logits.append(model(**inputs).logits[1, 3:])
    torch.testing.assert_close(*logits)


def test_pad_positions_are_those_of_each_replays_own_settings():
    plain = with_lora(narrow(num_hidden_layers=1), target_modules=["up_proj"])
    (_, replayed), inputs = twins(plain), batch((5, 2))
    for scale in (1, 3):
        for model in (plain, replayed):
            last_up(model).set_scale("default", scale)
        for _ in range(2):
            replayed(**inputs).loss.backward()
        logits = replayed(**inputs).logits
        assert replayed.report.ran["graphs"]
        last_up(replayed).set_scale("default", 7)
        torch.testing.assert_close(logits[1, 2:], plain(**inputs).logits[1, 2:])
        del logits


def test_weights_that_change_before_the_backward_pass_are_an_error():
    _, replayed = twins(narrow(num_hidden_layers=1))
    weight = replayed.model.layers[0].mlp.up_proj.weight
    for change, message in [
        (lambda: weight.detach().mul_(2), "modified by an inplace operation"),
        (lambda: setattr(weight, "data", weight.data * 2), "graphs=False"),
    ]:
        loss = replayed(**batch((3,))).loss
        change()
        with pytest.raises(RuntimeError, match=message):
            loss.backward()
        del loss
        gc.collect()


def test_a_frozen_matrix_that_changes_before_the_backward_pass_is_an_error_as_in_pytorch():
    plain = narrow(num_hidden_layers=1)
    plain.model.layers.requires_grad_(False)
    for model in (copy.deepcopy(plain), *twins(plain)):
        loss = model(**batch((3,))).loss
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert runner_of(model).replayed
