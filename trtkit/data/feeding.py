"""`--feed`: samples in which some inputs always have the same value."""

import math
from collections.abc import Hashable, Mapping, Sequence

from trtkit.core.arrays import Array
from trtkit.core.shapes import Dims, TensorSpec
from trtkit.data.samples import Placement, Samples, batch_inputs, repeat_to


class WithFedInputs:
    """Samples with the values of `--feed` added. `source` has the other inputs.

    Where the two cannot share a batch, several of its samples make one whole feed.
    """

    def __init__(
        self, source: Samples, fed: Mapping[str, Array], inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims]
    ) -> None:
        self._source, self._fed, self._inputs, self._wanted = source, fed, inputs, shapes
        rest = [spec for spec in inputs if spec.name not in fed]
        self._batched, theirs = batch_inputs(inputs), batch_inputs(rest)
        self._whole = self._batched - fed.keys() != theirs or not theirs
        self._stacked = theirs if self._whole and len(source) and source.kind(0) is not None else set()
        sizes = (shapes.get(spec.name, spec.shape)[0] for spec in rest if spec.name in self._stacked)
        self._rows = max(1, *sizes, 1)

    def __len__(self) -> int:
        return math.ceil(len(self._source) / self._rows)

    def label(self, index: int) -> str:
        return self._source.label(index * self._rows)

    def shapes(self, index: int) -> Mapping[str, Dims]:
        own = self._source.shapes(index * self._rows)
        shapes = {name: (self._rows, *shape[1:]) if name in self._stacked else shape for name, shape in own.items()}
        named = {
            spec.symbol(axis): size
            for spec in self._inputs
            for axis, size in enumerate(shapes.get(spec.name, ()))
            if spec.symbol(axis)
        }
        for spec in self._inputs:
            if (array := self._fed.get(spec.name)) is not None:
                wanted = self._wanted.get(spec.name, spec.shape)
                sizes = [
                    named.get(spec.symbol(axis), wanted[axis]) if size == 1 else size
                    for axis, size in enumerate(array.shape)
                ]
                if spec.name in self._batched and self.kind(index) is not None:
                    sizes[0] = 1
                shapes[spec.name] = tuple(1 if size < 0 else size for size in sizes)
        return shapes

    def kind(self, index: int) -> Hashable | None:
        return None if self._whole else self._source.kind(index)

    def fill(self, index: int, name: str, out: Array) -> Placement | None:
        if name in self._fed:
            array = self._fed[name]
            if name in self._batched and len(out) == 1 < len(array):  # a value for each row of a batch
                array = array[index % len(array), None]
            out[...] = repeat_to(array, out.shape, f"--feed for '{name}'")
            return None
        if name not in self._stacked:
            return self._source.fill(index * self._rows, name, out)
        rows = [(index * self._rows + row) % len(self._source) for row in range(len(out))]
        return [self._source.fill(sample, name, out[row : row + 1]) for row, sample in enumerate(rows)][0]  # noqa: RUF015
