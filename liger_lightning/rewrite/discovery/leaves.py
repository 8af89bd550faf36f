"""This module finds the single modules of a model that can be rewritten, and rewrites them."""

from collections.abc import Iterator

from torch import nn

from ..._compat.modules import flattened_shapes
from ..._compat.wrappers import unwrapped
from ..core.declined import Declined
from ..core.options import Options
from ..core.patch import install, require_unpatched
from ..core.stats import Stats
from ..modules.registry import leaf_kinds
from ..probing.stand_in import base_of


def rewrite_leaves(model: nn.Module, options: Options, stats: Stats) -> Iterator[tuple[str, str, str | None]]:
    """Yields each candidate's kind and path, and the reason if it was declined."""
    modules = [(path, module) for path, module in model.named_modules() if unwrapped(module) is module]
    shapes, owned = flattened_shapes(model), set[nn.Module]()
    for kind in leaf_kinds():
        tried = set[nn.Module]()  # peft's wrapper speaks for the module inside it.
        for path, module in modules if getattr(options, kind.name) else ():
            if module in owned or not kind.is_candidate(module) or base_of(module) in tried:
                continue
            tried.add(base_of(module))
            try:
                require_unpatched(module)
                part, recognise = kind.part(module) or (module, kind.recognise)
                require_unpatched(part)
                leaf = kind.rewrite(kind.name, recognise, recognise(part, shapes), options, stats)
                install(part, leaf, options)
                owned.add(part)
                owned.update(map(unwrapped, module.children()) if kind.owns_children else ())
                yield kind.name, path, None
            except Declined as reason:
                yield kind.name, path, str(reason)
