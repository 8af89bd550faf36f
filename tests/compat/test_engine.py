"""Each private name behind the rewrite does what we use it for. Attention's and Triton's need a GPU, and
their tests are in ops/test_attention.py and kernels/test_relaunch.py."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

from liger_lightning._compat import accumulation, graphs, modules, operators, tensors, transformers
from tests.models import BEFORE_4_53, tiny


def test_a_modules_tables():
    module = nn.Sequential(nn.BatchNorm1d(2))
    assert modules.children_of(module) == {"0": module[0]}
    assert modules.parameters_of(module[0])["bias"] is module[0].bias
    assert modules.buffers_of(module[0])["running_var"] is module[0].running_var
    for register in ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"):
        with getattr(module, f"register_{register}")(print):
            assert any(modules.hooks_of(module))
        with getattr(nn.modules.module, f"register_module_{register}")(print):
            with modules.without_global_hooks():
                assert not any(modules.GLOBAL_HOOKS)
            assert any(modules.GLOBAL_HOOKS)
    assert all(map(modules.is_bookkeeping, vars(module)))


def test_a_forward_finds_the_module_that_calls_it():
    module = nn.Module()
    module.forward = lambda: modules.calling_module()
    assert module() is module and module.forward() is None
    with module.register_forward_hook(lambda *_: None):
        assert module() is module


def test_tensors_and_autograd():
    x, order = torch.ones(2, 2, requires_grad=True), []
    y = tensors.reshaped_apart(x * 2, (4,))
    assert y._base is None and tensors.version_of(y.add_(1)) == 1
    y.register_hook(lambda _: tensors.after_this_backward(lambda: order.append(x.grad.sum().item())))
    y.sum().backward()
    assert order == [8] and not tensors.in_autograd_function()
    with FlopCounterMode(display=False) as counter, tensors.unobserved():
        x @ x
    assert counter.get_total_flops() == 0
    with tensors.without_onednn():
        assert not torch.backends.mkldnn.enabled
    with pytest.raises(RuntimeError, match="said"):
        tensors.assert_on_device(torch.tensor(False), "said")
    assert tensors.BUILT_IN_SDPA is nn.functional.scaled_dot_product_attention


def test_what_graphs_need():
    x, seen = torch.arange(6.0, requires_grad=True), []
    view = x.detach()[1:5].view(2, 2).T
    lent, (own,) = graphs.borrowed(view), graphs.copies_of([view])
    view += 1
    assert lent.equal(view) and lent.stride() == view.stride() and own.equal(view - 1)
    x.register_hook(lambda _: seen.append((graphs.backward_keeps_its_graph(), graphs.is_observed())))
    for keeps in (True, False):
        x.sum().backward(retain_graph=keeps)
    assert seen == [(True, True), (False, True)] and not graphs.is_observed()
    for observer in (FlopCounterMode(display=False), torch.autograd.graph.save_on_cpu()):
        with observer:
            assert graphs.is_observed()


@pytest.mark.skipif(BEFORE_4_53, reason="its layers are checkpointed by the backbone")
def test_transformers():
    model, space = tiny(), vars(modeling_llama)
    assert transformers.EAGER_ATTENTION in space
    assert any("sdpa" in x for x in transformers.registry_tables(space[transformers.ATTENTION_REGISTRY]))
    model.gradient_checkpointing_enable()
    assert transformers.checkpoint_function(model.model.layers[0])(torch.neg, torch.ones(1)) == -1
    model.config._attn_implementation = "theirs"
    assert transformers.unknown_attention(model.config) == "theirs"
    transformers.run_on_a_cpu(model.config)
    assert model.config._attn_implementation == "eager"


def test_what_operators_say_of_themselves():
    aten, x = torch.ops.aten, torch.ones(3)
    assert operators.arguments_by_name(aten.cat.default, ([x],), {})["dim"] == 0
    assert operators.reads_values(aten.nonzero.default, (x,), {})
    assert operators.reads_values(aten.index.Tensor, (x, [x > 0]), {})
    assert not operators.reads_values(aten.index.Tensor, (x, [x.long()]), {})


def test_a_backward_pass_says_whether_it_fills_grad():
    x, seen = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: seen.append(tensors.backward_fills_grad()))
    y.backward(retain_graph=True)
    torch.autograd.grad(y, x)
    assert seen == [True, False]


def test_flash_attention_takes_other_masks():
    config = tiny().config
    assert transformers.builds_square_masks(config)
    config._attn_implementation = "flash_attention_2"
    assert not transformers.builds_square_masks(config)


def test_who_would_see_a_gradient_on_its_way():
    weight, answers = nn.Parameter(torch.ones(2)), []
    node = torch.autograd.graph.get_gradient_edge(weight).node
    assert accumulation.leaf_of(node) is weight and accumulation.leaf_of((2 * weight).grad_fn) is None
    for register in (weight.register_hook, weight.register_post_accumulate_grad_hook):
        with register(print):
            assert accumulation.tensor_has_hooks(weight)
    for register in (node.register_prehook, node.register_hook):
        with register(print):
            assert accumulation.node_has_hooks(node)
    assert not (accumulation.tensor_has_hooks(weight) or accumulation.node_has_hooks(node))

    class Asks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum())

        @staticmethod
        def backward(ctx, _):
            answers.append(accumulation.is_ordinary_backward(ctx))
            return torch.ones(2)

    loss = Asks.apply(weight)
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True, inputs=[weight])
    torch.autograd.grad(loss, weight, retain_graph=True)
    loss.grad_fn.apply(loss)
    assert answers == [True, False, False, False]


def test_whether_memory_is_shared():
    x = torch.ones(2)
    assert not accumulation.is_shared(x)
    saved = (torch.ones(2, requires_grad=True) * x.detach()).sum()
    assert accumulation.is_shared(x)
    saved.backward()
    assert not accumulation.is_shared(x)
