"""Synthetic samples: a picture, tokens or noise for each of a model's inputs."""

import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.core.shapes import Dims, TensorSpec
from trtkit.data.images.folder import find_layout, normalization
from trtkit.data.noise import Noise
from trtkit.data.samples import ModelInputs, Placement, dtype_of, is_float, is_mask, known_shape
from trtkit.data.synthetic.pictures import draw_picture
from trtkit.data.synthetic.tokens import Vocabulary, likely_vocabularies
from trtkit.data.text.lines import roles_of
from trtkit.spec.data import FoundSynthetic, Layout, Preprocess, SyntheticData, resolve

LEAST_SIDE = 8  # pixels. An axis that is shorter counts something else
LONG_TEXTS = 16  # one text in so many has the profile's greatest length
POSITIVE = 0.01, 1
NO_PICTURES = "The picture options apply to no input: none has the shape of a picture of 1 or 3 channels."


def picture_layout(spec: TensorSpec, shape: Dims, wanted: Layout | None = None) -> Layout | None:
    """Return where the channels are, if the input has the shape and the type of a picture."""
    if len(shape) not in (3, 4) or is_mask(spec.name) or not (is_float(dtype_of(spec)) or spec.dtype == "uint8"):
        return None
    with suppress(InputError):
        layout = find_layout(spec.name, shape, wanted)
        sides = shape[-2:] if layout == "nchw" else shape[-3:-1]
        sequences = len(shape) == 3 and layout == "nchw" and spec.shape[0] < 0  # a batch of 1 or 3
        return layout if min(sides) >= LEAST_SIDE and not sequences else None
    return None


def suited(data: SyntheticData, inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims]) -> FoundSynthetic | None:
    """Return the data with its picture inputs. Outside a build, only a preprocessing or a tokenizer asks for that."""
    if isinstance(data, FoundSynthetic):
        return data
    if data.preprocess == Preprocess():
        return FoundSynthetic(**vars(data)) if data.tokenizer else None
    layouts = {each.name: picture_layout(each, known_shape(each, shapes), data.preprocess.layout) for each in inputs}
    if not any(layouts.values()):
        raise InputError(NO_PICTURES)
    return FoundSynthetic(**vars(data), pictures={name: each for name, each in layouts.items() if each})


class Synthetic(Noise):
    """Noise, with pictures in the inputs that take them, and token sequences for a text model.

    `unscaled` has the inputs whose noise is a guess, since nothing bounds them.
    """

    def __init__(self, data: FoundSynthetic, model: ModelInputs, preprocess: Preprocess) -> None:
        layouts, inputs, index_limits = data.pictures, model.specs, model.index_limits
        pictured = [spec for spec in inputs if spec.name in layouts]
        super().__init__(data, model, any(len(s.shape) == 3 for s in pictured))
        self._layouts, self._preprocess, self._largest = layouts, preprocess, model.largest
        # A frame has the detail that is left of it behind the front end.
        self._inner = {s.name: s._ends.front.size for s in pictured if s._ends.front and s._ends.front.size}
        free = [spec for spec in inputs if spec.name not in {*layouts, *self.given}]
        self._roles = _text_roles(free, index_limits, data.tokenizer is not None)
        self.mask = next((name for name, role in self._roles.items() if role == "mask"), None)
        self.ids = next((name for name, role in self._roles.items() if role == "ids"), None)
        if self.ids:
            self._table = index_limits[self.ids]
            self._vocabularies = [Vocabulary.of(data.tokenizer)] if data.tokenizer else likely_vocabularies(self._table)
        elif data.tokenizer:
            raise InputError("--tokenizer only applies to a model that takes token ids, and this has no such input.")
        self._sizes = [spec.name for spec in free if layouts and _holds_size(spec)]
        rest = [spec for spec in free if spec.name not in (*self._roles, *self._sizes, *index_limits)]
        self.unscaled = tuple(spec.name for spec in rest if not is_mask(spec.name) and dtype_of(spec).itemsize > 1)
        self.bounds |= {name: POSITIVE for name in self.unscaled if data.positive and self.bounds[name][0] < 0}
        # These get the convention, since neither a range nor their type says what their values are.
        self.prepared = tuple(spec.name for spec in pictured if spec.name not in self.given and spec.dtype != "uint8")

    def origin(self, data: FoundSynthetic) -> str:
        """Say what the samples are made of, and what is a guess."""
        parts = []
        if self.prepared:
            ways = "; ".join(map(_values_under, data.conventions))
            source = data.evidence or data.preprocess._source
            parts.append(f"pictures {ways}" + (f" ({source})" if source else ""))
        if bounded := [name for name in self._layouts if name not in self.prepared]:
            parts.append(f"pictures in {self.describe(bounded)}")
        if self.ids:
            special = "by the tokenizer" if data.tokenizer else "guessed from the size of the table"
            parts.append(f"tokens in texts of mixed lengths, with special tokens {special}")
        noisy = [name for name in self._names if name not in (*self._layouts, *self._roles, *self._sizes)]
        if parts:
            noisy = [name for name in noisy if not is_mask(name)]
            parts += [f"noise in {self.describe(noisy)}"] if noisy else []
        guess = f", a guess that --range replaces for {listing(self.unscaled)}" if self.unscaled else ""
        return f"synthetic samples (seed {self._seed}): {'; '.join(parts) or self.describe(noisy)}{guess}"

    def label(self, index: int) -> str:
        return f"synthetic sample {index}"

    def shapes(self, index: int) -> Mapping[str, Dims]:
        if not self._is_long(index):
            return self._shapes
        return self._shapes | {name: (*self._shapes[name][:-1], self._largest[name][-1]) for name in self._roles}

    def kind(self, index: int) -> Hashable | None:
        return None if (kind := super().kind(index)) is None else (kind, self._is_long(index))

    def fill(self, index: int, name: str, out: Array) -> Placement | None:
        random = np.random.default_rng([self._seed, index])
        if name in self._layouts:
            # Half of the samples have one scene in every input, as a stereo pair nearly does.
            own = np.random.default_rng([self._seed, index, self._names.index(name)])
            return self._fill_picture(own if random.random() < 0.5 else random, name, out)
        if name in self._roles:
            for row in out.reshape(-1, out.shape[-1]):
                self._fill_text(random, name, row, self._is_long(index))
        elif name in self._sizes:
            first, layout = next(iter(self._layouts.items()))
            out[...] = self._shapes[first][-2:] if layout == "nchw" else self._shapes[first][-3:-1]
        else:
            super().fill(index, name, out)
            if is_mask(name) and name not in self.given and self._layouts and out.ndim > 2:
                out[..., int(out.shape[-1] * random.uniform(0.1, 1.3)) + 1 :] = 0  # all ones may hide the picture
        return None

    def _is_long(self, index: int) -> bool:
        """Return whether this is one of the last texts, and those may be longer. Only such inputs may have a length."""
        if not self.ids or self._roles.keys() != set(self._names) or self.ids not in self._largest:
            return False
        longer = self._largest[self.ids][-1] > self._shapes[self.ids][-1]
        return longer and index >= len(self) - len(self) // LONG_TEXTS

    def _fill_picture(self, random: np.random.Generator, name: str, out: Array) -> Placement:
        planes = out if self._layouts[name] == "nchw" else np.moveaxis(out, -1, -3)
        channels, height, width = planes.shape[-3:]
        picture = draw_picture(random, *self._inner.get(name, (height, width))).resize((width, height))
        picture = picture.convert("RGB" if channels == 3 else "L")
        pixels = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)
        if name not in self.prepared:
            low, high = self.bounds[name]
            planes[...] = pixels / 255 * (high - low) + low + (0 if is_float(out.dtype) else 0.5)
        else:
            multiplier, offset = np.array(normalization(self._preprocess, channels), np.float32).reshape(2, -1, 1, 1)
            planes[...] = pixels * multiplier + offset
        return Placement(picture.size, picture.size, picture.size)

    def _fill_text(self, random: np.random.Generator, name: str, out: Array, long: bool) -> None:
        """Write one input's part of a text. Each input gets the same draws, and so the same text."""
        assert self.ids is not None
        most, vocabulary = len(out), self._vocabularies[random.integers(len(self._vocabularies))]
        # Most real texts are short. A model with no mask may not expect padding.
        drawn, padded = round(4 * (most / 3) ** random.random()), self.mask or random.random() < 0.5
        length = min(drawn, most) if (padded or "padding" in self._roles.values()) and not long else most
        first = length // 2 if "types" in self._roles.values() and random.random() < 0.25 else length
        ids = vocabulary.draw(random, self._table, first)
        ids += vocabulary.draw(random, self._table, length - first + len(vocabulary.start))[len(vocabulary.start) :]
        places, role = np.arange(most), self._roles[name]
        if role == "ids":
            out[:length], out[length:] = ids, min(vocabulary.padding, self._table - 1)
        elif role == "types":
            out[...] = (places >= first) & (places < length) & (self.bounds[name][1] > 0)
        elif role == "places":
            out[...] = places
        else:
            out[...] = (places < length) == (role == "mask")


def _values_under(settings: Preprocess) -> str:
    """Return the values that a convention gives, which is all of it that matters to a synthetic picture."""
    multiplier, offset = np.array(normalization(settings))
    order = " as BGR" if resolve(settings).bgr else ""
    return f"from {offset.min() + 0:.3g} to {(255 * multiplier + offset).max():.3g}{order}"


def _text_roles(inputs: Sequence[TensorSpec], limits: Mapping[str, int], told: bool) -> dict[str, str]:
    """Return what each input takes, if they are a text model's. Other indices, such as a user's number, are not."""
    roles = roles_of(inputs)
    tables = [name for name, role in roles.items() if role == "ids" and limits.get(name, 0) > 2]
    ids = "input_ids" if "input_ids" in tables else tables[0] if len(tables) == 1 else None
    if ids is None or not (told or len(roles) > 1 or re.search("input|token|word|text", ids.lower())):
        return {}
    shape = next(spec.shape for spec in inputs if spec.name == ids)
    alike = {spec.name for spec in inputs if spec.shape == shape}
    return {name: role for name, role in roles.items() if name == ids or (role != "ids" and name in alike)}


def _holds_size(spec: TensorSpec) -> bool:
    """Return whether an input beside a picture takes its height and width, as a detector's may."""
    return spec.shape[-1:] == (2,) and bool(re.search("size|shape", spec.name.lower()))
