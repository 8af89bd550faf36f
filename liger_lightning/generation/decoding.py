"""This module runs the prompts once, and then one step for each new token.

A step has fixed shapes, never waits for the device, and leaves its results in tensors that outlive it. So
the same function runs on a CPU, and is captured as a CUDA graph on a GPU.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor

from .._compat.transfers import send
from ..ops._attention import Segments
from ..ops._cache import Cache
from ..rewrite.core.declined import Declined
from ..rewrite.runtime.graphs.capture import OnlyReplayable
from ..rewrite.runtime.graphs.pool import Pool
from .passes import Passes
from .request import Generated, Request

# The host launches this many replays before it asks which replies have ended.
_REPLAYS_UNSEEN = 8
# A capture takes as long as many replays, so it needs this many steps ahead of it.
_STEPS_FOR_A_CAPTURE = 8
# Up to this many rows, a replay's time goes into reading weights, and a new capture with fewer gains nothing.
_FREE_ROWS = 64


class _Replies:
    """It holds the replies to one request while they are written."""

    def __init__(self, passes: Passes, request: Request) -> None:
        self.passes, self.request, device = passes, request, request.device
        self.cache = Cache(list(map(len, request.prompts)), request.group, request.steps - 1, device)
        self.tokens = torch.zeros((request.rows, request.steps), dtype=torch.long, device=device)
        self.logprobs = torch.zeros_like(self.tokens, dtype=torch.float32)

    def start(self) -> None:
        """Runs each prompt once, and draws the first token of all its replies."""
        prompts, device = self.request.prompts, self.request.device
        lengths = tuple(map(len, prompts))
        bounds = send(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu"), device)
        ids = send(torch.cat(prompts), device)
        positions = send(torch.cat([torch.arange(length, device="cpu") for length in lengths]), device)
        segments = Segments(bounds, lengths, max(lengths), None, False, cache=self.cache)
        logits = self.passes.logits(ids, positions, segments, bounds[1:] - 1)
        self._choose(logits.repeat_interleave(self.request.group, 0))

    def step(self) -> None:
        """Adds a token to each running reply."""
        cache, rows = self.cache, len(self.cache.rows)
        cu_seqlens = torch.arange(rows + 1, dtype=torch.int32, device=self.request.device)
        segments = Segments(cu_seqlens, (1,) * rows, 1, None, False, replayed=True, cache=cache)
        ids, positions = self.tokens[cache.rows, cache.step], cache.lengths + cache.step
        cache.start_step()
        logits = self.passes.logits(ids, positions, segments)
        cache.end_step()
        self._choose(logits)

    def _choose(self, logits: Tensor) -> None:
        cache, request = self.cache, self.request
        draws, backend = request.draws[cache.rows, cache.step], self.passes.fused.options.backend
        tokens, logprobs = request.sampling.choose(logits, draws, backend)
        self.tokens[cache.rows, cache.step], self.logprobs[cache.rows, cache.step] = tokens, logprobs
        cache.lengths.masked_fill_(request.is_end(tokens), 0)

    def kind_of_step(self) -> Hashable:
        """Returns what, beside the model's state, decides which code a step runs."""
        device = self.request.device
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        return len(self.cache.rows), device, autocast

    def running(self) -> int:
        """Returns how many replies have not ended. It waits for the device, unless none can end."""
        return int(self.cache.lengths.count_nonzero()) if len(self.request.ends) else len(self.cache.rows)

    def drop_ended(self) -> None:
        self.cache.keep(self.cache.lengths.nonzero()[:, 0])


def decode(
    passes: Passes,
    request: Request,
    may_capture: bool,
    captured: set[Hashable],
    on_failed_capture: Callable[[str], None],
) -> Generated:
    """Returns the replies. Their cache and their graphs are freed on return.

    `captured` has the kinds of step that earlier calls have captured from this model, and gains this call's.
    """
    replies, left = _Replies(passes, request), request.steps - 1
    # Making a pool waits for the device. Made first, it lets the capture overlap the prompts' work.
    pool = Pool(request.device) if may_capture and left > _STEPS_FOR_A_CAPTURE else None
    replay: Callable[[], None] | None = None
    replies.start()
    running = request.rows if pool else replies.running()
    while left and running:
        rows = len(replies.cache.rows)
        if replay is None:
            drops = running < rows
        else:
            drops = rows > _FREE_ROWS and 2 * running <= rows and left > 8 * _STEPS_FOR_A_CAPTURE
        if drops:
            replies.drop_ended()
            replay = None
        if replay is not None:
            for _ in range(count := min(left, _REPLAYS_UNSEEN)):
                replay()
            left -= count
        else:
            # The first step of a kind is eager. It compiles the kernels, and fills the caches of constants.
            kind = replies.kind_of_step()
            if pool is None or kind not in captured:
                replies.step()
                left -= 1
            if pool is not None:
                try:
                    # The check doubles a capture's time, so each kind of step has it once.
                    with pool.capture() as graph, nullcontext() if kind in captured else OnlyReplayable():
                        replies.step()
                    replay = graph
                    captured.add(kind)
                    continue  # The first replays queue up behind the prompts' work.
                except (Declined, RuntimeError) as error:
                    pool = None
                    captured.discard(kind)
                    on_failed_capture(str(error).partition("\n")[0])
        running = replies.running()
    return request.result(replies.tokens, replies.logprobs)
