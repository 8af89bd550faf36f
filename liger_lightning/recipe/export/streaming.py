"""Runs a model whose weights visit the device one module at a time, in any dtype."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from ..._compat.transformers import run_on_a_cpu
from ..data.feed import Batch

Fetch = Callable[[Tensor, torch.dtype], Tensor]


def logits_of(model: nn.Module, batch: Batch, device: torch.device) -> Tensor:
    """Returns the logits of the batch's real tokens, in fp32 on the host."""
    inputs = {name: values.to(device) for name, values in batch.items()}
    with torch.no_grad():
        logits = model(**inputs, use_cache=False).logits
        return logits[inputs["attention_mask"][:, -logits.shape[1] :].bool()].float().cpu()


class StreamedModel:
    """Takes over `model`. `fetch` turns one of its weights into a new tensor on the device, in a dtype."""

    def __init__(self, model: nn.Module, device: torch.device, fetch: Fetch) -> None:
        self._model, self._device, self._fetch = model.eval(), device, fetch
        self._owner = 0
        self._copies: dict[Tensor, Tensor] = {}
        # transformers takes a model's device and dtype from its first parameter, and moves images there.
        self._first = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
        self._begin(torch.float32, 0.0)
        lent: set[nn.Module] = set()
        for module in list(model.modules()):
            if hasattr(config := vars(module).get("config"), "model_type"):
                run_on_a_cpu(config)  # Flash attention takes no fp32.
            if hasattr(module, "parameter_name") and (base := _innermost(module)) not in lent:
                lent.add(base)
                self._lend_during(module, base)
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                dtype = torch.float32 if buffer.is_floating_point() else None
                setattr(module, name, buffer.to(device, dtype, copy=True))
            own = list(module.named_parameters(recurse=False, remove_duplicate=False))
            for name, _ in () if module in lent else own:
                parametrize.register_parametrization(
                    module, name, _WeightReader(self.read, id(module)), unsafe=True
                )
            if isinstance(module, PreTrainedModel):
                module.register_parameter("streamed_to", self._first)

    def logits(self, batch: Batch, dtype: torch.dtype = torch.float32, noise: float = 0.0) -> Tensor:
        """Computes in `dtype`, with each weight moved at random by up to the share `noise` of itself."""
        self._begin(dtype, noise)
        try:
            with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
                return logits_of(self._model, batch, self._device)
        finally:
            self._copies.clear()

    def read(self, owner: int, weight: Tensor) -> Tensor:
        """Returns a weight's copy, which lasts while its module runs, since each expert may read it again."""
        if owner != self._owner:
            self._owner, self._copies = owner, {}
        if weight not in self._copies:
            copy = self._copies[weight] = self._fetch(weight, self._dtype)
            if self._noise and copy.is_floating_point():
                low, high = 1 - self._noise, 1 + self._noise
                copy *= torch.empty_like(copy).uniform_(low, high, generator=self._generator)
        return self._copies[weight]

    def _begin(self, dtype: torch.dtype, noise: float) -> None:
        self._dtype, self._noise = dtype, noise
        self._first.data = self._first.data.to(dtype)
        self._generator = torch.Generator(self._device).manual_seed(0)
        self._owner, self._copies = 0, {}

    def _lend_during(self, wrapper: nn.Module, base: nn.Module) -> None:
        """Serves `target_parameters`, where peft's parametrization would pile up on ours with each call."""
        stored = dict(base.named_parameters(recurse=False))

        def hold(weights: Mapping[str, Tensor]) -> None:
            for name, weight in weights.items():
                setattr(base, name, nn.Parameter(weight, requires_grad=False))

        wrapper.register_forward_pre_hook(
            lambda *_: hold({name: self.read(id(base), x) for name, x in stored.items()})
        )
        wrapper.register_forward_hook(lambda *_: hold(stored))


def _innermost(wrapper: nn.Module) -> nn.Module:
    """Returns the layer under peft's wrappers."""
    while hasattr(wrapper, "base_layer"):
        wrapper = wrapper.get_submodule("base_layer")
    return wrapper


class _WeightReader(nn.Module):
    """This parametrization stands in for each read of a weight."""

    def __init__(self, read: Callable[[int, Tensor], Tensor], owner: int) -> None:
        super().__init__()
        self._read, self._owner = read, owner

    def forward(self, weight: Tensor) -> Tensor:
        return self._read(self._owner, weight)
