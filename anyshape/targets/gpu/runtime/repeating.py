"""Making the last call again with next to no Python, which would take longer than a small model's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape.targets.gpu.runtime import launcher
from anyshape.targets.gpu.runtime.graphs import Graph
from anyshape.targets.gpu.runtime.memory import Lease
from anyshape.targets.gpu.runtime.transfers import Crossing

_NOTHING = Crossing([], (0, 0, 0), None)


class Repeat:
    """Serves the calls that equal `call`, until another comes. Its tensors are all on the device, or all cross the bus.

    It holds the `leases` on the device memory that they cross to and from.
    """

    def __init__(
        self,
        call: object,
        graph: Graph,
        producer: int,
        sent: Crossing = _NOTHING,
        received: Crossing = _NOTHING,
        leases: Sequence[Lease] = (),
    ) -> None:
        self.call, self._graph, self._sent, self._received, self._leases = call, graph, sent, received, leases
        words = graph.queue.words
        words[launcher.PRODUCER] = producer
        words[launcher.SEND : launcher.RECEIVE + 3] = [*sent.copy, *received.copy]

    def __call__(self, inputs: Sequence[Any], out: Sequence[Any] | None, wait: bool) -> list[Any]:
        for view, x in zip(self._sent.views, inputs):
            view[...] = x
        self._graph.repeat(wait)
        return [view.copy() for view in self._received.views] if out is None else list(out)
