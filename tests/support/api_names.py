"""Finds the TensorRT names in source code, and checks those that a given TensorRT would reach against its bindings.

An expression is TensorRT's if it comes from `trt`, from a parameter annotated `Any`, or from one of ATTRIBUTES. A
variable named in CLASSES must have the attributes of that class; any other needs them on some class of TensorRT.
Code is skipped where `backend.can`, `hasattr` or `backend.require` keeps this TensorRT out, and so is a function
that only such code mentions.
"""

import ast
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CLASSES = {
    "builder": "Builder",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "desc": "PluginTensorDesc",
    "engine": "ICudaEngine",
    "expr_builder": "IExprBuilder",
    "inspector": "EngineInspector",
    "jit": "IRuntimeConfig",
    "layer": "ILayer",
    "native": "ICudaEngine",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "registry": "IPluginRegistry",
    "runtime": "Runtime",
    "tensor": "ITensor",
}
ATTRIBUTES = ("trt", "native", "context", "runtime")
ALWAYS = ("trt", "builder", "network", "parser", "jit")
SOMETHING = object()


@dataclass(frozen=True)
class Instance:
    of: type


class Checker:
    """`seen` and `missing` hold names as `Owner.name`; `missing` says where each is."""

    def __init__(self, backend):
        self.backend, self.trt = backend, backend.trt
        classes = [item for item in vars(self.trt).values() if isinstance(item, type)]
        self.anywhere = {name for owner in (*classes, self.trt, dict, list, str, np.ndarray) for name in dir(owner)}
        self.binary = Path(sys.modules[self.trt.Builder.__module__].__file__).read_bytes()
        self.refused_options, self.refusing_functions, self.unreached = set(), set(), set()

    def check(self, sources, exported=()):
        trees = {file: ast.parse(text) for file, text in sources.items()}
        mentioned = {node.id for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.Name)}
        # The earlier rounds learn what is refused or unreached, wherever that is written.
        for _ in range(3):
            self.seen, self.missing, self.reached = set(), [], set(exported)
            for file, tree in trees.items():
                self.file = file
                self.block(tree.body, {})
            self.unreached = mentioned - self.reached
        return self.missing

    def named(self, name):
        if name == "trt":
            return self.trt
        return Instance(getattr(self.trt, CLASSES[name])) if hasattr(self.trt, CLASSES.get(name, "")) else SOMETHING

    def has(self, owner, name):
        return name in self.anywhere if owner is SOMETHING else hasattr(getattr(owner, "of", owner), name)

    def use(self, owner, name, node):
        if owner is None or name.startswith("_"):
            return None
        title = "?" if owner is SOMETHING else "trt" if owner is self.trt else getattr(owner, "of", owner).__name__
        self.seen.add(f"{title}.{name}")
        if not self.has(owner, name):
            self.missing.append(f"{self.file}:{node.lineno}: {title}.{name}")
            return None
        member = None if owner is SOMETHING or isinstance(owner, Instance) else getattr(owner, name)
        return member if isinstance(member, type) else SOMETHING

    def block(self, statements, scope):
        """How the block always ends on this TensorRT: `refused`, `left`, or None if it may run through."""
        return next(filter(None, (self.statement(statement, scope) for statement in statements)), None)

    def statement(self, node, scope):
        match node:
            case ast.FunctionDef(name) if name in self.unreached and not node.col_offset:
                pass
            case ast.FunctionDef():
                inner = dict(scope)
                for argument in (*node.args.args, *node.args.kwonlyargs):
                    untyped = argument.annotation and ast.unparse(argument.annotation) == "Any"
                    self.bind(ast.Name(argument.arg), SOMETHING if untyped else None, inner)
                if self.block(node.body, inner) == "refused":
                    self.refusing_functions.add(node.name)
                else:
                    self.callbacks(node)
            case ast.If():
                self.value(node.test, scope)
                truth = self.truth(node.test, scope)
                if truth is not None:
                    return self.block(node.body if truth else node.orelse, scope)
                if self.block(node.body, scope) == "refused" and (option := self.option(node.test)):
                    self.refused_options.add(option)
                self.block(node.orelse, scope)
            case ast.Return() | ast.Raise() | ast.Continue() | ast.Break():
                self.children(node, scope)
                return "left"
            case ast.Assign() | ast.AnnAssign() if node.value:
                value = self.value(node.value, scope)
                for target in getattr(node, "targets", None) or [node.target]:
                    self.bind(target, value, scope)
            case ast.Expr(ast.Call(ast.Attribute(attr="require"), [present, *_])):
                self.children(node, scope)
                return "refused" if self.truth(present, scope) is False else None
            case ast.Expr(ast.Call(ast.Name(name))) if name in self.refusing_functions:
                self.children(node, scope)
                return "refused"
            case _:
                self.children(node, scope)
        return None

    def children(self, node, scope):
        if isinstance(node, ast.For | ast.comprehension):
            self.bind(node.target, self.value(node.iter, scope) and SOMETHING, scope)
        for _, field in ast.iter_fields(node):
            items = [item for item in (field if isinstance(field, list) else [field]) if isinstance(item, ast.AST)]
            if items and isinstance(items[0], ast.stmt):
                self.block(items, scope)
            else:
                for item in items:
                    self.value(item, scope)

    def bind(self, target, value, scope):
        if isinstance(target, ast.Name):
            scope[target.id] = self.named(target.id) if value is SOMETHING else value
        elif isinstance(target, ast.Tuple):
            for item in target.elts:
                self.bind(item, None, scope)
        else:
            self.value(target, scope)

    def value(self, node, scope):
        """TensorRT's module, one of its classes, an Instance, SOMETHING of TensorRT's, or None for anything else."""
        match node:
            case ast.Name(name):
                self.reached.add(name)
                return self.named(name) if name in ALWAYS else scope.get(name)
            case ast.Attribute(owner, name):
                member = self.use(self.value(owner, scope), name, node)
                return self.named(name) if name in ATTRIBUTES else member
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(name)]):
                return self.use(self.value(owner, scope), name, node)
            case ast.Call(ast.Name("map" | "next" | "list" | "reversed"), [first, *_]) | ast.Call(first):
                self.children(node, scope)
                return self.value(first, scope) and SOMETHING
            case ast.Subscript(first, index):
                self.value(index, scope)
                return self.value(first, scope) and SOMETHING
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                inner = dict(scope)
                for generator in node.generators:
                    self.children(generator, inner)
                results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
                return [self.value(result, inner) for result in results][-1] and SOMETHING
            case ast.IfExp(test, body, orelse):
                self.value(test, scope)
                branches = {True: [body], False: [orelse], None: [body, orelse]}[self.truth(test, scope)]
                return next(filter(None, [self.value(branch, scope) for branch in branches]), None)
            case ast.BoolOp(operator, operands):
                for operand in operands:
                    self.value(operand, scope)
                    if self.truth(operand, scope) is isinstance(operator, ast.Or):
                        break
            case ast.NamedExpr(target, source):
                self.bind(target, self.value(source, scope), scope)
            case _:
                self.children(node, scope)
        return None

    def option(self, node):
        """`x` for `options.x`."""
        return node.attr if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("options") else None

    def truth(self, node, scope):
        """What a condition is on this TensorRT, or None if it depends on something else."""
        match node:
            case ast.Attribute(ast.Name("can") | ast.Attribute(attr="can"), name):
                return getattr(self.backend.can, name)
            case ast.Attribute() if self.option(node) in self.refused_options:
                return False
            case ast.Call(ast.Name("hasattr" | "getattr"), [owner, ast.Constant(name), *_]):
                if isinstance(owner, ast.Call) and ast.unparse(owner.func) == "type":
                    owner = owner.args[0]
                return None if (owner := self.value(owner, scope)) is None else self.has(owner, name)
            case ast.UnaryOp(ast.Not(), operand):
                return None if (truth := self.truth(operand, scope)) is None else not truth
            case ast.BoolOp(operator, operands):
                decisive, truths = isinstance(operator, ast.Or), []
                for operand in operands:
                    truths.append(self.truth(operand, scope))
                    if truths[-1] is decisive:
                        return decisive
                return None if None in truths else not decisive
        return None

    def callbacks(self, function):
        """In a function that implements an interface, a dictionary's keys are the interface's methods.

        The bindings look these up by name, but do not list them all as attributes.
        """
        nodes = list(ast.walk(function))
        if any(isinstance(node, ast.Call) and ast.unparse(node.func).endswith("implement") for node in nodes):
            for key in (key for node in nodes if isinstance(node, ast.Dict) for key in node.keys):
                name = key.value if isinstance(key, ast.Constant) else "_"
                if not name.startswith("_") and f"{name}\0".encode() not in self.binary:
                    self.missing.append(f"{self.file}:{key.lineno}: callback.{name}")


def runtime_sources(root):
    """Every module of trtkit/runtime but those about CUDA alone, and the names that the rest imports from them."""
    sources, exported = {}, set()
    for path in sorted((root / "trtkit").rglob("*.py")):
        text = path.read_text(encoding="utf-8")
        if not path.is_relative_to(root / "trtkit" / "runtime"):
            imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
            exported |= {name.name for node in imports if "runtime" in (node.module or "") for name in node.names}
        elif not path.name.endswith(("device.py", "driver.py", "contexts.py")):
            sources[path.relative_to(root).as_posix()] = text
    return sources, exported
