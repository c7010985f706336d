"""What a profile means, in plain words."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trtkit.core.names import listing
from trtkit.profiling.join import brief_name, is_opaque, is_reformat
from trtkit.profiling.results import Layer, Profile, share_of

# Shares of the layers' time. They only choose what is said.
WORTH_MENTION = 0.01  # removing less would gain too little to act on
MAJORITY = 0.5  # advice about the whole engine needs most of its time
LARGE_SUBGRAPH = 0.2  # one row this large hides much of where the time goes
MOST_NAMED = 3  # layers or nodes in one sentence


def with_findings(profile: Profile) -> Profile:
    """Return the profile with sentences on its reformats, its precisions and its compiled subgraphs."""
    layers = sorted(profile.layers, key=lambda layer: -layer.share)
    built = profile.setup.precision if profile.setup else None
    found = [*_reformats(layers), *_precisions(layers, built or ""), *_opaque(layers)]
    if layers and not any(layer.outputs for layer in layers):
        remedy = (
            "Build it with trtkit, or with trtexec --profilingVerbosity=detailed"
            if profile.setup
            else "Give trtexec's --exportLayerInfo file as --layer-info"
        )
        found.append(f"There is no layer detail, so precisions are unknown and nodes are read from names. {remedy}.")
    return replace(profile, findings=tuple(found))


def _called(layer: Layer) -> str:
    return layer.nodes[0] if layer.nodes else layer.name


def _reformats(layers: Sequence[Layer]) -> Iterator[str]:
    reformats = [layer for layer in layers if is_reformat(layer)]
    if share_of(reformats) < WORTH_MENTION:
        return
    worst = reformats[0]
    what = f", from {worst.inputs[0]} to {worst.outputs[0]}" if worst.inputs and worst.outputs else ""
    yield (
        f"Reformats, which only change a tensor's type or layout, take {share_of(reformats):.1%} of the time. "
        f"The largest is '{brief_name(worst.name)}' ({worst.share:.1%}){what}. They sit at the engine's inputs and "
        "outputs and wherever the precision changes, so narrower inputs and fewer changes of precision shrink them."
    )


def _precisions(layers: Sequence[Layer], built: str) -> Iterator[str]:
    working = [layer for layer in layers if not is_reformat(layer) and layer.share]
    present = {layer.precision for layer in working} | set(built.split("+"))
    if quantized := [name for name in ("INT8", "FP8") if name in present]:
        goal, slower = " or ".join(quantized), {"FP32", "FP16", "BF16"}
    elif present & {"FP16", "BF16"}:
        goal, slower = "half precision", {"FP32"}
    else:
        if share_of([layer for layer in working if layer.precision == "FP32"]) > MAJORITY:
            yield "The engine computes in FP32. Try building it with --fp16, or with --int8 --fp16."
        return
    left = [layer for layer in working if layer.precision in slower]
    if share_of(left) >= WORTH_MENTION:
        named = [
            f"{_called(layer)} ({layer.precision}, {layer.share:.1%}{f': {layer.reason}' if layer.reason else ''})"
            for layer in left
        ]
        yield f"Layers that are not in {goal} take {share_of(left):.1%} of the time: {listing(named, MOST_NAMED)}."
    convolutions = [layer for layer in working if any(word in (layer.type or "") for word in ("Conv", "correlation"))]
    if not quantized and share_of(convolutions) > MAJORITY:
        yield f"Convolutions take {share_of(convolutions):.1%} of the time, and none is INT8. Try --int8 --fp16."


def _opaque(layers: Sequence[Layer]) -> Iterator[str]:
    for layer in [layer for layer in layers if is_opaque(layer) and layer.share > LARGE_SUBGRAPH][:MOST_NAMED]:
        nodes = f" It holds {listing(layer.nodes, MOST_NAMED)}." if layer.nodes else ""
        kept = f" Some of it was kept in float: {layer.reason}." if layer.reason else ""
        yield (
            f"{layer.share:.1%} of the time is in one compiled subgraph (a ForeignNode), which this TensorRT times "
            f"only as a whole.{nodes}{kept} TensorRT 10 and later time the kernels inside."
        )
