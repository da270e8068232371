"""Run a function of tensors as a CUDA graph: one launch instead of thousands."""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

EAGER_CALLS = 2
_MOST_GRAPHS = 2  # a whole batch's, and the short last one's
_Recording = tuple[torch.cuda.CUDAGraph, list[Tensor], Any]  # a graph, its inputs and its output


def _key(inputs: tuple[Tensor, ...]) -> object:
    return tuple(x.shape for x in inputs)


class Replayed:
    """Calls `function` eagerly the first times it meets a shape, then records it, then replays it.

    The eager calls are real ones, so a training step needs no state restored after warming up.
    A replay runs no Python: whatever changes between calls must be a tensor argument, or a tensor
    changed in place. The graphs share their memory, so any call overwrites what a replay returned.

    If recording fails, `failed` is told why. Unless it raises, the calls go on eagerly.
    """

    def __init__(self, function: Callable[..., Any], failed: Callable[[Exception], None]) -> None:
        self.function, self.failed, self.stream = function, failed, torch.cuda.Stream()
        self.calls: Counter[object] = Counter()
        self.recordings: dict[object, _Recording] = {}
        self.room = _MOST_GRAPHS

    def __call__(self, *inputs: Tensor) -> Any:
        key, is_due = _key(inputs), self.will_record(*inputs)
        self.calls[key] += 1
        if is_due:
            self._try_to_record(key, *inputs)
        if key not in self.recordings:
            return self.eagerly(*inputs)
        graph, slots, output = self.recordings[key]
        for slot, x in zip(slots, inputs, strict=True):
            slot.copy_(x)
        graph.replay()
        return output

    def _has_room(self, key: object) -> bool:
        return key not in self.recordings and key in list(self.calls)[: self.room]

    def will_record(self, *inputs: Tensor) -> bool:
        """Tell whether the next call with these inputs makes a recording."""
        return self._has_room(key := _key(inputs)) and self.calls[key] >= EAGER_CALLS

    def eagerly(self, *inputs: Tensor) -> Any:
        if self._has_room(_key(inputs)):
            self.recordings.clear()  # an eager call cannot use their memory, and needs as much
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            output = self.function(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return output

    def forget(self) -> None:
        """Drop the recordings, because the code has changed."""
        if self.recordings:
            self.calls, self.recordings = Counter(), {}

    def _try_to_record(self, key: object, *inputs: Tensor) -> None:
        try:
            self.recordings[key] = self._record(self.function, *inputs)
        except Exception as error:
            # The failed graph takes the stream's cuBLAS workspace with it, which the other graphs
            # would go on using (pytorch#193402).
            self.room, self.recordings = 0, {}
            # A failed recording can leave torch's generator recording; a whole one ends that.
            # Before torch 2.8, none could begin after a failure.
            with contextlib.suppress(Exception):
                self._record(torch.clone, inputs[0])
            self.failed(error)

    def _record(self, function: Callable[..., Any], *inputs: Tensor) -> _Recording:
        gc.collect()  # an old graph must not be freed in the middle of a recording
        graph, slots = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
        pool = next((other.pool() for other, *_ in self.recordings.values()), None)
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # which a failure would not restore
            torch.cuda.graph(graph, pool=pool, stream=self.stream),
        ):
            return graph, slots, function(*slots)
