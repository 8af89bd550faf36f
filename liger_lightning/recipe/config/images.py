"""Defines the keys of a recipe's `images` section.

docs/images.md is the manual for this file.
"""

from dataclasses import dataclass, field
from typing import Annotated

from .parse import Section, Within
from .values import Count


@dataclass(kw_only=True)
class Images(Section):
    train_tower: bool = False
    processor_kwargs: dict[str, object] = field(default_factory=dict)
    # Pillow itself refuses a little more than the upper bound.
    pixel_limit: Annotated[int, Within("a whole number up to 178000000", 1, 178_000_000)] = 80_000_000
    fetch_urls: bool = False
    workers: Count = 4
