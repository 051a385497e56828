"""The default generator, switched between a stream that the ranks share and streams of their own.

All that the next seed depends on is in the generator's own state. So activation checkpointing, which restores that
state, replays the same numbers.
"""

import hashlib
from collections.abc import Iterable, Sequence

import torch
from torch.compiler import is_compiling

from codegen.plan.records import AXES
from codegen.runtime.collectives.generators import generator_for
from codegen.runtime.sharding.axis import Axis

# A seed's top byte marks a rank's own stream, and holds a bit for each axis across which it differs.
ALL_AXES = 2 ** len(AXES) - 1
_MARK, _BASE_BITS = 0b01011000 & ~ALL_AXES, 56


class Streams:
    def __init__(self, axes: Sequence[Axis]) -> None:
        self.active, self.device = False, torch.device("cpu")
        self._ranks = {axis_bits([axis.name]): axis.rank for axis in axes}

    def switch(self, own: int, among: int = ALL_AXES) -> None:
        """From here on, draw differently across the axes in `own`. Those outside `among` stay as they are."""
        if is_compiling() or not self.active:
            return
        generator = generator_for(self.device)
        seed = generator.initial_seed()
        earlier = seed >> _BASE_BITS & ALL_AXES if seed >> _BASE_BITS & ~ALL_AXES == _MARK else 0
        own = (own | earlier & ~among) & sum(self._ranks)
        if own == earlier:
            return
        # How much each rank drew from its own stream must not count.
        base = _hashed((seed ^ self._offset(earlier)) % 2**_BASE_BITS) if earlier else self.digest()
        generator.manual_seed((_MARK | own) << _BASE_BITS | base ^ self._offset(own) if own else base)

    def unmark(self) -> None:
        """A seed of the user's must not pass for a marked one."""
        if generator_for(self.device).initial_seed() >> _BASE_BITS:
            generator_for(self.device).manual_seed(self.digest())

    def digest(self) -> int:
        return _hashed(generator_for(self.device).get_state().numpy().tobytes())

    def _offset(self, own: int) -> int:
        return _hashed([rank for bit, rank in self._ranks.items() if own & bit])


def _hashed(value: object) -> int:
    data = value if isinstance(value, bytes) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=_BASE_BITS // 8).digest())


def axis_bits(axes: Iterable[str]) -> int:
    return sum({1 << AXES.index(axis) for axis in axes})
