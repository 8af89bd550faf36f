"""This module holds `generate`, which checks a call, chooses how to run it, and splits one too large."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from .._compat.modules import is_fsdp_unit
from .._compat.resharding import reshard
from .._compat.tensors import not_compiled
from .._compat.wrappers import unwrapped
from ..rewrite.core.calls import embedding_of
from ..rewrite.runtime.graphs.runner import release_pools
from . import wrapped
from .general import through_transformers
from .request import Generated, Request, joined, read_ends, read_prompts
from .sampling import Sampling, require_count


@not_compiled
def generate(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    num_return_sequences: int = 1,
    eos_token_id: int | Iterable[int] | None = None,
    generator: torch.Generator | None = None,
) -> Generated:
    """Samples replies from the model's present weights, and returns their `tokens`, `mask` and `logprobs`.

    Prompts may be padded on either side. Row `i * num_return_sequences + j` is reply j to prompt i.
    Temperature 0 is greedy. `logprobs` are `log_softmax(logits / temperature)`, before `top_k` and `top_p`;
    at temperature 0 they are those of the plain logits. Of the model's `generation_config`, only
    `eos_token_id` is read, and only if none is given. With `eos_token_id=[]` no reply ends early.

    If the model is sharded, every rank must call this, each with its own prompts.
    """
    sampling = Sampling(temperature, top_p, top_k)
    require_count("max_new_tokens", max_new_tokens, 1)
    require_count("num_return_sequences", num_return_sequences, 1)
    root = wrapped.without_wrappers(model)
    model = wrapped.generating_module(root)
    prompts = read_prompts(model, input_ids, attention_mask, max_new_tokens)
    device = _device_of(model, input_ids)
    ends = torch.tensor(read_ends(model, eos_token_id), dtype=torch.long, device=device)
    draws = sampling.draw(len(prompts) * num_return_sequences, max_new_tokens, generator).to(device)
    request = Request(prompts, num_return_sequences, sampling, draws, ends)
    if not prompts:  # Other ranks may need this one to run the model.
        request = Request([input_ids.new_zeros(1).long().cpu()], 1, sampling, draws.new_zeros(1, 1, 2), ends)
    with wrapped.at_rest(root):
        result = _sample(root, model, request)
    if not prompts:
        return Generated(*(x[:0, :0] for x in result))
    if not result.logprobs.isfinite().all():
        raise FloatingPointError(
            "The model's logits hold NaN or infinity, so no token can be drawn. Check whether training has "
            "diverged, or whether float16 has overflowed."
        )
    return result


def _device_of(model: nn.Module, input_ids: Tensor) -> torch.device:
    """Returns the device that takes the tokens. Weights that wait on the host, or on none, do not tell."""
    device = next(embedding_of(model).parameters(), input_ids).device
    return input_ids.device if device.type in ("cpu", "meta") else device


def _sample(root: nn.Module, model: nn.Module, request: Request) -> Generated:
    _say_slow("it has no decoding step of its own for this model")
    if not wrapped.needs_other_ranks(root):
        return _in_parts(partial(through_transformers, model, in_step=False), request)
    run = partial(through_transformers, model, request, in_step=True)
    result = wrapped.inside_a_call(root, run) if is_fsdp_unit(unwrapped(root)) else run()
    reshard(root)
    return result


def _say_slow(reason: str) -> None:
    warnings.warn(f"liger_lightning: generate goes through transformers, because {reason}.", stacklevel=1)


def _in_parts(run: Callable[[Request], Generated], request: Request) -> Generated:
    """Runs the request whole if it fits. Its halves give the same tokens, since the draws are made."""
    try:
        return run(request)
    except torch.OutOfMemoryError:
        has_made_room = release_pools()
        if request.rows == 1 and not has_made_room:
            raise
    # This is outside the handler, whose traceback holds the first try's cache.
    return joined([_in_parts(run, part) for part in ([request] if has_made_room else request.halves())])
