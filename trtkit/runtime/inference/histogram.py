"""Histograms of an engine's tensors, counted where they are: on the GPU."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.runtime.inference.execution import Binding, Execution
from trtkit.runtime.inference.loading import LoadedEngine

BINS = 1 << 15  # histogram.cu counts by the top 15 bits of a float32 magnitude, and the CPU does as it does
_ROW_BYTES = (BINS + 1) * 8
_ENTRY_BYTES = 3 * 8  # a Tensor of histogram.cu
_THREADS = 512  # in a block


@contextmanager
def counting(engine: LoadedEngine, names: Sequence[str]) -> Iterator["Counter"]:
    """Yield a counter of those float32 inputs and outputs."""
    with engine.device.active(), ExitStack() as stack:
        yield Counter(engine, names, stack)


class Counter:
    """Counts the magnitudes in tensors. `add` does not wait, so one batch is uploaded while another is counted."""

    def __init__(self, engine: LoadedEngine, names: Sequence[str], stack: ExitStack) -> None:
        device = self._device = engine.device
        self._ptx = files(__package__).joinpath("histogram.ptx").read_text()
        self._share = engine.gpu.multiprocessors
        self._rows = {name: row for row, name in enumerate(names)}
        self._shapes: list[tuple[int, ...]] = []
        self._listed: dict[int, list[tuple[int, int, int]]] = {}
        memory = [device.allocate(len(names) * size) for size in (_ROW_BYTES, _ENTRY_BYTES, _ENTRY_BYTES)]
        self._table, self._input_list, self._output_list = memory
        for pointer in memory:
            stack.callback(device.free, pointer)
        self._copies = device.owned_stream(stack)
        self._uploaded, self._consumed = device.owned_event(stack), device.owned_event(stack)
        self._execution = Execution(engine)
        stack.callback(self._execution.close)
        device.zero(self._table, len(names) * _ROW_BYTES, self._execution.stream)

    def add(self, feed: Mapping[str, NDArray[Any]]) -> None:
        device, execution = self._device, self._execution
        shapes = [array.shape for array in feed.values()]
        # An input that lives on the host holds a shape, so its values may change the outputs' sizes.
        if shapes == self._shapes and not any(binding.on_host for binding in execution.inputs.values()):
            device.wait(self._uploaded)  # the pinned memory is free again
            for name, binding in execution.inputs.items():
                np.copyto(binding.host(), feed[name], casting="unsafe")
        else:
            device.synchronize(execution.stream)  # buffers may be about to move
            execution.bind(feed)
        self._shapes = shapes
        execution.upload(self._copies)
        device.record(self._uploaded, self._copies)
        device.order_after(execution.stream, self._uploaded)
        self._count(execution.inputs, self._input_list)
        execution.enqueue()
        device.record(self._consumed, execution.stream)
        device.order_after(self._copies, self._consumed)
        self._count(execution.outputs, self._output_list)

    def _count(self, bindings: Mapping[str, Binding], address: int) -> None:
        """Count all the tensors in one launch, since a launch each would take the host longer than the GPU."""
        device, stream = self._device, self._execution.stream
        tensors = [
            (binding.pointer, binding.nbytes // 4, self._table + self._rows[name] * _ROW_BYTES)
            for name, binding in bindings.items()
            if name in self._rows
        ]
        if not tensors:
            return
        if tensors != self._listed.get(address):
            self._listed[address] = tensors
            entries = np.array(tensors, np.uint64)
            device.upload(address, entries, stream)
            device.synchronize(stream)
        arguments = np.uint64(address), np.uint32(self._share)
        device.launch(self._ptx, "count", len(tensors) * self._share, _THREADS, arguments, stream)

    def totals(self) -> dict[str, tuple[NDArray[np.int64], float]]:
        """Return each tensor's counts and its largest finite magnitude."""
        table = np.empty((len(self._rows), BINS + 1), np.int64)
        self._device.download(table, self._table, self._execution.stream)
        self._device.synchronize(self._execution.stream)
        peaks = table[:, BINS].astype(np.uint32).view(np.float32)
        return {name: (table[row, :BINS], float(peaks[row])) for name, row in self._rows.items()}
