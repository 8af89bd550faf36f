"""A stand-in is a copy of a module that has its code, settings and shapes, but cheap random weights.

Real weights may be sharded, quantised or on `meta`, so none is read.
"""

import copy
import math
from collections.abc import Callable, Container
from contextlib import suppress
from functools import cache
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat import modules as insides
from ..._compat.modules import buffers_of, children_of, parameters_of
from ..._compat.transformers import run_on_a_cpu
from ..._compat.wrappers import unwrapped
from ..core.declined import Declined
from .code import class_of, codes_of
from .origin import is_config
from .probe import sandbox

# It is a prime, so that a module which splits its width into groups fails instead of matching by chance.
WIDTH = 23
_RANK, _MOST_VALUES = 8, 2**19
_returns_a_tensor: dict[type, bool] = {}


def base_of(module: nn.Module) -> nn.Module:
    """Returns the module inside FSDP's, checkpointing's and peft's wrappers."""
    module = unwrapped(module)
    children = children_of(module)
    for name in ("base_layer", "original_module"):
        if children.get(name) is not None:
            return base_of(children[name])
    return module


def widths(module: nn.Module) -> tuple[int, int] | None:
    """Returns the input and output width of a linear layer of any kind: adapted, quantised or GPT-2's."""
    module = base_of(module)
    state = vars(module)
    found = state.get("in_features", state.get("nx")), state.get("out_features", state.get("nf"))
    return found if type(found[0]) is type(found[1]) is int and _is_no_router(module) else None  # type: ignore[return-value]


def _is_no_router(module: nn.Module) -> bool:
    """Returns False for a router that is a subclass of `nn.Linear`, but returns its choices too."""
    kind = class_of(module)
    if kind not in _returns_a_tensor:
        _returns_a_tensor[kind] = True
        # Code that may hold state must not run on a stand-in, since it could change that state.
        if isinstance(module, nn.Linear) and kind not in (nn.Linear, LowRankLinear) and _is_stateless(module):
            with sandbox():
                twin = shell(module)
                parameters_of(twin).update(weight=random_weight(module.out_features, WIDTH), bias=None)
                with suppress(Exception):  # Quantised layers need their own kind of weight.
                    _returns_a_tensor[kind] = isinstance(twin(torch.randn(2, WIDTH)), Tensor)
    return _returns_a_tensor[kind]


def _is_stateless(module: nn.Module) -> bool:
    return all(code.state is None for _, code in codes_of([module]))


def has_bias(linear: nn.Module) -> bool:
    """Returns whether the layer or an adapter on it may turn the zeros at pad positions into values."""
    held = (x for part in linear.modules() for x in (*parameters_of(part).items(), *vars(part).items()))
    return any("bias" in name and isinstance(value, Tensor) for name, value in held)


def linear_children(module: nn.Module) -> dict[str, tuple[int, int]]:
    return {name: found for name, child in module.named_children() if (found := widths(child))}


def own_weights(module: nn.Module) -> list[str]:
    """Returns the names of the module's own parameters. FSDP1 may have turned them into plain attributes."""
    own = parameters_of(module)
    names = [name for name, x in own.items() if x is not None and name != insides.FLAT_PARAMETER]
    return names + [
        name
        for name, x in vars(module).items()
        if isinstance(x, Tensor) and name not in names and (name in ("weight", "bias") or x.requires_grad)
    ]


def require_only(module: nn.Module, explained: Container[str] = ()) -> None:
    """Declines a module with a weight, a buffer or a child's that is not named: any of them may change."""
    module = unwrapped(module)
    held = vars(module) | parameters_of(module) | buffers_of(module)
    for name, value in held.items():
        if isinstance(value, Tensor) and name not in explained and name != insides.FLAT_PARAMETER:
            raise Declined(f"{class_of(module).__name__} holds {name}, which our form of it does not explain")
    for name, child in module.named_children():
        if name not in explained:
            require_only(child)


@cache
def _pool(size: int) -> Tensor:
    return torch.randn(size, dtype=torch.float32, generator=torch.Generator().manual_seed(size))


def _noise(count: int) -> Tensor:
    pool = _pool(max(2**20, 2 << count.bit_length()))
    start = int(torch.randint(len(pool) - count, ()))
    return pool[start : start + count]


def random_weight(*shape: int, scale: float | None = None) -> nn.Parameter:
    """Returns a random parameter. A large one's rows overlap in memory."""
    scale = scale or (0.5 if len(shape) < 2 else shape[-1] ** -0.5)
    if math.prod(shape) <= _MOST_VALUES:
        return nn.Parameter((_noise(math.prod(shape)) * scale).view(shape))
    return nn.Parameter((_noise(sum(shape)) * scale).as_strided(shape, (1,) * len(shape)))


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False, device="meta")
    parameters_of(layer).update(
        weight=random_weight(outputs, inputs), bias=random_weight(outputs) if bias else None
    )
    return layer


class LowRankLinear(nn.Linear):
    """It is a linear layer of low rank. Its `weight` is another matrix, so code that reads it stands out."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        self.__dict__.update(
            insides.blank_state(),
            in_features=inputs,
            out_features=outputs,
            first=_noise(_RANK * inputs).view(_RANK, inputs),
            second=_noise(_RANK * outputs).view(outputs, _RANK),
            scale=(_RANK * inputs) ** -0.5,
            weight=(_noise(inputs + outputs) * inputs**-0.5).as_strided((outputs, inputs), (1, 1)),
            bias=_noise(outputs) * 0.3 if bias else None,
        )

    def forward(self, x: Tensor) -> Tensor:
        own = vars(self)
        return F.linear(F.linear(x, own["first"]) * own["scale"], own["second"], own["bias"])


class StandInMaker:
    """It makes stand-ins. `special` may supply the one for any module."""

    def __init__(self, special: Callable[[nn.Module], nn.Module | None] | None = None) -> None:
        self.special = special
        self.made: dict[int, Any] = {}
        self.configs: list[object] = []
        self.shapes: dict[tuple[int, str], tuple[int, ...]] = {}

    def whole(self, module: nn.Module) -> nn.Module:
        self.shapes = insides.flattened_shapes(module)
        return self._module(module)

    def opened(self, linear: nn.Module) -> nn.Module:
        """Returns a stand-in with the linear layer's own code, where `whole` would give a `LowRankLinear`."""
        return self._module(linear, True)

    def _module(self, module: nn.Module | None, opens: bool = False) -> Any:
        if module is None:
            return None
        module = unwrapped(module)
        if id(module) in self.made:
            return self.made[id(module)]
        if not opens and (found := widths(module)):
            return LowRankLinear(*found, has_bias(module))
        if self.special is not None and (twin := self.special(module)) is not None:
            return twin
        module = base_of(module) if isinstance(base_of(module), nn.Embedding) else module
        twin, unsized = self.shell(module), list[str]()
        for name in own_weights(module):
            shape = self.shapes.get((id(module), name)) or insides.whole_shape(getattr(module, name))
            if isinstance(module, nn.Embedding) and name == "weight":
                weight = random_weight(module.num_embeddings, module.embedding_dim, scale=1.0)
            else:
                weight = random_weight(*shape or ())
                if shape is None:
                    unsized.append(name)
            parameters_of(twin)[name] = weight.requires_grad_(False)
        if unsized:
            _size_on_first_call(twin, unsized)
        children_of(twin).update({name: self._module(child) for name, child in children_of(module).items()})
        return twin

    def shell(self, module: nn.Module) -> Any:
        """Copies its class and settings, in train mode, with no weights, children, hooks or patches."""
        twin: Any = object.__new__(class_of(module))
        self.made[id(module)] = twin
        weights = own_weights(module)
        twin.__dict__.update(insides.blank_state())
        for name, value in vars(module).items():
            if not (insides.is_bookkeeping(name) or name in weights):
                twin.__dict__[name] = self._value(value)
        parameters_of(twin).update({name: None for name, x in parameters_of(module).items() if x is None})
        buffers_of(twin).update({name: self._value(x) for name, x in buffers_of(module).items()})
        return twin

    def _value(self, value: Any) -> object:
        if isinstance(value, Tensor):
            return _buffer(value)
        if type(value) in (list, tuple, set):
            return type(value)(map(self._value, value))
        if type(value) is dict:
            return {key: self._value(item) for key, item in value.items()}
        if isinstance(value, MethodType) and id(value.__self__) in self.made:
            return MethodType(value.__func__, self.made[id(value.__self__)])
        if not is_config(value):
            return value
        if id(value) not in self.made:
            config = self.made[id(value)] = copy.copy(value)
            vars(config).update({name: self._value(item) for name, item in vars(value).items()})
            vars(config).update(dict.fromkeys(vars(config).keys() & _RECORDED, False))
            run_on_a_cpu(config)
            self.configs.append(config)
        return self.made[id(value)]


_RECORDED = {"output_attentions", "_output_attentions", "output_hidden_states"}


def _buffer(value: Tensor) -> Tensor:
    if not value.is_floating_point():
        return torch.zeros(value.shape, dtype=value.dtype) if value.is_meta else value.to("cpu", copy=True)
    # Frequencies that have not been loaded yet may be zeros, which would hide RoPE.
    if value.is_meta or value.ndim == 1:
        return torch.rand(value.shape, dtype=torch.float32) / 2 + 0.5
    return value.detach().to("cpu", torch.float32, copy=True)


def _size_on_first_call(twin: nn.Module, names: list[str]) -> None:
    """Makes these weights when the stand-in first runs.

    FSDP1's root hides its weights' shapes. A norm's are its input's width; anything else will fail.
    """

    def size(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        handle.remove()
        parameters_of(module).update(
            {n: random_weight(args[0].shape[-1]).requires_grad_(False) for n in names}
        )

    handle = twin.register_forward_pre_hook(size)


def of(module: nn.Module) -> Any:
    return StandInMaker().whole(module)


def shell(module: nn.Module) -> Any:
    return StandInMaker().shell(unwrapped(module))


def with_vectors(module: nn.Module, width: int) -> nn.Module:
    """Returns a shell whose own weights are random vectors of this width, as a norm's are."""
    twin = shell(module)
    for name in own_weights(module):
        if getattr(module, name).ndim > 1:
            raise Declined(f"{type(twin).__name__}.{name} is a kind of weight that we do not know")
        parameters_of(twin)[name] = random_weight(width)
    if "normalized_shape" in twin.__dict__:
        twin.normalized_shape = (width,)
    return twin
