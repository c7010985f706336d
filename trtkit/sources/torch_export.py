"""Exporting a torch module or an exported program to ONNX, and checking the export against it."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.names import UniqueNames, listing
from trtkit.core.scripts import users_code
from trtkit.core.shapes import show
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.row_order import RowOrder
from trtkit.graph.load import load_model
from trtkit.graph.modules import SCOPES, modules_of
from trtkit.graph.save import save_model

OPSET = 18  # the lowest that torch's exporter writes without a conversion
# The relative L2 error that an export may have, by the narrowest float type. Rounding in another order stays well
# below these, which are a hundred times or more the step of FP32, and some ten times that of each half type.
_MAX_ERROR = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 1e-1}
_INNER = "inner"

Feed = Mapping[str, Array]
Axes = Mapping[str, Mapping[int, str]]
"""The name of each dynamic axis, by input."""
Call = Callable[[Any, dict[str, Any]], Any]


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """A module with its inputs in the order of `names`, and only tensors for outputs."""

    def __init__(self, inner: Any, names: Sequence[str], call: Call) -> None:
        super().__init__()
        self.inner, self._names, self._call = inner, names, call

    def named(self, *inputs: Any) -> dict[str, Any]:
        return _named(self._call(self.inner, dict(zip(self._names, inputs, strict=True))))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(self.named(*inputs).values())


def export_module(module: Any, feeds: Sequence[Feed], axes: Axes, call: Call, path: Path, source: str) -> None:
    """Export a module in evaluation mode on the first of the `feeds`, and check the file on all of them."""
    names = list(feeds[0])
    flat = _Flat(module, names, call)
    weight = next((each for each in module.parameters() if each.is_floating_point()), torch.zeros(0))

    def tensors(feed: Feed) -> tuple[Any, ...]:
        made = (torch.tensor(feed[name], device=weight.device) for name in names)
        return tuple(each.to(weight.dtype) if each.is_floating_point() else each for each in made)

    def run(feed: Feed) -> dict[str, Any]:
        with users_code(f"{source} fails on {_shown(feed)}"):
            return flat.named(*tensors(feed))

    with _evaluating(flat), torch.no_grad():
        expected = [run(feed) for feed in feeds]
        outputs = list(map(UniqueNames(names), expected[0]))
        if not outputs:
            raise InputError(f"{source} returns no tensor. Return tensors, alone or in a tuple, a list or a dict.")
        dynamic = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO) for name in names)
        model = _export(
            flat, source, args=tensors(feeds[0]), input_names=names, output_names=outputs, dynamic_shapes=(dynamic,)
        )
    for value in model.graph.inputs:
        for axis in axes.get(value.name or "", ()):
            if value.shape is not None and value.shape.is_static(axis):
                raise InputError(
                    f"The code of {source} fixes axis {axis} of '{value.name}' at {value.shape[axis]}, so it cannot be "
                    "dynamic. Give it one size, or keep that size from becoming a Python number."
                )
    _name_axes(model, axes)
    _save(model, path, f"{_INNER}.")
    _check(path, feeds, expected, source)


def export_program(program: Any, path: Path, source: str) -> None:
    """Export a program with the dynamic axes that it has, and check the file on its own example."""
    if program.example_inputs is None:
        raise InputError(f"{source} has no example inputs to check an export on. Pass the module.")
    arguments, keywords = program.example_inputs
    with torch.no_grad(), users_code(f"{source} fails on its own example"):
        expected = _named(program.module()(*arguments, **keywords))
    model = _export(program, source, output_names=list(expected))
    given = [_array(each) for each in pytree.tree_leaves((arguments, keywords)) if torch.is_tensor(each)]
    feed = {str(value.name): array for value, array in zip(model.graph.inputs, given, strict=False)}
    _save(model, path, "")
    _check(path, [feed], [expected], source)


def _named(result: Any) -> dict[str, Any]:
    """Return the tensors in a result by their keys, or else as `output`, or `output_0`, `output_1` and so on."""
    fields = result._asdict() if hasattr(result, "_asdict") else result
    named: dict[str, Any] = {}
    for key, value in fields.items() if isinstance(fields, Mapping) else [("output", fields)]:
        leaves = [each for each in pytree.tree_leaves(value) if torch.is_tensor(each)]
        named |= {f"{key}_{index}" if len(leaves) > 1 else str(key): each for index, each in enumerate(leaves)}
    return named


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(each, each.training) for each in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for each, mode in modes:
            each.training = mode


def _export(model: Any, source: str, **arguments: Any) -> ir.Model:
    """Run torch's exporter, whose progress and notes about itself say nothing to a user."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            exported: ir.Model = torch.onnx.export(model, dynamo=True, opset_version=OPSET, **arguments).model
            return exported
    except Exception as error:  # anything that the user's module raises while it is traced
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:300].rstrip(".")
        raise InputError(f"torch cannot export {source}: {reason}. Export it yourself, and give the file.") from error
    finally:
        logging.disable(disabled)


def _name_axes(model: ir.Model, axes: Axes) -> None:
    """Give the dynamic axes their names, in place of torch's `s0` and `s1`."""
    names = {
        str(value.shape[axis]): name
        for value in model.graph.inputs
        for axis, name in axes.get(value.name or "", {}).items()
        if value.shape is not None and value.shape.is_dynamic(axis)
    }
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([names.get(str(size), size) for size in value.shape])
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None and not value.shape.is_static() and not value.is_graph_output():
                value.shape = None  # in torch's names. Loading infers it again


def _save(model: ir.Model, path: Path, wrapper: str) -> None:
    """Name each node after its module, and drop the metadata that has the exporting machine's paths."""
    unique = UniqueNames()
    for node in model.graph.all_nodes():
        paths = [each.removeprefix(wrapper) for each in modules_of(node) if f"{each}." != wrapper]
        node.name = unique(".".join([*paths[-1:], node.op_type]))
        node.metadata_props.clear()
        node.metadata_props[SCOPES] = repr(["", *paths, node.op_type])
    model.graph.metadata_props.clear()
    save_model(model, path)


def _check(path: Path, feeds: Sequence[Feed], expected: Sequence[Mapping[str, Any]], source: str) -> None:
    model = load_model(path)
    order = RowOrder.of(model, (str(value.name) for value in model.graph.outputs))
    with OnnxRunner(model) as runner:
        for feed, wanted in zip(feeds, expected, strict=True):
            try:
                outputs = runner.run(feed)
            except TrtkitError as error:
                raise InputError(f"The export of {source} does not run on {_shown(feed)}. {error}") from error
            arrays = dict(zip(outputs, map(_array, wanted.values()), strict=True))
            for (name, got), want in zip(order.matched(outputs, arrays).items(), wanted.values(), strict=True):
                if fault := _difference(got, arrays[name], _MAX_ERROR.get(want.dtype, _MAX_ERROR[torch.float32])):
                    raise TrtkitError(
                        f"The export of {source} differs from it on {_shown(feed)}: '{name}' {fault}. An export cannot "
                        "follow random numbers, state between calls, or Python's branches on a size."
                    )


def _difference(got: Array, want: Array, limit: float) -> str | None:
    if got.shape != want.shape:
        return f"is {show(got.shape)}, not {show(want.shape)}"
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return "has other infinities or NaNs"
    error, size = np.linalg.norm(got[finite] - want[finite]), np.linalg.norm(want[finite])
    return None if error <= limit * size else f"has a relative error of {error / (size or 1):.2g}"


def _array(tensor: Any) -> Array:
    array: Array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
    return array


def _shown(feed: Feed) -> str:
    return listing(f"{name} {show(array.shape)}" for name, array in feed.items())
