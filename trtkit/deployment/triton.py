"""Triton's config.pbtxt for an engine, by the rules of github.com/triton-inference-server/tensorrt_backend."""

import logging
from collections.abc import Iterator, Sequence

from google.protobuf.text_encoding import CEscape

from trtkit.core.errors import UnsupportedError
from trtkit.core.shapes import ShapeProfile, TensorSpec
from trtkit.deployment.interface import Interface

log = logging.getLogger(__name__)

_TYPES = {
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    **{name: name.upper() for name in ("bool", "uint8", "int8", "int32", "int64")},
}


def triton_config(name: str, interface: Interface) -> str:
    profiles, batched = interface.profiles, interface.unbatched is None
    firsts = [next(iter(profile.values())) for profile in profiles] if batched else []
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"']
    lines.append(f"max_batch_size: {max((each.max[0] for each in firsts), default=0)}")
    for section, specs in (("input", interface.inputs), ("output", interface.outputs)):
        for spec in specs:
            fields = _tensor(spec, batched, spec.name in interface.shape_tensors)
            lines += [f"{section} {{", *(f"  {field}" for field in fields), "}"]
    if len(profiles) > 1:  # without this, Triton uses only the first
        lines.append(f"instance_group {{ kind: KIND_GPU profile: [ {_numbers(range(len(profiles)), quote=True)} ] }}")
    if not batched:
        log.info("Triton will not batch requests to this engine, since %s.", interface.unbatched)
    elif gap := _uncovered_batch(profiles):
        advice = (
            f"There is no dynamic batching, since requests could add up to a batch of {gap} that no profile takes. "
            "Start Triton with --disable-auto-complete-config, or build with profiles that leave no gap."
        )
        log.warning("%s", advice)
        lines.append(f"# {advice}")
    elif len(profiles) > 1:
        preferred = sorted({each.opt[0] for each in firsts})
        lines.append(f"dynamic_batching {{ preferred_batch_size: [ {_numbers(preferred)} ] }}")
    else:
        lines.append("dynamic_batching { }")
    return "\n".join(lines) + "\n"


def _tensor(spec: TensorSpec, batched: bool, holds_shape: bool) -> Iterator[str]:
    if spec.dtype not in _TYPES:
        raise UnsupportedError(f"Triton has no type for '{spec.name}', which is {spec.dtype}. Cast it in the model.")
    dims = spec.shape[1:] if batched else spec.shape
    yield f"name: {_quoted(spec.name)}"
    yield f"data_type: TYPE_{_TYPES[spec.dtype]}"
    yield f"dims: [ {_numbers(dims or (1,))} ]"
    if not dims:  # Triton's requests have no scalars
        yield "reshape { shape: [ ] }"
    if holds_shape:
        yield "is_shape_tensor: true"


def _uncovered_batch(profiles: Sequence[ShapeProfile]) -> int | None:
    """A batch size that Triton could gather from valid requests, and that no profile takes at their other sizes."""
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
