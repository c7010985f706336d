"""The public way to get a model's or an engine's answers, call after call."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.ImageOps import exif_transpose

from trtkit.core import scratch
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.shapes import Shapes, TensorSpec, show
from trtkit.core.values import Values
from trtkit.data.arrays.feeds import as_numbers
from trtkit.data.batching import wanted_shapes
from trtkit.data.dataset import Batch
from trtkit.data.fixed_values import fixed_arrays
from trtkit.data.images.folder import PictureInput, transformed
from trtkit.data.samples import Placement, allocate, batch_inputs, fixed_batch, is_mask
from trtkit.evaluation.conventions import find_conventions
from trtkit.evaluation.pairing import with_recorded_preprocessing
from trtkit.evaluation.sample import Case
from trtkit.execution.loader import Loader
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.runnable import recorded_model
from trtkit.running.answers import Answer, Reader
from trtkit.runtime.cuda.interop import DEFAULT_STREAM, borrow
from trtkit.sources.info import informed_run
from trtkit.sources.info_files import Names, read_names
from trtkit.sources.resolve import as_path, resolve
from trtkit.spec.build import built_with
from trtkit.spec.data import FoundImages, ImageFolder, Preprocess, lacks_preprocessing
from trtkit.spec.models import Model
from trtkit.spec.options import BuilderOptions
from trtkit.spec.tasks import TaskOptions


class Predictor(AbstractContextManager["Predictor"]):
    """A model on the CPU or an engine, kept open to answer as `run` does. Calls from several threads take turns."""

    def __init__(
        self,
        model: Model,
        *,
        confidence: float | None = None,
        names: Names = None,
        tasks: Sequence[str] | Mapping[str, str] = (),
        preprocess: Preprocess | Callable[[Any], Any] = Preprocess(),
        feed: Values | None = None,
        shapes: Shapes = (),
        weights: PathLike | None = None,
        options: BuilderOptions = BuilderOptions(),
    ) -> None:
        self._path, self._lock = resolve(as_path(model, None, shapes)[0]), threading.Lock()
        with ExitStack() as stack:
            loader = replace(Loader.of([self._path], weights, shapes, options, stack), repeated=True)
            self._side = side = loader.open(self._path)
            built, self._front = built_with(side.record), side.ends.front
            given = ImageFolder("", preprocess, feed={**getattr(built.data, "feed", {}), **(feed or {})})
            data, shapes, info = informed_run([self._path], given, loader.shapes)
            self._data: Any = with_recorded_preprocessing(data, side.record)
            self._loader, self._fed = replace(loader, shapes=shapes), fixed_arrays(given.feed, side.inputs, "--feed")
            self._runner, self._batched = side.runner or OnnxRunner(side.model), batch_inputs(side.inputs)  # type: ignore[arg-type]
            task = TaskOptions(tasks=tasks or built.task.tasks, _info=info)
            self._reader = Reader(task, side, read_names(names), confidence)
            self._stack = stack.pop_all()

    def __call__(self, given: Any) -> list[Answer]:
        """Return an answer for each sample.

        `given` is a picture, as a uint8 array of height x width x 3 or as Pillow's, or a list or an array of them.
        An array is RGB, or in the engine's `frame_order`. Anything else is taken as the model's own input, or its
        inputs by name. Those, and the frames of an engine that takes them, may be on the engine's GPU.
        """
        if given is None or isinstance(given, str | Path):
            raise InputError(f"{given!r} is no picture or tensor. For files and texts, use `trtkit.run`.")
        with self._lock:
            if (frames := self._as_frames(given)) is not None:
                if self._reader.has_final_boxes and not self._fed:
                    return self._reader.final_boxes(self._runner.run({self._input.name: frames}))
                count, size = frames.shape[0], (frames.shape[2], frames.shape[1])
                cases = [self._run({self._input.name: frames}, [Placement(size, size, size, path=Path())] * count)]
            elif (pictures := _as_pictures(given)) is None:
                cases = [self._run(given if isinstance(given, Mapping) else {self._input.name: given})]
            elif len(self._conventions) > 1:
                raise self._which_convention()
            else:
                cases = list(self._run_pictures(pictures, self._conventions[0]))
            return [answer for *_, answer in self._reader.read(cases)]

    def _as_frames(self, given: Any) -> Any:
        """Return an array or a GPU tensor as a batch, if those are frames that the engine takes as they are."""
        if not (self._front and self._front.frames and hasattr(given, "ndim") and self._side.profiles):
            return None
        frames = given[None] if given.ndim == 3 else given
        fits = any(each[self._front.input].holds(tuple(frames.shape)) for each in self._side.profiles)
        return frames if fits or (frames.ndim == 4 and not isinstance(given, np.ndarray)) else None

    @cached_property
    def _input(self) -> TensorSpec:
        """The input that takes the samples."""
        left = sorted((spec for spec in self._side.inputs if spec.name not in self._fed), key=lambda s: -len(s.shape))
        if not left:
            raise InputError("--feed gives every input its value, which leaves none for the samples.")
        if len(left) > 1:
            others = " ".join(f"--feed {spec.name}:VALUE" for spec in left[1:])
            raise InputError(f"One input must be left for the samples, and the model has {len(left)}. Give {others}.")
        return left[0]

    def _shapes(self, end: str) -> dict[str, tuple[int, ...]]:
        return wanted_shapes(self._side.inputs, self._loader.data_shapes, self._side.profiles, end)

    @cached_property
    def _conventions(self) -> list[PictureInput | Callable[[Any], Any]]:
        """Each way to prepare a picture that the evidence leaves, the likeliest first."""
        data, side, shapes = self._data, self._side, self._shapes("opt")
        if callable(data.preprocess):
            return [data.preprocess]
        given = PictureInput(data.preprocess, self._input, shapes)
        if lacks_preprocessing(data) and not isinstance(data, FoundImages) and self._input.dtype != "uint8":
            if (model := side.model or recorded_model(side.record, self._loader.options.plugins)) is None:
                raise self._which_convention()
            with scratch.temporary() as folder:  # the search runs on test cards, and needs only some picture
                Image.new("RGB", (64, 64), "grey").save(folder / "grey.png")
                found = find_conventions(model, replace(data, path=folder), shapes, TaskOptions(), None)
            self._data = data = found or data
        return [PictureInput(each, self._input, shapes) for each in getattr(data, "conventions", ())] or [given]

    def _which_convention(self, evidence: str = "") -> InputError:
        choices = getattr(self._data, "choices", "--preprocess yolo")
        return InputError(
            f"Nothing says how {self._path} takes its pictures, and the answer depends on it{evidence}. "
            f"Give the preprocessing that it was trained with, such as {choices}."
        )

    def _run_pictures(self, pictures: Sequence[Any], way: PictureInput | Callable[[Any], Any]) -> Iterator[Case]:
        """Prepare the pictures, and run them in batches that the model takes."""
        spec, tensors, placements = self._input, [], []
        step = -1 if self._front and self._front.order == "bgr" else 1
        for each in pictures:
            picture = Image.fromarray(each[..., ::step]) if isinstance(each, np.ndarray) else exif_transpose(each)
            if isinstance(way, PictureInput):
                tensors.append(allocate(spec, way.shape_for(picture.size)))
                placements.append(way.fit(picture, tensors[-1], Path()))
            else:  # the user's function is taken to stretch the picture
                tensors.append(tensor := transformed(way, picture.convert("RGB"), "a picture", spec))
                canvas = (tensor.shape[-3:-1] if tensor.shape[-1] == 3 else tensor.shape[-2:])[::-1]
                placements.append(Placement(picture.size, canvas, canvas, path=Path()))
        fixed = fixed_batch([spec]) if len(spec.shape) == 4 else 1
        least, most = (fixed or self._shapes(end).get(spec.name, (1,))[0] for end in ("min", "max"))
        while tensors:
            count = len(list(takewhile(lambda each: each.shape == tensors[0].shape, tensors[:most])))
            batch = np.concatenate(tensors[:count] + tensors[:1] * (least - count))
            yield self._run({spec.name: batch}, placements[:count])
            del tensors[:count], placements[:count]

    def _run(self, given: Mapping[str, Any], placements: Sequence[Placement] = ()) -> Case:
        """Run one batch. Of tensors on the GPU, the tasks see only the shapes, and an attention mask's values."""
        feed, seen = dict(given), {}
        for name, value in given.items():
            lent = borrow(value, f"Input '{name}'", DEFAULT_STREAM, True)
            if lent is None or is_mask(name) or self._side.model:
                seen[name] = as_numbers(value.get() if lent and hasattr(value, "get") else value, f"'{name}'")
                feed[name] = seen[name]
            else:
                seen[name] = np.broadcast_to(np.float32(0), lent.shape)
        rows = min((len(seen[name]) for name in self._batched & seen.keys() if seen[name].ndim), default=1)
        for spec in self._side.inputs:
            if spec.name not in feed and (array := self._fed.get(spec.name)) is not None:
                shape = np.maximum(array.shape, (rows, *spec.shape[1:]) if spec.name in self._batched else spec.shape)
                feed[spec.name] = seen[spec.name] = np.broadcast_to(array, shape.astype(int).tolist())
            elif spec.name in seen and seen[spec.name].dtype == np.uint8 and "float" in spec.dtype:
                raise InputError(f"A picture must be height x width x 3, not {show(seen[spec.name].shape)}.")
        count = len(placements) or rows
        batch = Batch(seen, count, [""] * count, range(count), dict(enumerate(placements)), not self._batched)
        return Case(batch, self._runner.run(feed), self._side.inputs)

    def close(self) -> None:
        """Free the GPU's memory now, rather than when the object is collected."""
        self._stack.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_pictures(given: Any) -> list[Any] | None:
    """Return the pictures that are given, or None if it is anything else."""
    several = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim == 4)
    found = list(given) if several else [given]
    arrays = (each for each in found if not isinstance(each, Image.Image))
    are_pictures = all(isinstance(a, np.ndarray) and a.dtype == "u1" and a.shape[2:] == (3,) and a.size for a in arrays)
    return found if are_pictures else None
