"""A stand-in for a loaded engine, since no TensorRT without a GPU runs one.

onnxruntime computes the model that the engine's record names, and the host's memory plays the device's.
"""

import contextlib
import ctypes
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import tensorrt_rtx as trt

from trtkit.core import files
from trtkit.core.record import read_record
from trtkit.core.shapes import resolve_profiles
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import input_specs, spec_of, tensors
from trtkit.graph.load import load_model
from trtkit.runtime.backend import load_backend

IDebugListener = trt.IDebugListener  # a listener takes its base class from the context's module
TYPES = {"float32": trt.DataType.FLOAT, "int64": trt.DataType.INT64}


class HostDevice:
    def __init__(self):
        self.memory = []

    def allocate_pinned(self, size):
        self.memory.append(np.zeros(max(size, 1), np.uint8))
        return self.memory[-1]

    def allocate(self, size):
        return self.allocate_pinned(size).ctypes.data

    def upload(self, pointer, source, stream):
        ctypes.memmove(pointer, source.ctypes.data, source.nbytes)

    def download(self, target, pointer, stream):
        ctypes.memmove(target.ctypes.data, pointer, target.nbytes)

    def create_stream(self):
        return 7

    active = staticmethod(contextlib.nullcontext)
    free = free_pinned = free_stream = synchronize = staticmethod(lambda _: None)


class Context:
    def __init__(self, model, outputs, heard, fault):
        self.specs, self.outputs, self.heard, self.fault = input_specs(model), outputs, heard, fault
        self.session = OnnxRunner(model, [*heard, *outputs])
        self.shapes = {spec.name: spec.shape for spec in self.specs}
        self.addresses, self.listener, self.on = {}, None, False

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape

    def set_tensor_address(self, name, address):
        self.addresses[name] = address

    def get_tensor_shape(self, name):
        return self.session.run({spec.name: np.zeros(self.shapes[spec.name], spec.dtype) for spec in self.specs})[
            name
        ].shape

    def set_debug_listener(self, listener):
        self.listener = listener
        return isinstance(listener, IDebugListener)

    def set_all_tensors_debug_state(self, on):
        self.on = on

    def execute_async_v3(self, stream):
        feed = {spec.name: np.empty(self.shapes[spec.name], spec.dtype) for spec in self.specs}
        for name, array in feed.items():
            ctypes.memmove(array.ctypes.data, self.addresses[name], array.nbytes)
        for name, array in self.session.run(feed).items():
            array = array * self.fault if name in self.outputs else array.copy()
            if name in self.outputs:
                ctypes.memmove(self.addresses[name], array.ctypes.data, array.nbytes)
            if self.on and name in self.heard:
                where, kind = trt.TensorLocation.DEVICE, TYPES[array.dtype.name]
                self.listener.process_debug_tensor(array.ctypes.data, where, kind, trt.Dims(array.shape), name, stream)
            array[...] = 0  # the memory is only valid during the call
        return True


def install(monkeypatch, listener=True):
    """Returns a dict in which a test may give an engine's file name a factor to multiply its outputs by."""
    device, faults = HostDevice(), {}

    def load_engine(path, *_):
        record = read_record(path, files.digest(path))
        model = load_model(record.model)
        heard = list(record.debug_tensors) if listener else []
        outputs = list(
            dict.fromkeys([value.name for value in model.graph.outputs] + ([] if listener else [*record.debug_tensors]))
        )
        inputs, backend = input_specs(model), load_backend("rtx")
        native = SimpleNamespace(
            create_execution_context=lambda: Context(model, outputs, heard, faults.get(path.name, 1)),
            get_tensor_format=lambda name: trt.TensorFormat.LINEAR,
            get_tensor_location=lambda name: trt.TensorLocation.DEVICE,
            get_tensor_shape={spec.name: spec.shape for spec in inputs}.get,
        )
        return SimpleNamespace(
            backend=replace(backend, can=replace(backend.can, debug_listener=listener)),
            device=device,
            record=record,
            inputs=inputs,
            outputs=[spec_of(tensors(model)[name]) for name in outputs],
            profiles=resolve_profiles(inputs, record.settings["shapes"]),
            native=native,
            close=lambda: None,
        )

    monkeypatch.setattr("trtkit.runtime.debug_engine.load_engine", load_engine)
    monkeypatch.setattr("trtkit.runtime.listener.current_device", lambda: device)
    monkeypatch.setattr("trtkit.debugging.dumping.dumpables.why_no_gpu", lambda: None)
    return faults
