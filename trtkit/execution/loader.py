"""Opening models and engines to run them side by side, on the same data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from trtkit.core.ends import Ends, ends_in
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.record import Record, is_engine, read_record
from trtkit.core.shapes import Dims, ShapeProfile, Shapes, TensorSpec, opt_shapes, show
from trtkit.data import batching
from trtkit.data.dataset import Dataset
from trtkit.data.freezing import without_frozen
from trtkit.data.text.pairs import Pairs
from trtkit.execution.engine_runner import DebugRunner, EngineRunner
from trtkit.execution.runnable import load_runnable
from trtkit.execution.runner import Runner
from trtkit.graph.edit import input_specs, output_shapes
from trtkit.graph.load import is_caffe
from trtkit.spec.build import built_with
from trtkit.spec.data import Data
from trtkit.spec.options import BuilderOptions
from trtkit.spec.tasks import TaskOptions


@dataclass
class Side:
    """A `model`, or an engine with its `runner`, `profiles` and `record`. A model's runner is the caller's to open."""

    name: str
    inputs: Sequence[TensorSpec] = ()
    model: ir.Model | None = None
    runner: Runner | None = None
    profiles: Sequence[ShapeProfile] = ()
    record: Record | None = None
    output_shapes: Mapping[str, Dims] = field(default_factory=dict)

    @property
    def ends(self) -> Ends:
        return self.record.ends if self.record else ends_in(self.model.metadata_props if self.model else {})

    @classmethod
    def of_model(cls, name: str, model: ir.Model) -> "Side":
        return cls(name, input_specs(model), model, output_shapes=output_shapes(model))


@dataclass(frozen=True)
class Loader:
    """Opens models and engines with the user's options. `weights` are a Caffe network's, and `stack` closes engines.

    An engine whose calls are `repeated` runs as a CUDA graph.
    """

    weights: PathLike | None
    shapes: Shapes
    options: BuilderOptions
    stack: ExitStack
    repeated: bool = False

    @classmethod
    def of(
        cls, paths: Sequence[Path], weights: PathLike | None, shapes: Shapes, options: BuilderOptions, stack: ExitStack
    ) -> "Loader":
        """Return a loader that freezes models as the engines among `paths` were, by default at the same sizes."""
        if weights is not None and not any(map(is_caffe, paths)):
            raise InputError("--weights only applies to a Caffe network, and none is given. Leave it out.")
        for built in map(built_with, filter(None, map(read_record, paths))):
            options = replace(options, freeze={**built.options.freeze, **options.freeze})
            if not shapes and without_frozen(built.shapes, options.freeze) != list(built.shapes):
                shapes = built.shapes
        return cls(weights, shapes, options, stack)

    @property
    def data_shapes(self) -> Shapes:
        """The shapes of the inputs that are not frozen."""
        return without_frozen(self.shapes, self.options.freeze)

    def model(self, path: Path) -> ir.Model:
        """Load a model in a form that onnxruntime can run."""
        weights = self.weights if is_caffe(path) else None
        return load_runnable(path, weights, self.shapes, self.options.plugins, self.options.freeze)

    def open(self, path: Path, inner: Callable[[str], bool] | None = None) -> Side:
        """Open a model or an engine. With `inner`, an engine gives the debug tensors and outputs that it accepts."""
        if not is_engine(path):
            return Side.of_model(str(path), self.model(path))
        runner = DebugRunner(path, inner, self.options) if inner else EngineRunner(path, self.options, self.repeated)
        self.stack.enter_context(runner)
        return Side(str(path), runner.inputs, None, runner, runner.profiles, read_record(path), runner.output_shapes)

    def data(
        self, sides: Sequence[Side], data: Data, model: ir.Model | None, task: TaskOptions = TaskOptions()
    ) -> tuple[Dataset, dict[str, Dims]]:
        """Open data that suits all the sides, and return it with its shapes. The `model` bounds random indices."""
        # An engine's inputs are the stricter: they have ranges, and may be static where the model's are not.
        strict = max(sides, key=lambda side: (bool(side.profiles), -sum(spec.shape.count(-1) for spec in side.inputs)))
        profile = batching.wanted_profile(strict.inputs, self.data_shapes, strict.profiles)
        pairs = Pairs.of(sides[-1].output_shapes, task)
        return batching.open_data(data, strict.inputs, profile, model, pairs), opt_shapes(profile)


def takes_same_data(first: TensorSpec, second: TensorSpec) -> bool:
    """Return whether one array suits both inputs.

    Types may differ, as INT64 does on TensorRT 8.6, but bytes mean something else than floats do.
    """
    return (
        (first.dtype == "uint8") == (second.dtype == "uint8")
        and len(first.shape) == len(second.shape)
        and all(-1 in sizes or sizes[0] == sizes[1] for sizes in zip(first.shape, second.shape, strict=True))
    )


def require_same_inputs(first: Side, second: Side, remedy: str, by_name: bool = True) -> None:
    """Fail, with the `remedy` as advice, if two sides cannot be given the same feeds."""
    ours, theirs = (sorted(side.inputs, key=lambda spec: spec.name) for side in (first, second))
    if len(ours) != len(theirs) or not all(
        (one.name == other.name or not by_name) and takes_same_data(one, other)
        for one, other in zip(ours, theirs, strict=True)
    ):
        takes = [
            listing(f"{spec.name} {spec.dtype} {show(spec.shape)}" for spec in side.inputs) for side in (first, second)
        ]
        raise InputError(
            f"{first.name} takes {takes[0]}, but {second.name} takes {takes[1]}, so they cannot share data. "
            f"Compare two forms of one model, {remedy}."
        )
