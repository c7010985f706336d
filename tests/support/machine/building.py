"""TensorRT's parser and builder. The real TensorRT-RTX does the work, and what it lacks is kept here."""

import numpy as np
import onnx
import onnx_ir as ir
import tensorrt_rtx as rtx

from tests.support.machine import Refusal
from tests.support.machine.engines import BuiltEngine, Tensor, log_error
from trtkit.calibrators import cache as caches
from trtkit.plugins.equivalents import substitute
from trtkit.runtime.dtypes import known_dims, numpy_type


class _Wrapper:
    """Passes to `real` whatever its class does not define, unless the release lacks it."""

    trt = real = None

    def __init__(self, trt, real):
        self.trt, self.real = trt, real

    def __getattr__(self, name):
        self.trt.require(f"{type(self).__name__}.{name}")
        return getattr(self.real, name)

    def __setattr__(self, name, value):
        if self.trt:
            self.trt.require(f"{type(self).__name__}.{name}")
        (object.__setattr__(self, name, value) if hasattr(type(self), name) else setattr(self.real, name, value))


class ILayer(_Wrapper):
    network = None

    def _pin(self, precision):
        assert not self.network.strongly_typed, "a strongly typed network refuses a layer's precision"
        self.network.pinned[self.name] = precision.name

    precision = property(fset=_pin)

    def set_output_type(self, index, dtype):
        self.precision = dtype


class INetworkDefinition(_Wrapper):
    model = strongly_typed = pinned = parser_flags = None

    def get_layer(self, index):
        layer = ILayer(self.trt, self.real.get_layer(index))
        layer.network = self
        return layer


class OnnxParser(_Wrapper):
    network = logger = None

    def __init__(self, network, logger):
        self.real, self.network, self.logger = rtx.OnnxParser(network.real, logger), network, logger

    def set_flag(self, flag):
        self.network.parser_flags.add(flag.name)

    def parse(self, content):
        model = onnx.load_from_string(content)
        if self.trt.get_plugin_registry().python_creators:
            model = ir.to_proto(substitute(ir.from_proto(model), []))
            content = model.SerializeToString()
        return self._accepts(model) and self.real.parse(content)

    def parse_from_file(self, path):
        return self._accepts(onnx.load(path)) and self.real.parse_from_file(path)

    def _accepts(self, model):
        self.network.model = model
        return _passes(self.trt.machine.parse_hooks, self.logger, model, self.network.strongly_typed)


def _passes(hooks, logger, *arguments):
    try:
        for hook in hooks:
            hook(*arguments)
    except Refusal as refusal:
        log_error(logger, refusal)
        return False
    return True


class PluginRegistry:
    """RTX aborts on a Python plugin, so none reaches its registry. The bundled one is parsed as its equivalent."""

    def __init__(self):
        self.python_creators = []

    def register_creator(self, creator, namespace):
        self.python_creators.append(creator)
        return True

    @property
    def all_creators(self):
        return [*rtx.get_plugin_registry().all_creators, *self.python_creators]


class IBuilderConfig(_Wrapper):
    flag_names = profiles = int8_calibrator = calibration_profile = timing_cache = None
    default_device_type = DLA_core = hardware_compatibility_level = None

    def set_flag(self, flag):
        self.flag_names.add(flag.name)
        if flag.name in rtx.BuilderFlag.__members__:
            self.real.set_flag(rtx.BuilderFlag.__members__[flag.name])

    def clear_flag(self, flag):
        self.flag_names.discard(flag.name)
        self.real.clear_flag(rtx.BuilderFlag.__members__[flag.name])

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return self.real.add_optimization_profile(profile)

    def set_calibration_profile(self, profile):
        self.calibration_profile = profile
        return True

    def create_timing_cache(self, content):
        header, *entries = content.decode(errors="replace").split("\n")
        return TimingCache(entries) if header in ("", "timings") else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timing_cache = cache
        return True


class TimingCache:
    """Its entries are the names of the nodes that have been built with it."""

    def __init__(self, entries):
        self.entries = set(entries)

    def combine(self, input_cache, ignore_mismatch):
        self.entries |= input_cache.entries
        return True

    def serialize(self):
        return "\n".join(["timings", *sorted(self.entries)]).encode()


class Builder(_Wrapper):
    num_DLA_cores = 2
    logger = None

    def __init__(self, logger):
        if not self.trt.is_rtx and self.trt.driver_error:
            log_error(logger, self.trt.driver_error)
            raise TypeError("pybind11::init(): factory function returned nullptr")
        self.real, self.logger = rtx.Builder(logger), logger

    def create_network(self, flags):
        given = {flag.name for flag in self.trt.NetworkDefinitionCreationFlag if flags >> flag & 1}
        network = INetworkDefinition(self.trt, self.real.create_network(0))
        network.strongly_typed = "STRONGLY_TYPED" in given or not hasattr(self.trt.BuilderFlag, "FP16")
        network.pinned, network.parser_flags = {}, set()
        return network

    def create_builder_config(self):
        config = IBuilderConfig(self.trt, self.real.create_builder_config())
        config.flag_names, config.profiles = {"TF32"}, []
        return config

    def build_serialized_network(self, network, config):
        trt, engine = self.trt, self._describe(network, config)
        assert not (engine.strongly_typed and engine.flags & {"FP16", "BF16", "INT8"}), "flags need weak typing"
        trt.machine.engines.append(engine)
        if not _passes(trt.machine.build_hooks, self.logger, engine):
            return None
        known = config.timing_cache.entries if config.timing_cache else set()
        engine.timed = {name for name, _ in engine.times} - known
        known |= engine.timed
        if config.int8_calibrator:
            self._calibrate(engine, config)
        if (plan := self.real.build_serialized_network(network.real, config.real)) is None:
            return None
        plan = bytes(plan)
        if not trt.is_rtx:
            plan = b"ftrt" + plan[4:24] + bytes(trt.numbers) + plan[28:]
        # Two builds may give the same bytes, and still be told to behave differently.
        engine.plan = plan + len(trt.machine.engines).to_bytes(4, "little")
        return engine.plan

    def _describe(self, network, config):
        def described(tensor):
            dtype = tensor.dtype if hasattr(self.trt.DataType, tensor.dtype.name) else rtx.DataType.INT32
            return Tensor(dtype, known_dims(tensor.shape), tensor.is_shape_tensor)

        def ranges(profile, name, tensor):
            return tuple(map(tuple, profile.get_shape(name))) if -1 in tensor.shape else (tensor.shape,) * 3

        inputs = {each.name: described(each) for each in map(network.get_input, range(network.num_inputs))}
        shape_inputs = [name for name, tensor in inputs.items() if tensor.holds_shape]
        layers = list(map(network.real.get_layer, range(network.num_layers)))
        computed = [layer.get_output(index) for layer in layers for index in range(layer.num_outputs)]
        targets = [config.get_compute_capability(index).name for index in range(config.num_compute_capabilities)]
        return BuiltEngine(
            name=network.name,
            model=network.model,
            strongly_typed=network.strongly_typed,
            flags=config.flag_names,
            parser_flags=network.parser_flags,
            pinned=network.pinned,
            config=config,
            targets=targets,
            inputs=inputs,
            outputs={each.name: described(each) for each in map(network.get_output, range(network.num_outputs))},
            layers={layer.name: layer.get_output(0).dtype.name for layer in layers if layer.num_outputs},
            debug_tensors=[tensor.name for tensor in computed if network.is_debug_tensor(tensor)],
            profiles=[
                {name: ranges(p, name, each) for name, each in inputs.items()} for p in config.profiles or [None]
            ],
            shape_values=[{name: p.get_shape_input(name) for name in shape_inputs} for p in config.profiles],
            builder=self,
        )

    def _calibrate(self, engine, config):
        """Calls the calibrator as TensorRT does, in the primary context. A tensor's range is its peak."""
        calibrator, driver = config.int8_calibrator, self.trt.driver
        engine.calibration_cache = calibrator.read_calibration_cache()
        if engine.calibration_cache is not None:
            return
        shapes = {
            name: tuple(config.calibration_profile.get_shape(name)[1]) if -1 in tensor.shape else tensor.shape
            for name, tensor in engine.inputs.items()
        }
        computed = [name for node in engine.model.graph.node for name in node.output if name]
        peaks = {}
        driver.cuCtxPushCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        while pointers := calibrator.get_batch(list(shapes)):
            feed = {
                name: driver.memory(pointer, np.prod(shapes[name]) * dtype.itemsize).view(dtype).reshape(shapes[name])
                for name, pointer in zip(shapes, pointers, strict=True)
                for dtype in [numpy_type(engine.inputs[name].dtype)]
            }
            engine.calibration_batches.append({name: array.copy() for name, array in feed.items()})
            for name, array in (feed | engine.compute(feed, computed)).items():
                peaks[name] = max(peaks.get(name, 0), float(np.abs(array).max()))
        driver.cuCtxPopCurrent()
        major, minor, patch, _ = self.trt.numbers
        header = f"TRT-{major}{minor:0{1 if major < 10 else 2}}{patch:02}-{calibrator.algorithm}"
        calibrator.write_calibration_cache(memoryview(caches.render(caches.TextCache(header, peaks)).encode()))
