"""This module holds `generate`, which checks a call, chooses how to run it, and splits one too large."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.modules import is_fsdp_unit
from .._compat.resharding import reshard
from .._compat.tensors import not_compiled
from .._compat.wrappers import unwrapped
from ..rewrite.core.calls import embedding_of
from ..rewrite.core.declined import Declined
from ..rewrite.pickles import rewrite_if_copied
from ..rewrite.runtime.graphs.pool import Pool
from ..rewrite.runtime.graphs.runner import release_pools
from . import wrapped
from .decoding import decode
from .evidence import require_decodable, unknown_code
from .general import through_transformers, without_cache
from .passes import Passes
from .request import Generated, Request, joined, read_ends, read_prompts
from .sampling import Sampling, require_count
from .transformers_checks import has_wrong_cache, planned_for_left_padding, takes_left_padding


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
    generator: torch.Generator | Sequence[torch.Generator] | None = None,
) -> Generated:
    """Samples replies from the model's present weights, and returns their `tokens`, `mask` and `logprobs`.

    Prompts may be padded on either side. Row `i * num_return_sequences + j` is reply j to prompt i.
    Temperature 0 is greedy. `logprobs` are `log_softmax(logits / temperature)`, before `top_k` and `top_p`;
    at temperature 0 they are those of the plain logits. Of the model's `generation_config`, only
    `eos_token_id` is read, and only if none is given. With `eos_token_id=[]` no reply ends early.

    The replies depend on `generator` alone, which may be a list with one for each prompt. Without one they
    draw on torch's generator for the CPU. If the model is sharded, every rank must call this.
    """
    sampling = Sampling(temperature, top_p, top_k)
    require_count("max_new_tokens", max_new_tokens, 1)
    require_count("num_return_sequences", num_return_sequences, 1)
    root = wrapped.without_wrappers(model)
    model = wrapped.generating_module(root)
    # A walk through a model with adapters takes as long as a token, so its list is handed on.
    modules = list(model.modules())
    everything = modules if root is model else list(root.modules())
    prompts = read_prompts(modules, input_ids, attention_mask, max_new_tokens)
    device = _device_of(model, input_ids)
    ends = torch.tensor(read_ends(model, eos_token_id), dtype=torch.long, device=device)
    draws = _draws(sampling, len(prompts), num_return_sequences, max_new_tokens, generator).to(device)
    request = Request(prompts, num_return_sequences, sampling, draws, ends)
    if not prompts:  # Other ranks may need this one to run the model.
        request = request.idle()
    with wrapped.at_rest(everything):
        is_sharded = wrapped.needs_other_ranks(everything)
        result = _with_other_ranks(root, modules, request) if is_sharded else _alone(modules, request)
    if not prompts:
        return Generated(*(x[:0, :0] for x in result))
    if not result.logprobs.isfinite().all():
        raise FloatingPointError(
            "The model's logits hold NaN or infinity, so no token can be drawn. Check whether training has "
            "diverged, or whether float16 has overflowed."
        )
    return result


def _draws(
    sampling: Sampling,
    prompts: int,
    group: int,
    steps: int,
    generator: torch.Generator | Sequence[torch.Generator] | None,
) -> Tensor:
    given = generator if isinstance(generator, Sequence) else [generator]
    if generator is not None and not all(isinstance(own, torch.Generator) for own in given):
        raise ValueError(
            f"generator={generator!r:.60} is no torch.Generator, and no list of them. For a seed, give "
            "torch.Generator().manual_seed(seed)."
        )
    if not isinstance(generator, Sequence):
        return sampling.draw(prompts * group, steps, generator)
    if len(generator) != prompts:
        raise ValueError(f"{len(generator)} generators came for {prompts} prompts. Give one for each.")
    return torch.cat([sampling.draw(group, steps, own) for own in generator] or [torch.zeros(0, steps, 2)])


def _device_of(model: nn.Module, input_ids: Tensor) -> torch.device:
    """Returns the device that takes the tokens. Weights that wait on the host, or on none, do not tell."""
    device = next(embedding_of(model).parameters(), input_ids).device
    return input_ids.device if device.type in ("cpu", "meta") else device


def _with_other_ranks(root: nn.Module, modules: list[nn.Module], request: Request) -> Generated:
    _warn("goes through transformers", "the model is sharded")
    in_step = partial(through_transformers, modules[0], in_step=True)
    # No probe runs here, since each of its forwards would gather the weights.
    may_pad = planned_for_left_padding(modules, request)
    calls = 1 if may_pad else len(set(map(len, request.prompts)))
    most = torch.tensor(calls, device=request.device)
    dist.all_reduce(most, dist.ReduceOp.MAX)

    def run() -> Generated:
        result = in_step(request) if may_pad else _by_length(in_step, request)
        for _ in range(calls, int(most)):
            in_step(request.idle())
        return result

    result = wrapped.inside_a_call(root, run) if is_fsdp_unit(unwrapped(root)) else run()
    reshard(root)
    return result


def _alone(modules: list[nn.Module], request: Request) -> Generated:
    try:
        return _on_our_ops(modules, request)
    except Declined as reason:
        _warn("goes through transformers", str(reason))
    if has_wrong_cache(modules[0], request):
        _warn("runs a whole forward for each token", "the model's cached steps give other logits")
        return _by_length(partial(_in_parts, partial(without_cache, modules[0])), request)
    run = partial(_in_parts, partial(through_transformers, modules[0], in_step=False))
    is_ragged = len(set(map(len, request.prompts))) > 1
    return (
        _by_length(run, request) if is_ragged and not takes_left_padding(modules, request) else run(request)
    )


def _on_our_ops(modules: list[nn.Module], request: Request) -> Generated:
    for module in modules:
        rewrite_if_copied(module)
    passes, unknown = Passes(modules), unknown_code(modules, request.device)
    say_eager = partial(_warn, "decodes without a CUDA graph")
    wants_graphs = bool(passes.fused.options.graphs) and Pool.serves(request.device)

    def once(part: Request) -> Generated:
        captured = require_decodable(passes, part, unknown is None).captured
        if wants_graphs and unknown:
            say_eager(unknown)
        return decode(passes, part, wants_graphs and not unknown, captured, say_eager)

    def run(part: Request) -> Generated:
        try:
            return once(part)
        except torch.OutOfMemoryError:
            if not passes.weights.give_way():
                raise
        return once(part)

    try:
        return _in_parts(run, request)
    except torch.OutOfMemoryError:
        pass  # The error would keep the weights' casts alive.
    raise Declined("one reply does not fit in memory beside our casts of the weights")


def _warn(what: str, reason: str) -> None:
    warnings.warn(f"liger_lightning: generate {what}, because {reason}.", stacklevel=1)


def _by_length(run: Callable[[Request], Generated], request: Request) -> Generated:
    """Runs the prompts of each length together, so that none is padded."""
    lengths = torch.tensor(list(map(len, request.prompts)), device="cpu")
    alike = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
    result = joined([run(request.only(prompts)) for prompts in alike])
    order = request.rows_of(torch.cat(alike)).argsort()
    return Generated(*(x[order] for x in result))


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
