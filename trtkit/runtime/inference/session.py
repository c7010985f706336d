"""One context's calls of `Engine.infer`: where each tensor goes, and when a CUDA graph can stand for the engine."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.names import suggest
from trtkit.core.shapes import Dims, show
from trtkit.runtime.cuda.interop import Borrowed, borrow, stream_handle
from trtkit.runtime.inference.execution import Binding, Execution, require_convertible
from trtkit.runtime.inference.gpu_tensor import ResultPool
from trtkit.runtime.inference.loading import LoadedEngine
from trtkit.runtime.inference.staging import Copier
from trtkit.runtime.log import collect_errors

log = logging.getLogger(__name__)

ALIGNMENT = 256  # that of IExecutionContext::setTensorAddress, in NvInferRuntime.h
MOST_GRAPHS = 16  # room for a ring of buffers, and a bound on the memory of graphs whose addresses never return

Tensor = Borrowed | NDArray[Any]
Addresses = tuple[int, ...]


class Session:
    """Runs one context's calls. Use it inside `with engine.device.active():`, and from one thread at a time."""

    def __init__(self, engine: LoadedEngine, index: int, cuda_graph: bool) -> None:
        self.engine, self._index, self._capturing = engine, index, cuda_graph
        self._device = engine.device.plain()  # pycuda knows nothing of the caller's streams
        self._open_context()
        self._pool, self._copier = ResultPool(self._device, index), Copier()
        self._types = {spec.name: spec.dtype for spec in (*engine.inputs, *engine.outputs)}
        # A graph for each set of addresses at the present shapes, or 0 for those that have come only once.
        self._graphs: dict[Addresses, int] = {}
        self._most_graphs = MOST_GRAPHS if engine.backend.can.graphs_share_a_context else 1

    def _open_context(self) -> None:
        self._execution = execution = Execution(self.engine)
        execution.shorten_markers()
        self._shapes: dict[str, Dims] | None = None
        self._checked: object = None
        self._reads_shapes = any(each.on_host for each in (*execution.inputs.values(), *execution.outputs.values()))

    def run(
        self, feed: Mapping[str, Any], outputs: Mapping[str, Any], callers_stream: object, to_host: bool
    ) -> dict[str, Any]:
        """Run once. The results are on the GPU if any of the caller's tensors is, unless they go `to_host`."""
        execution, pool, own = self._execution, self._pool, callers_stream is None
        stream = execution.stream if own else stream_handle(callers_stream)
        inputs = {name: self._input(name, value, stream, own) for name, value in feed.items()}
        targets = {name: self._target(name, value, stream, own) for name, value in outputs.items()}
        lent = {name: each for name, each in (inputs | targets).items() if type(each) is Borrowed}
        # Buffers of our own may be rewritten or moved, and so must be out of use.
        staged = len(lent) < len(inputs) + len(targets) or any(each.pointer % ALIGNMENT for each in lent.values())
        pool.after_last_call(None if staged or own else stream)
        self._set_shapes(inputs)
        self._check(inputs, targets)
        self._check_memory(lent)
        results: dict[str, Any] = dict.fromkeys(execution.outputs)
        on_gpu = bool(lent) and not to_host
        lenders = {each.after for each in lent.values() if each.after}
        for lender in lenders:
            pool.order(stream, lender)
        try:
            addresses = [self._send(binding, inputs[name], stream) for name, binding in execution.inputs.items()]
            for name, binding in execution.outputs.items():
                if name in execution.data_dependent:
                    addresses.append(0)
                elif on_gpu and name not in targets and not binding.on_host:
                    results[name] = pool.take(name, binding.shape, binding.dtype, stream, callers_stream)
                    addresses.append(results[name].pointer)
                else:
                    addresses.append(_direct(targets.get(name)) or binding.reserve(binding.nbytes))
            repeated = self._launch(tuple(addresses), stream)
            for name, binding in execution.outputs.items():
                if on_gpu and name in execution.data_dependent:
                    self._device.synchronize(stream)  # for its shape
                    results[name] = pool.take(name, binding.shape, binding.dtype, stream, callers_stream)
                    self._device.copy(results[name].pointer, binding.pointer, binding.nbytes, stream)
                elif name in lent:
                    results[name] = outputs[name]
                    if not _direct(lent[name]):
                        self._device.copy(lent[name].pointer, binding.pointer, binding.nbytes, stream)
                elif results[name] is None and binding.nbytes and not binding.on_host:
                    self._device.download(binding.host(), binding.pointer, stream)
        except BaseException:
            self._leave_running(stream, lenders)
            raise
        if own or repeated or any(each is None for each in results.values()):
            self._device.synchronize(stream)
        else:
            self._leave_running(stream, lenders)
        for name, result in results.items():
            if result is None:
                results[name] = self._receive(execution.outputs[name], outputs.get(name))
        if repeated:
            self._capture(tuple(addresses))
        return results

    def _leave_running(self, stream: int, lenders: set[int]) -> None:
        """Hold the streams that own the tensors until this call's work is done, as the CUDA Array Interface asks."""
        self._pool.leave_running(stream)
        for lender in lenders - {stream}:
            self._pool.after_last_call(lender)

    def _input(self, name: str, value: object, stream: int, own: bool) -> Tensor:
        return borrow(value, f"Input '{name}'", stream, own) or np.asarray(value)

    def _target(self, name: str, value: object, stream: int, own: bool) -> Tensor:
        if name not in self._execution.outputs:
            raise InputError(f"The engine has no output '{name}'. {suggest(name, self._execution.outputs)}")
        if isinstance(value, np.ndarray) and value.flags.writeable:
            return value
        if (lent := borrow(value, f"Output '{name}'", stream, own)) and lent.writable:
            return lent
        raise InputError(f"Output '{name}' must be a GPU tensor or a numpy array that can be written.")

    def _set_shapes(self, inputs: Mapping[str, Tensor]) -> None:
        execution, shapes = self._execution, {name: each.shape for name, each in inputs.items()}
        if shapes == self._shapes and not self._reads_shapes:
            return
        # TensorRT keeps state for the shapes in the context, which the graphs of other shapes would find changed.
        self._shapes = self._checked = None
        self._forget_graphs()
        execution.require_names(inputs)
        if self._reads_shapes or execution.profile_for(shapes) != execution.profile:
            self._pool.after_last_call(None)
            execution.choose_profile(inputs)
            self._device.synchronize(execution.stream)
        for name, binding in execution.inputs.items():
            execution.set_shape(name, shapes[name])
            if binding.on_host and isinstance(array := inputs[name], np.ndarray):
                execution.stage(name, array)
            elif binding.on_host:
                raise InputError(f"Input '{name}' holds a shape, which TensorRT reads on the host. Give an array.")
        execution.find_output_shapes()
        self._shapes = shapes

    def _check(self, inputs: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
        execution = self._execution
        for name, tensor in inputs.items():
            if isinstance(tensor, np.ndarray):
                require_convertible(name, tensor, execution.inputs[name].dtype)
            elif tensor.dtype != self._types[name]:
                raise InputError(
                    f"Input '{name}' is {tensor.dtype}, but the engine takes {self._types[name]}. "
                    "A tensor on the GPU is used as it is, so convert it first."
                )
        for name, tensor in targets.items():
            binding = execution.outputs[name]
            if name in execution.data_dependent or (binding.on_host and isinstance(tensor, Borrowed)):
                raise InputError(f"Output '{name}' cannot be given: it holds a shape, or its own depends on the data.")
            if tensor.dtype != self._types[name] or tensor.shape != binding.shape:
                raise InputError(
                    f"Output '{name}' is {tensor.dtype} {show(tensor.shape)}, "
                    f"but the engine gives {binding.dtype} {show(binding.shape)}."
                )

    def _check_memory(self, lent: Mapping[str, Borrowed]) -> None:
        """Check that the caller's tensors are on this GPU, and that no output lies over another tensor."""
        if (signature := [(name, each.pointer, each.device) for name, each in lent.items()]) == self._checked:
            return
        sizes = {name: each.nbytes for name, each in (self._execution.inputs | self._execution.outputs).items()}
        spans = {name: (each.pointer, each.pointer + sizes[name]) for name, each in lent.items() if sizes[name]}
        for name, (start, end) in spans.items():
            device = self._device.device_of(start) if lent[name].device is None else lent[name].device
            if device != self._index:
                place = "in no GPU's memory" if device is None else f"on GPU {device}"
                raise InputError(f"The tensor for '{name}' is {place}, but the engine is on GPU {self._index}.")
            for other, (low, high) in spans.items() if name in self._execution.outputs else ():
                if other != name and start < high and low < end:
                    raise InputError(f"Output '{name}' shares memory with '{other}'. Give it a tensor of its own.")
        self._checked = signature

    def _send(self, binding: Binding, tensor: Tensor, stream: int) -> int:
        """Put an input where the engine can read it, and return that address."""
        if address := _direct(tensor):
            return address
        address = binding.reserve(binding.nbytes)
        if isinstance(tensor, Borrowed):
            self._device.copy(address, tensor.pointer, binding.nbytes, stream)
        elif not binding.on_host:
            sent = 0
            for piece in self._copier.copy(binding.host(), tensor):
                self._device.upload(address + sent, piece, stream)
                sent += piece.nbytes
        return address

    def _receive(self, binding: Binding, target: NDArray[Any] | None) -> NDArray[Any]:
        array = np.empty(binding.shape, binding.dtype) if target is None else target
        for _ in self._copier.copy(array, binding.host()) if binding.nbytes else ():
            pass
        return array

    def _launch(self, addresses: Addresses, stream: int) -> bool:
        """Queue the engine's work. Return whether these addresses have come before, and should get a graph."""
        execution, graph = self._execution, self._graphs.pop(addresses, None)
        self._graphs[addresses] = graph or 0
        if graph:
            self._device.launch_graph(graph, stream)
            return False
        if len(self._graphs) > self._most_graphs and (oldest := self._graphs.pop(next(iter(self._graphs)))):
            self._device.free_graph(oldest)
        for name, address in zip((*execution.inputs, *execution.outputs), addresses, strict=True):
            if address and not execution.context.set_tensor_address(name, address):
                raise TrtkitError(f"TensorRT refuses the address of '{name}'.")
        execution.enqueue(stream)
        return graph is not None and self._capturing and not execution.data_dependent

    def _capture(self, addresses: Addresses) -> None:
        """Capture a graph, straight after a run with these addresses has done what a capture does not allow."""
        execution = self._execution
        try:
            with collect_errors(quiet=True):
                self._graphs[addresses] = self._device.capture(execution.stream, execution.enqueue)
        except TrtkitError as error:
            log.debug("The engine runs without a CUDA graph: %s", error)
            self._capturing = False
            self._forget_graphs()
            execution.close()  # which may have been stopped half-way
            self._open_context()

    def _forget_graphs(self) -> None:
        for graph in filter(None, self._graphs.values()):
            self._device.free_graph(graph)  # CUDA defers this until the launches in flight have ended
        self._graphs.clear()

    def close(self) -> None:
        try:
            self._pool.close()
        finally:
            self._copier.close()
            self._forget_graphs()
            self._execution.close()


def _direct(tensor: Tensor | None) -> int:
    """Return the address of a caller's tensor that the engine can use in place, or 0. A slice may be badly aligned."""
    return tensor.pointer if type(tensor) is Borrowed and not tensor.pointer % ALIGNMENT else 0
