"""From an ONNX model to an engine: the one place that drives TensorRT's parser and builder."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtkit.core import files, progress
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.shapes import ShapeProfile, TensorSpec
from trtkit.runtime.backend import Backend
from trtkit.runtime.building.configure import configure, drop_missing_libraries, pin_to_fp16, pin_to_fp32
from trtkit.runtime.building.phases import BuildPhases
from trtkit.runtime.building.timing_cache import timing_cache
from trtkit.runtime.callbacks import Guard, implement
from trtkit.runtime.cuda.contexts import open_device
from trtkit.runtime.dtypes import known_dims, spec_of
from trtkit.runtime.log import cause, collect_errors, logger_of, not_started, plain_reason
from trtkit.runtime.plugins.registry import load_plugins
from trtkit.spec.options import BuilderOptions

log = logging.getLogger(__name__)

BUILDING = "Building the engine"


@dataclass(frozen=True)
class WeakTyping:
    """Precision by builder flags, which TensorRT 8.6 and 10 have.

    `fp32_nodes` has the outputs of each node to pin. `nodes` names every ONNX node, so that the layers which the parser
    adds can be told from them. `fp16_nodes` are pinned too.
    """

    flags: Sequence[str] = ()
    fp32_nodes: Mapping[str, Collection[str]] = field(default_factory=dict)
    nodes: Collection[str] = ()
    fp16_nodes: Collection[str] = ()


@dataclass(frozen=True)
class Job:
    """What to build. `source` is a serialized model, or the file of one with external data.

    `prepare` is called with TensorRT's builder, network and config just before the build, and returns a context manager
    that surrounds it.
    """

    source: bytes | Path
    profiles: Sequence[ShapeProfile]
    options: BuilderOptions = field(default_factory=BuilderOptions)
    name: str = "trtkit"
    weak_typing: WeakTyping | None = None
    debug_tensors: Sequence[str] = ()
    shape_values: Mapping[str, Sequence[int]] = field(default_factory=dict)
    prepare: Callable[[Any, Any, Any], Any] | None = None
    sparse_weights: bool = False


@dataclass(frozen=True)
class NetworkTensors:
    """The inputs and outputs as TensorRT took them: 8.6 makes INT64 into INT32, for one."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    shape_tensors: tuple[str, ...]


@dataclass(frozen=True)
class Compiled:
    """A serialized engine, with the debug tensors that could be marked and its inputs and outputs."""

    serialized: bytes
    debug_tensors: tuple[str, ...]
    tensors: NetworkTensors


def compile_engine(backend: Backend, job: Job) -> Compiled:
    """Parse the job's model, configure the builder, and build the engine."""
    with ExitStack() as stack:
        builder, network, parser = stack.enter_context(_parser(backend, job.options, job.weak_typing is None))
        if problems := _parse(parser, job.source):
            raise InputError(f"{backend} cannot parse the model: {'; '.join(problems)}. Export it without that.")
        network.name = job.name
        config = builder.create_builder_config()
        configure(backend, builder, config, job.options)
        if job.sparse_weights:
            backend.require(hasattr(backend.trt.BuilderFlag, "SPARSE_WEIGHTS"), "--sparsity")
            config.set_flag(backend.trt.BuilderFlag.SPARSE_WEIGHTS)
        _add_profiles(builder, network, config, job)
        if job.weak_typing:
            for flag in job.weak_typing.flags:
                backend.require(hasattr(backend.trt.BuilderFlag, flag), f"a builder flag for {flag}")
                config.set_flag(getattr(backend.trt.BuilderFlag, flag))
            pin_to_fp32(backend, network, config, job.weak_typing.fp32_nodes, job.weak_typing.nodes)
            pin_to_fp16(backend, network, config, job.weak_typing.fp16_nodes)
        marked = _mark_debug(backend, network, job)
        stack.enter_context(timing_cache(backend, config, job.options, job.sparse_weights))
        if job.prepare:
            stack.enter_context(job.prepare(builder, network, config))
        return Compiled(_build(backend, builder, network, config), marked, _tensors_of(network))


def _tensors_of(network: Any) -> NetworkTensors:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    shape_tensors = tuple(tensor.name for tensor in inputs if tensor.is_shape_tensor)
    return NetworkTensors(tuple(map(spec_of, inputs)), tuple(map(spec_of, outputs)), shape_tensors)


def parser_problems(
    backend: Backend, source: bytes | Path, options: BuilderOptions, strongly_typed: bool = True
) -> list[str]:
    """Return what the parser rejects in a model, a line for each node."""
    with _parser(backend, options, strongly_typed) as (_, _, parser):
        return _parse(parser, source)


@contextmanager
def _parser(backend: Backend, options: BuilderOptions, strongly_typed: bool) -> Iterator[tuple[Any, Any, Any]]:
    trt = backend.trt
    with ExitStack() as stack:
        if not backend.can.builds_without_gpu or options.device:
            stack.enter_context(open_device(options.device, f"Building with {backend}").active())
        load_plugins(backend, options.plugins)
        with collect_errors() as errors:
            try:
                builder = trt.Builder(logger_of(backend))
            except TypeError as error:  # what the bindings raise for a null builder
                raise not_started(backend, errors) from error
        flags = 0
        if backend.can.explicit_batch_flag:
            flags |= 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
        if backend.can.strong_typing and (strongly_typed or not backend.can.precision_flags):
            flags |= 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = builder.create_network(flags)
        parser = trt.OnnxParser(network, logger_of(backend))
        # The plugin that 8.6 takes for InstanceNormalization is compatible with no other version or GPU.
        portable = options.version_compatible or options.hardware_compatibility != "none"
        if portable and hasattr(trt, "OnnxParserFlag") and hasattr(trt.OnnxParserFlag, "NATIVE_INSTANCENORM"):
            parser.set_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)
        # NVIDIA's "Strongly Typed Networks for DLA" advises this for ONNX models.
        if strongly_typed and options.dla_core is not None and hasattr(trt.OnnxParserFlag, "ADJUST_FOR_DLA"):
            parser.set_flag(trt.OnnxParserFlag.ADJUST_FOR_DLA)
        # The parser owns the weights, so it must outlive the build.
        yield builder, network, parser


def _parse(parser: Any, source: bytes | Path) -> list[str]:
    with collect_errors() as logged:
        if parser.parse_from_file(str(source)) if isinstance(source, Path) else parser.parse(source):
            return []
    causes = [line for line in logged if "Error Code" in line or line.startswith("Plugin error:")]
    detail = next((line for line in causes if "CUDA error 35" not in line), None)
    problems: list[str] = []
    for error in map(parser.get_error, range(parser.num_errors)):
        reason = plain_reason(error.desc())
        reason = "it does not implement this operator" if reason == "false" else reason
        reason += f" ({cause([detail])})" if detail and not problems and cause([detail]) not in reason else ""
        problems.append(f"{_place(error, source)}: {reason}")
    return problems or [cause(logged)]


def _place(error: Any, source: bytes | Path) -> str:
    if hasattr(error, "node_name") and error.node_operator():
        return f"node '{error.node_name()}' ({error.node_operator()})"
    # TensorRT 8.6 gives only the node's index.
    import onnx

    nodes = onnx.ModelProto.FromString(files.read_bytes(source) if isinstance(source, Path) else source).graph.node
    node = nodes[error.node()] if 0 <= error.node() < len(nodes) else None
    return "the graph" if node is None else f"node '{node.name}' ({node.op_type})"


def _add_profiles(builder: Any, network: Any, config: Any, job: Job) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    varying = [tensor for tensor in inputs if -1 in tuple(tensor.shape) or tensor.is_shape_tensor]
    # Without a profile, TensorRT 8.6 cannot tell the rank of an output whose shape depends on the data.
    open_ended = any(-1 in known_dims(network.get_output(index).shape) for index in range(network.num_outputs))
    for ranges in job.profiles if varying else job.profiles[: int(open_ended)]:
        profile = builder.create_optimization_profile()
        for tensor in varying:
            if not tensor.is_shape_tensor:
                shapes = ranges[tensor.name]
                profile.set_shape(tensor.name, shapes.min, shapes.opt, shapes.max)
            elif values := list(job.shape_values.get(tensor.name, ())):
                log.warning("Input '%s' holds a shape; the engine accepts only its value %s.", tensor.name, values)
                profile.set_shape_input(tensor.name, values, values, values)
            else:
                raise InputError(
                    f"Input '{tensor.name}' holds a shape. Give --data that contains its value, or --freeze it."
                )
        with collect_errors() as errors:
            if config.add_optimization_profile(profile) < 0:
                raise InputError(f"TensorRT refuses these shapes: {cause(errors)}. Check --shape.")


def _mark_debug(backend: Backend, network: Any, job: Job) -> tuple[str, ...]:
    """Mark the job's debug tensors, as outputs where there is no listener, and return those that were marked."""
    if job.options.debug_unfused and not network.mark_unfused_tensors_as_debug_tensors():
        raise TrtkitError(f"{backend} cannot mark this model's unfused tensors. Use --debug-tensor.")
    wanted = set(job.debug_tensors)
    marked = []
    for layer in map(network.get_layer, range(network.num_layers) if wanted else ()):
        for tensor in map(layer.get_output, range(layer.num_outputs)):
            if tensor.name not in wanted or not tensor.is_execution_tensor or tensor.is_shape_tensor:
                continue
            if backend.can.debug_listener:
                if not network.mark_debug(tensor):
                    continue
            elif layer.type.name in ("QUANTIZE", "DEQUANTIZE") and not tensor.is_network_output:
                continue  # a pair has to fuse with the layer that reads it, which an output inside it would prevent
            elif not tensor.is_network_output:
                network.mark_output(tensor)
            marked.append(tensor.name)
    return tuple(marked)


def _build(backend: Backend, builder: Any, network: Any, config: Any) -> bytes:
    guard = Guard()
    with (
        collect_errors() as errors,
        progress.track(BUILDING, None, seconds=0) as advance,
        closing(BuildPhases(advance)) as phases,
        guard.watching(),
    ):
        if backend.can.progress_monitor:
            # Returning False, as the guard does after Ctrl-C, cancels the build.
            methods = {"step_complete": guard.wrap(phases.step_complete, on_failure=False)}
            methods |= {"phase_start": guard.wrap(phases.phase_start), "phase_finish": guard.wrap(phases.phase_finish)}
            monitor = implement(backend.trt.IProgressMonitor, methods)
            config.progress_monitor = monitor
        serialized = builder.build_serialized_network(network, config)
        if serialized is None and drop_missing_libraries(backend, config, errors):
            guard.check()
            errors.clear()
            serialized = builder.build_serialized_network(network, config)
    if serialized is None:
        found = not any("nvinfer_lean" in error for error in errors)
        backend.require(found, "its lean runtime, which --version-compatible needs", "Install tensorrt-lean to match")
        raise TrtkitError(f"{backend} could not build the engine: {cause(errors)}.")
    return bytes(serialized)
