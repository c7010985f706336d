"""A stand-in for a GPU and an engine, with a clock of its own. It replays recorded layer times."""

import json
from contextlib import nullcontext
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from trtkit.core.errors import TrtkitError
from trtkit.core.shapes import ShapeRange, TensorSpec
from trtkit.runtime.backend import Backend
from trtkit.runtime.driver import Gpu
from trtkit.runtime.loading import LoadedEngine

RECORDINGS = Path(__file__).parents[1] / "fixtures" / "profiles"
CALL_MS = 0.002


def recording(name):
    return json.loads((RECORDINGS / f"{name}.json").read_text(), strict=False)


class IProfiler:
    pass


LayerInformationFormat = SimpleNamespace(JSON="json")
ProfilingVerbosity = Enum("ProfilingVerbosity", "LAYER_NAMES_ONLY DETAILED")


class Device:
    """Each stream is the moment at which its queued work ends. `live` holds whatever has not been freed."""

    def __init__(self):
        self.now, self.copy_ms, self.handles = 0.0, 0.05, 0
        self.live, self.capturing = {}, False

    def active(self):
        return nullcontext()

    def _create(self, value=None):
        self.handles += 1
        self.live[self.handles] = value
        return self.handles

    def free(self, handle):
        del self.live[handle]

    allocate = create_event = _create
    free_event = free_stream = free_graph = free

    def create_stream(self):
        return self._create(0.0)

    def allocate_pinned(self, size):
        return np.zeros(size, np.uint8)

    def free_pinned(self, buffer):
        pass

    def work(self, stream, ms):
        self.now += CALL_MS
        self.live[stream] = max(self.live[stream], self.now) + ms

    def upload(self, pointer, source, stream):
        self.work(stream, self.copy_ms)

    def download(self, target, pointer, stream):
        self.work(stream, self.copy_ms / 10)

    def record(self, event, stream):
        assert event in self.live
        self.work(stream, 0)
        self.live[event] = self.live[stream]

    def wait(self, handle):
        self.now = max(self.now, self.live[handle])

    synchronize = wait

    def order_after(self, stream, event):
        self.live[stream] = max(self.live[stream], self.live[event])

    def elapsed_ms(self, start, end):
        assert self.live[end] <= self.now, "the event has not happened yet"
        return self.live[end] - self.live[start]

    def capture(self, stream, enqueue):
        self.capturing = True
        try:
            enqueue()
        finally:
            run, self.capturing = self.capturing, False
        return self._create(run)

    def launch_graph(self, graph, stream):
        self.live[graph](stream)


class Context:
    def __init__(self, engine):
        self.engine, self.device = engine, engine.device
        self.profiler, self.enqueue_emits_profile = None, True
        self.nvtx_verbosity = engine.profiling_verbosity

    def set_tensor_address(self, name, address):
        pass

    def set_optimization_profile_async(self, profile, stream):
        if self.engine.profile_in_use:
            raise RuntimeError("Error in set optimization profile async.")
        return True

    def set_input_shape(self, name, shape):
        self.engine.shape = shape

    def get_tensor_shape(self, name):
        return (self.engine.shape[0], 10)

    def execute_async_v3(self, stream):
        if self.device.capturing:
            if not self.engine.capturable or (self.profiler and self.enqueue_emits_profile):
                raise TrtkitError("CUDA's cuStreamEndCapture failed with CUDA_ERROR_STREAM_CAPTURE_INVALIDATED.")
            self.device.capturing = self._run
            return True
        self._run(stream)
        self.device.now += self.engine.enqueue_ms * (2 if self.nvtx_verbosity is ProfilingVerbosity.DETAILED else 1)
        if self.profiler and self.enqueue_emits_profile:
            self.report_to_profiler()
        return True

    def _run(self, stream):
        self.engine.runs += 1
        ms = sum(ms for _, ms in self.engine.times) * self.engine.pace(self.engine.runs)
        self.device.work(stream, ms + (0.1 if self.profiler else 0))

    def report_to_profiler(self):
        for name, ms in self.engine.times:
            self.profiler.report_layer_time(name, ms)
        return True


class Engine:
    """`pace` maps the number of a run to the factor by which it is slower than the recording."""

    def __init__(self, device, recorded):
        self.device, self.information, self.times = device, recorded["inspector"], recorded["times"]
        self.pace, self.runs, self.enqueue_ms, self.capturable = lambda run: 1, 0, 0.02, True
        self.gpu, self.record, self.shape = "NVIDIA H100", None, None
        self.profiling_verbosity, self.format, self.profile_in_use = ProfilingVerbosity.DETAILED, "LINEAR", False

    def create_execution_context(self):
        return Context(self)

    def create_engine_inspector(self):
        text = json.dumps(self.information).replace("\\u001e", "\x1e")
        return SimpleNamespace(get_engine_information=lambda form: text)

    def get_tensor_format(self, name):
        return SimpleNamespace(name=self.format)

    def get_tensor_location(self, name):
        return SimpleNamespace(name="DEVICE")

    def get_tensor_shape(self, name):
        return (-1, 3, 4, 4)

    def is_shape_inference_io(self, name):
        return False

    def serialize(self):
        return self

    def loaded(self):
        trt = SimpleNamespace(
            IOutputAllocator=object,
            LayerInformationFormat=LayerInformationFormat,
            ProfilingVerbosity=ProfilingVerbosity,
        )
        backend = Backend("tensorrt", "8.6.0", SimpleNamespace(runtime_cache=False), trt)
        profiles = [{"input": ShapeRange(*((n, 3, 4, 4) for n in sizes))} for sizes in ((1, 32, 32), (33, 48, 64))]
        specs = (TensorSpec("input", "float32", (-1, 3, 4, 4)),), (TensorSpec("logits", "float32", (-1, 10)),)
        runtime = SimpleNamespace(deserialize_cuda_engine=lambda plan: plan)
        gpu = Gpu(self.gpu, "9.0", 0, 0)
        return LoadedEngine(backend, self.device, gpu, self.record, *specs, profiles, self, runtime)


def install(monkeypatch, folder):
    """Returns a function that makes an engine's file from a recording, and gives the engine with its `path`."""
    device, engines = Device(), {}
    monkeypatch.setattr("trtkit.runtime.timing.time", SimpleNamespace(perf_counter=lambda: device.now / 1e3))
    monkeypatch.setattr("trtkit.profiling.measure.load_engine", lambda path, *_: engines[Path(path).name].loaded())
    monkeypatch.setattr("trtkit.profiling.measure.cuda_version", lambda: "12.4")

    def make(name="model.trt", recorded=None):
        engine = engines[name] = Engine(device, recorded or recording("resnet50.explicit"))
        engine.path = folder / name
        engine.path.write_bytes(b"ptrt")
        return engine

    return make
