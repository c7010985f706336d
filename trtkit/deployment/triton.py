"""Triton's config.pbtxt for an engine, by the rules of github.com/triton-inference-server/tensorrt_backend."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from google.protobuf.text_encoding import CEscape

from trtkit.core.shapes import ShapeProfile, TensorSpec
from trtkit.deployment.interface import Interface

log = logging.getLogger(__name__)

LABELS = "labels.txt"
_TYPES = {
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    **{name: name.upper() for name in ("bool", "uint8", "int8", "int32", "int64")},
}


def triton_obstacles(interface: Interface) -> Iterator[str]:
    """Yield each reason why Triton could not load the engine, with its remedy."""
    for spec in (*interface.inputs, *interface.outputs):
        if spec.dtype not in _TYPES:
            yield f"Triton has no type for '{spec.name}', which is {spec.dtype}. Cast it in the model."
        if not spec.shape:
            freeze = f", or build with --freeze {spec.name}:VALUE" if spec in interface.inputs else ""
            yield f"Triton takes no scalar, and '{spec.name}' is one. Give it an axis of size 1 in the model{freeze}."
        if 0 in spec.shape:
            yield f"Triton takes no axis that is always empty, and '{spec.name}' has one. Take it out of the model."


def triton_config(name: str, interface: Interface, names: Sequence[str]) -> str:
    """Return the text of config.pbtxt.

    Triton adds dynamic batching by itself wherever `max_batch_size` is over 1, so only 0 keeps requests apart.
    """
    profiles, reason = interface.profiles, _why_unbatched(interface)
    firsts = [] if reason else [next(iter(profile.values())) for profile in profiles]
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"']
    if reason:
        note = f"Triton will not batch requests to this engine, since {reason}."
        varies = any(spec.shape[0] < 0 for spec in interface.inputs)
        log.log(logging.WARNING if varies else logging.INFO, "%s", note)
        lines.append(f"# {ascii(note)[1:-1]}")
    lines.append(f"max_batch_size: {max((each.max[0] for each in firsts), default=0)}")
    scores = interface.class_scores(len(names))
    for section, specs in (("input", interface.inputs), ("output", _outputs(interface))):
        for spec in specs:
            fields = _tensor(spec, not reason, spec.name in interface.shape_tensors)
            labels = [f'  label_filename: "{LABELS}"'] * (spec.name == scores)
            lines += [f"{section} {{", *(f"  {field}" for field in fields), *labels, "}"]
    if names and not scores:  # Triton labels a value by its place, and that of a box or a ranked class says nothing
        lines.append(f'parameters {{ key: "names" value {{ string_value: {_quoted(json.dumps(list(names)))} }} }}')
    if instance := list(_instance(interface)):
        lines.append(f"instance_group {{ kind: KIND_GPU {' '.join(instance)} }}")
    if len(firsts) > 1:
        preferred = sorted({each.opt[0] for each in firsts})
        lines.append(f"dynamic_batching {{ preferred_batch_size: [ {_numbers(preferred)} ] }}")
    elif firsts:
        lines.append("dynamic_batching { }")
    return "\n".join(lines) + "\n"


def _why_unbatched(interface: Interface) -> str | None:
    if interface.shape_tensors:
        return f"'{interface.shape_tensors[0]}' holds a shape"
    if all(-1 not in spec.shape for spec in interface.inputs):
        return "its shapes are fixed"
    if fixed := [spec.name for spec in (*interface.inputs, *interface.outputs) if spec.shape[0] >= 0]:
        return f"the first axis of '{fixed[0]}' does not vary"
    if not interface.independence.proven:
        return interface.independence.reason
    if gap := _uncovered_batch(interface.profiles):
        return f"they could add up to a batch of {gap}, which no profile takes"
    return None


def _outputs(interface: Interface) -> Sequence[TensorSpec]:
    """Return the outputs, with the sizes that follow from fixed inputs."""
    inputs, outputs = interface.inputs, interface.outputs
    if interface.shape_tensors or any(-1 in spec.shape for spec in inputs) or all(-1 not in s.shape for s in outputs):
        return outputs
    found = interface.output_shapes({spec.name: spec.shape for spec in inputs})
    return [replace(spec, shape=found[spec.name]) for spec in outputs] if found else outputs


def _instance(interface: Interface) -> Iterator[str]:
    if len(interface.profiles) > 1:  # without this, Triton uses only the first
        yield f"profile: [ {_numbers(range(len(interface.profiles)), quote=True)} ]"
    if interface.dla_core is not None:
        yield f"secondary_devices {{ kind: KIND_NVDLA device_id: {interface.dla_core} }}"


def _tensor(spec: TensorSpec, batched: bool, holds_shape: bool) -> Iterator[str]:
    dims = spec.shape[1:] if batched else spec.shape
    yield f"name: {_quoted(spec.name)}"
    yield f"data_type: TYPE_{_TYPES[spec.dtype]}"
    yield f"dims: [ {_numbers(dims or (1,))} ]"
    if not dims:  # one number for each sample
        yield "reshape { shape: [ ] }"
    if holds_shape:
        yield "is_shape_tensor: true"


def _uncovered_batch(profiles: Sequence[ShapeProfile]) -> int | None:
    """Return a batch size that Triton could gather from valid requests, and no profile takes at their other sizes."""
    largest = max(ranges.max[0] for profile in profiles for ranges in profile.values())
    for profile in profiles:
        taken = sorted(
            (first.min[0], first.max[0])
            for other in profiles
            for first in [next(iter(other.values()))]
            if all(
                other[name].holds((first.min[0], *end[1:])) for name, at in profile.items() for end in (at.min, at.max)
            )
        )
        batch = next(iter(profile.values())).min[0]
        for least, most in taken:
            batch = max(batch, most + 1) if least <= batch else batch
        if batch <= largest:
            return batch
    return None


def _numbers(values: Sequence[int], quote: bool = False) -> str:
    return ", ".join(f'"{value}"' if quote else str(value) for value in values)


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
