"""The torch modules that nodes came from, which torch's default exporter keeps in their metadata."""

import ast
from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from trtkit.core.names import fits
from trtkit.graph.edit import operand, tensors

SCOPES = "pkg.torch.onnx.name_scopes"
_NO_MODULE = "_empty_nn_module_stack"  # how torch starts the scope of a node that one of its own passes made


def modules_of(node: ir.Node) -> list[str]:
    """Return the paths of the modules around a node, outermost first, such as `blocks.0` and `blocks.0.attn`."""
    with suppress(KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # The first is the model itself, and the last is the operation.
        scopes = ast.literal_eval(node.metadata_props[SCOPES])[:-1]
        paths = [path for path in scopes if isinstance(path, str) and path and not path.startswith(_NO_MODULE)]
        return paths + _own_convolution(node, paths[-1]) if paths else []
    return []


def _own_convolution(node: ir.Node, scope: str) -> list[str]:
    """Return the module of a Conv that has the `scope` of a BatchNorm that was folded in. Its weight tells."""
    weight = operand(node, 1) if node.op_type in ("Conv", "ConvTranspose") else None
    path, _, last = ((weight and weight.name) or "").rpartition(".")
    return [path] if last == "weight" and path != scope and path.rpartition(".")[0] == scope.rpartition(".")[0] else []


def nodes_by_module(model: ir.Model) -> dict[str, list[str]]:
    """Return the names of the nodes within each module, a list of modules such as `blocks` included."""
    found: dict[str, dict[str, None]] = {}
    for node in model.graph.all_nodes():
        for parts in (path.split(".") for path in modules_of(node)):
            for end in range(len(parts)):
                found.setdefault(".".join(parts[: end + 1]), {})[node.name or ""] = None
    return {path: list(names) for path, names in found.items()}


def nodes_for(glob: str, known: Sequence[str], model: ir.Model) -> list[str]:
    """Return the `known` names that match a glob or, if none does, the nodes within the modules whose paths do."""
    if found := [name for name in known if fits(name, glob)]:
        return found
    return [name for path, within in nodes_by_module(model).items() if fits(path, glob) for name in within]


def tensor_globs(globs: Sequence[str], model: ir.Model | None) -> list[str]:
    """Return the globs, with the tensors that a module computes in place of one that matches only its path."""
    known, found = tensors(model) if model else {}, []
    for glob in globs:
        nodes = set(nodes_for(glob, (), model)) if model and not any(fits(name, glob) for name in known) else ()
        found += [name for name, value in known.items() if (by := value.producer()) and by.name in nodes] or [glob]
    return found


def module_of(node: ir.Node) -> str | None:
    return next(reversed(modules_of(node)), None)


def unsaid_modules(model: ir.Model) -> dict[str, str]:
    """Return the path of each node's module, where the node's name does not say it."""
    paths = {node.name: module_of(node) for node in model.graph.all_nodes()}
    return {name: path for name, path in paths.items() if name and path and not name.startswith(f"{path}.")}
