"""Any source of data, bound to a model's inputs and served in batches."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import cycle, groupby
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.core.shapes import Dims, ShapeProfile, ShapeRange, TensorSpec
from trtkit.core.threads import thread_count, thread_pool
from trtkit.data.arrays import feeds
from trtkit.data.arrays.binding import ArraySamples
from trtkit.data.arrays.storage import Spool
from trtkit.data.fixed_values import WithFedInputs, fixed_arrays
from trtkit.data.images.pairing import PairedPictures
from trtkit.data.noise import Noise
from trtkit.data.samples import ModelInputs, Placement, Samples, allocate, fixed_batch
from trtkit.data.samples import batch_inputs as batch_inputs
from trtkit.data.synthetic.samples import Synthetic, suited
from trtkit.data.text.lines import Lines
from trtkit.data.text.pairs import Pairs
from trtkit.spec.data import (
    Data,
    DataFiles,
    FileSource,
    FoundImages,
    ImageFolder,
    Preprocess,
    RandomData,
    Source,
    SyntheticData,
    TextFile,
    as_options,
    draw,
    is_default,
    path_of,
)

log = logging.getLogger(__name__)

_BYTES_AHEAD = 512 << 20  # bounds the memory of the batches that threads prepare ahead


@dataclass(frozen=True)
class Batch:
    """`count` real samples, named by `labels`. Any further rows repeat them, to fill a batch of fixed size.

    `indices` are their positions in the whole source, and `placements` has those that are pictures, by row.
    A `whole` feed is one sample, whatever its first axis is. `convention` and `synthetic` are its dataset's.
    """

    feed: dict[str, Array]
    count: int
    labels: list[str]
    indices: Sequence[int] = ()
    placements: dict[int, Placement] = field(default_factory=dict)
    whole: bool = False
    convention: str | None = None
    synthetic: bool = False


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples that can be read any number of times, and are held in memory only a few batches at a time."""

    inputs: Sequence[TensorSpec]
    _samples: Samples
    positions: Sequence[int]  # where the samples are in the whole source, as a batch's `indices` have them
    _origin: str
    synthetic: bool = False  # trtkit made the samples
    timing_only: bool = False  # they are noise that nothing has suited to the model
    lifelike: bool = False  # they hold synthetic pictures or tokens
    unscaled: Sequence[str] = ()  # the inputs that get noise of a guessed scale
    guessed: Sequence[str] = ()  # and those that get pictures of one
    default_preset: bool = False
    transformed: bool = False
    path: Path | None = None
    mask: str | None = None  # the input that is 0 where trtkit itself has padded a sample
    of_texts: bool = False
    paired: bool = False  # samples 2N and 2N + 1 are the two texts of a pair, which no draw parts
    lengths: Callable[[Mapping[str, Dims]], Mapping[str, tuple[int, int]]] = lambda _: {}  # see `sequence_lengths`
    convention: str | None = None  # as options, for one of several that the caller may use
    _conventions: Mapping[str, Samples] = field(default_factory=dict)  # the pictures under each, if there are several
    _frames: "Dataset | None" = None  # what a front end has made these samples of
    _seam: int = 0  # where a batch must end

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def description(self) -> str:
        share = "" if len(self) == len(self._samples) else f"{len(self)} of "
        return f"{share}{len(self._samples)} {self._origin}"

    def source_names(self) -> list[str]:
        """Return the name of every sample in the source, also of those that were not drawn."""
        return [self._samples.label(index) for index in range(len(self._samples))]

    def by_convention(self) -> list["Dataset"]:
        """Return the same samples under each convention of preprocessing that is left, the likeliest first."""
        each = self._conventions.items()
        return [replace(self, _samples=samples, convention=name, _conventions={}) for name, samples in each] or [self]

    def behind(self, inputs: Sequence[TensorSpec], front_end: Callable[[Samples], Samples]) -> "Dataset":
        """Return what a front end makes of these samples, for the `inputs` of the model behind it."""
        return replace(self, inputs=inputs, _samples=front_end(self._samples), _frames=self)

    @property
    def frames(self) -> "Dataset":
        """The same samples as the engine takes them, ahead of any front end."""
        return self if self._frames is None else replace(self._frames, positions=self.positions)

    def subset(self, indices: Iterable[int]) -> "Dataset":
        return replace(self, positions=[self.positions[index] for index in indices], _seam=0)

    def joined(self, other: "Dataset") -> "Dataset":
        """Return these samples and then the rest of another subset of the same data. No batch has some of both."""
        return replace(self, positions=list(dict.fromkeys([*self.positions, *other.positions])), _seam=len(self))

    def split(self, count: int, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Return a seeded draw of `count` samples, and the rest. A fixed batch size rounds it up to whole batches."""
        step = math.lcm(fixed_batch(self.inputs) or 1, 1 + self.paired)
        # A short last batch is drawn only with everything else, so that the draw is never smaller than asked.
        total = len(self) // step
        wanted = math.ceil(max(count, 0) / step)
        chosen = set(draw(total, wanted, seed) if wanted <= total else range(total + 1))
        return (
            self.subset(index for index in range(len(self)) if index // step in chosen),
            self.subset(index for index in range(len(self)) if index // step not in chosen),
        )

    def batches(self, size: int) -> Iterator[Batch]:
        """Yield every sample once, in order. Threads prepare the next batches while the caller works on this one.

        Several conventions take turns by position, so that each has its share of any subset.
        """
        turns = cycle(self._conventions.values() or [self._samples])
        pending: deque[tuple[Batch, list[Future[None]]]] = deque()
        with thread_pool() as pool:
            for group in self._groups(fixed_batch(self.inputs) or max(size, 1)):
                pending.append(self._start(group, [next(turns) for _ in group], pool))
                while _is_enough([batch for batch, _ in pending][1:], 4 * thread_count()):
                    yield self._finish(*pending.popleft())
            while pending:
                yield self._finish(*pending.popleft())

    def profile(self, size: int) -> ShapeProfile:
        """Return the shapes that `batches(size)` yields."""
        fixed = fixed_batch(self.inputs)
        seen = [self._shapes(group[0], fixed or len(group)) for group in self._groups(fixed or max(size, 1))]
        profile = {}
        for spec in self.inputs:
            by_axis = list(zip(*(shapes[spec.name] for shapes in seen), strict=True))
            largest = tuple(map(max, by_axis))
            profile[spec.name] = ShapeRange(tuple(map(min, by_axis)), largest, largest)
        return profile

    def feed(self, shapes: Mapping[str, Dims]) -> dict[str, Array]:
        """Return one feed of exactly these shapes, from the first samples. Arrays are repeated or cropped to fit.

        A sample with an empty array, such as a prompt's cache, has nothing to repeat, so others come before it.
        """
        indices = [i for i in self.positions if all(map(all, self._samples.shapes(i).values()))] or self.positions
        first = indices[0]
        batched = self._batched(first)
        rows = next((shapes[name][0] for name in sorted(batched) if name in shapes), fixed_batch(self.inputs) or 1)
        usual = self._shapes(first, rows)
        feed = {spec.name: allocate(spec, tuple(shapes.get(spec.name, usual[spec.name]))) for spec in self.inputs}
        jobs = [(first, name, out) for name, out in feed.items() if name not in batched]
        for name in sorted(batched):
            jobs += [(indices[row % len(indices)], name, out) for row, out in enumerate(feed[name][:, np.newaxis])]
        with thread_pool() as pool:
            list(pool.map(lambda job: self._samples.fill(*job), jobs))
        # Sequences that were repeated or cropped fill all their steps.
        own = self.lengths(usual)
        for name, bounds in self.lengths({name: out.shape for name, out in feed.items()}).items():
            if bounds != own.get(name):
                feed[name][...] = bounds[1]
        return feed

    def _batched(self, index: int) -> set[str]:
        return set() if self._samples.kind(index) is None else batch_inputs(self.inputs)

    def _shapes(self, index: int, rows: int) -> dict[str, Dims]:
        batched, shapes = self._batched(index), self._samples.shapes(index)
        return {name: (rows, *shape[1:]) if name in batched else shape for name, shape in shapes.items()}

    def _groups(self, size: int) -> Iterator[list[int]]:
        parts = self.positions[: self._seam], self.positions[self._seam :]
        for kind, alike in (group for part in parts for group in groupby(part, self._samples.kind)):
            run, step = list(alike), 1 if kind is None else size
            yield from (run[start : start + step] for start in range(0, len(run), step))

    def _start(
        self, group: list[int], sources: Sequence[Samples], pool: ThreadPoolExecutor
    ) -> tuple[Batch, list[Future[None]]]:
        batched = self._batched(group[0])
        shapes = self._shapes(group[0], fixed_batch(self.inputs) or len(group))
        feed = {spec.name: allocate(spec, shapes[spec.name]) for spec in self.inputs}

        def load(row: int) -> None:
            for name, out in feed.items():
                placement = None
                if name in batched:
                    placement = sources[row].fill(group[row], name, out[row : row + 1])
                    if row + len(group) < len(out):
                        out[row + len(group) :: len(group)] = out[row]
                elif row == 0:
                    placement = sources[row].fill(group[row], name, out)
                if placement:
                    batch.placements.setdefault(row, placement)

        labels = [self._samples.label(index) for index in group]
        batch = Batch(feed, len(group), labels, group, {}, not batched, self.convention, self.synthetic)
        full = all(array.shape[:1] == (len(group),) for array in feed.values())
        if full and isinstance(self._samples, ArraySamples) and self._samples.adjoin(group):
            return batch, [pool.submit(self._samples.fill_all, group, feed)]
        return batch, [pool.submit(load, row) for row in range(len(group))]

    @staticmethod
    def _finish(batch: Batch, jobs: list[Future[None]]) -> Batch:
        for job in jobs:
            job.result()
        return batch


def _is_enough(ahead: Sequence[Batch], samples: int) -> bool:
    size = sum(array.nbytes for batch in ahead for array in batch.feed.values())
    return size >= _BYTES_AHEAD or sum(batch.count for batch in ahead) >= samples


def open_dataset(
    data: Data,
    inputs: Sequence[TensorSpec],
    shapes: Mapping[str, Dims],
    *,
    index_limits: Mapping[str, int] = MappingProxyType({}),
    largest: Mapping[str, Dims] = MappingProxyType({}),
    pairs: Pairs = Pairs.TOGETHER,
) -> Dataset:
    """Bind data to a model's inputs. An iterable or a script is run to its end here, once.

    `shapes` gives images and random data their size; arrays keep their own. `index_limits` holds the table size for
    integer inputs that are used as indices. A text that is too long for `shapes` may be as long as `largest` says.
    """
    data = RandomData() if data is None else data
    fed = fixed_arrays(data.feed, inputs, "--feed") if isinstance(data, Source) else {}
    rest = [spec for spec in inputs if spec.name not in fed]
    if not rest and not isinstance(data, RandomData):
        raise InputError("--feed gives every input its value, which leaves none for the data.")
    dataset = _open(data, ModelInputs(rest, shapes, largest, index_limits), pairs)
    if fed:
        samples = WithFedInputs(dataset._samples, fed, inputs, shapes)
        origin = f"{dataset._origin}, with --feed for {listing(fed)}"
        each = {name: WithFedInputs(one, fed, inputs, shapes) for name, one in dataset._conventions.items()}
        dataset = replace(
            dataset, inputs=inputs, _samples=samples, positions=range(len(samples)), _origin=origin, _conventions=each
        )
    if not isinstance(data, FileSource) or data.samples is None:
        return dataset
    if data.samples > len(dataset):
        log.warning("--samples asks for %d, but the data has only %d. Using them all.", data.samples, len(dataset))
    if isinstance(data, DataFiles) or dataset.paired:
        return dataset.split(data.samples, data.seed)[0]
    return dataset.subset(draw(len(dataset), data.samples, data.seed))


def _open(data: Source | Iterable[Any], model: ModelInputs, pairs: Pairs) -> Dataset:
    """Return all of a source's samples."""
    inputs, shapes = model.specs, model.shapes

    def of(samples: Samples, origin: str, **about: Any) -> Dataset:
        path = path_of(data)
        return Dataset(inputs, samples, range(len(samples)), origin, path=None if path is None else Path(path), **about)

    if isinstance(data, TextFile):
        lines = Lines(data, model, pairs)
        return of(lines, lines.describe(data.path), mask=lines.mask, of_texts=True, paired=lines.paired)
    if isinstance(data, SyntheticData) and (found := suited(data, inputs, shapes)):
        made = {as_options(convention): Synthetic(found, model, convention) for convention in found.conventions}
        one = next(iter(made.values()))
        about = {"lifelike": bool(found.pictures or one.ids), "mask": one.mask, "of_texts": bool(one.ids)}
        guesses = {"unscaled": one.unscaled, "guessed": () if found.certain else one.prepared}
        return of(one, one.origin(found), synthetic=True, _conventions=made if found.others else {}, **about, **guesses)
    if isinstance(data, RandomData):
        noise = Noise(data, model)
        origin = f"random samples (seed {data.seed}): {noise.describe(noise.bounds)}"
        return of(noise, origin, synthetic=True, timing_only=True)
    if isinstance(data, FoundImages):
        each = [PairedPictures(replace(data, preprocess=one), inputs, shapes) for one in data.conventions]
        way = f"under {len(each)} conventions" if data.others else "preprocessing found"
        ways = "; ".join(pictures.describe() for pictures in each)
        origin = f"images from {' and '.join(map(str, data.folders.values()))}, {way} ({data.evidence}): {ways}"
        named = dict(zip(map(as_options, data.conventions), each, strict=True))
        return of(each[0], origin, _conventions=named if data.others else {})
    if isinstance(data, ImageFolder):
        pictures = PairedPictures(data, inputs, shapes)
        given = data.preprocess if isinstance(data.preprocess, Preprocess) else None
        if given and is_default(given) and any(spec._ends for spec in inputs):
            given = Preprocess("yolo", _source="its front end")
        way = f"preset {given.preset or 'yolo (the default)'}" if given else "your own preprocessing"
        way = f"by {given._source}" if given and given._source else way
        origin = f"images from {' and '.join(map(str, data.folders.values()))}, {way}: {pictures.describe()}"
        return of(pictures, origin, default_preset=given is not None and is_default(given), transformed=given is None)
    spool = Spool()
    if isinstance(data, DataFiles):
        origin, items = str(data.path), feeds.from_path(Path(data.path), spool, inputs, shapes)
    elif (isinstance(data, Iterable) or hasattr(data, "__getitem__")) and not isinstance(data, str | bytes | PathLike):
        origin, items = "the iterable", feeds.from_iterable(data, "data", spool, inputs)
    else:
        raise InputError(f"data must be ImageFolder(path), DataFiles(path), RandomData() or an iterable, not {data!r}.")
    if not len(arrays := ArraySamples(items, inputs, spool)):
        raise InputError(f"There are no samples in {origin}.")
    return of(arrays, f"samples from {origin}")
