"""trtkit's data sources behind TensorRT's own calibrator."""

import logging
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from trtkit.calibrators import cache as caches
from trtkit.calibrators.cache import TextCache
from trtkit.core import files, progress
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.shapes import Dims, show
from trtkit.data.dataset import Dataset, open_dataset
from trtkit.data.samples import batch_inputs, repeat_to
from trtkit.runtime.backend import Backend, installed, load_backend
from trtkit.runtime.building.calibrator import (
    Algorithm,
    cache_header,
    calibrating,
    network_inputs,
    optimum_shapes,
    require_calibrator,
    tensor_names,
)
from trtkit.spec.data import Data

log = logging.getLogger(__name__)


@dataclass
class NativeCalibration:
    """One calibration, for `Job(prepare=calibration.attach)`. `shapes` is the optimum of the build's first profile.

    A `cache` is used in place of the dataset. After the build, `produced` holds the cache that TensorRT made, if any.
    """

    backend: Backend
    dataset: Dataset | None
    shapes: Mapping[str, Dims]
    algorithm: Algorithm = "entropy2"
    cache: TextCache | None = None
    device: int | None = 0
    produced: str | None = field(default=None, init=False)

    @contextmanager
    def attach(self, builder: Any, network: Any, config: Any) -> Iterator[None]:
        text = None
        if self.cache is not None:
            _check_coverage(self.cache, tensor_names(network))
            text = caches.render(TextCache(cache_header(self.backend, self.algorithm), self.cache.ranges))
        shapes = {spec.name: self.shapes.get(spec.name, spec.shape) for spec in network_inputs(network)}
        with (
            closing(self._feeds(shapes)) as feeds,
            calibrating(
                self.backend,
                builder,
                network,
                config,
                algorithm=self.algorithm,
                shapes=shapes,
                feeds=feeds,
                cache=text,
                on_cache=lambda produced: setattr(self, "produced", produced),
                device=self.device,
            ),
        ):
            yield

    def _feeds(self, shapes: Mapping[str, Dims]) -> Generator[dict[str, Array], None, None]:
        if self.dataset is None:
            raise InputError(
                f"{self.backend} did not accept the cache, and there is no data. Give --images, --data or --text."
            )
        size = max((shapes[name][0] for name in batch_inputs(self.dataset.inputs) if name in shapes), default=1)
        warned = set()
        with progress.track("Calibrating", len(self.dataset)) as advance:
            for batch in self.dataset.batches(size):
                for name, shape in shapes.items():
                    if batch.feed[name].shape[1:] != shape[1:] and name not in warned:
                        warned.add(name)
                        log.warning(
                            "TensorRT calibrates at one shape, so samples of '%s' are repeated or cropped to %s.",
                            name,
                            show(shape),
                        )
                yield {name: repeat_to(batch.feed[name], shape) for name, shape in shapes.items()}
                advance(batch.count)


def _check_coverage(cache: TextCache, tensors: set[str]) -> None:
    # The parser numbers the tensors that it adds, differently in each version.
    named = [name for name in cache.ranges if not name.startswith(("(Unnamed ", "ONNXTRT_"))]
    known = len(tensors.intersection(named))
    if named and 2 * known <= len(named):
        raise InputError(
            f"Only {known} of the calibration cache's {len(named)} tensors are in this network, so it is another "
            "model's. Give another path, and data to calibrate on."
        )
    log.info("The calibration cache covers %d of %d tensors.", len(tensors.intersection(cache.ranges)), len(tensors))


class Calibrator:
    """TensorRT's own INT8 calibrator (8.6 and 10), for a builder script of your own.

        calibrator = trtkit.Calibrator(trtkit.ImageFolder("images"), cache="model.cache")
        with calibrator.attach(builder, network, config):
            plan = builder.build_serialized_network(network, config)

    An existing `cache` is used in place of the data; otherwise it is written. Nothing checks the engine's accuracy.
    """

    def __init__(self, data: Data = None, *, algorithm: Algorithm = "entropy2", cache: PathLike | None = None) -> None:
        if algorithm not in get_args(Algorithm):
            raise InputError(f"algorithm must be one of {', '.join(get_args(Algorithm))}, not {algorithm!r}.")
        # The caller's builder is `tensorrt`'s whatever TRTKIT_BACKEND says, for RTX has no calibrators.
        self._backend = load_backend("tensorrt" if "tensorrt" in installed() else "auto")
        require_calibrator(self._backend)
        self._data, self._algorithm = data, algorithm
        self._path = None if cache is None else Path(cache)

    @contextmanager
    def attach(self, builder: Any, network: Any, config: Any, profile: Any = None) -> Iterator[None]:
        """Turn INT8 on and calibrate the build inside the block. Dynamic shapes need the build's first `profile`.

        TensorRT takes a failing source for the end of the data, and builds anyway. The error is raised when the block
        ends, so save the engine after it.
        """
        shapes = optimum_shapes(network, profile)
        cache = dataset = None
        if self._path is not None and (self._path.exists() or self._data is None):
            cache = caches.read(self._path)
            if self._data is not None:
                log.warning("Using %s and not the data. Delete it if the model or the data has changed.", self._path)
        else:
            dataset = open_dataset(self._data, network_inputs(network), shapes)
            log.info("Calibrating on %s", dataset.description)
        synthetic = dataset is not None and dataset.synthetic
        if synthetic:
            log.warning("Calibrating on random data: the engine is good for timing only, and no cache is written.")
            network.name += " (timing only)"
        calibration = NativeCalibration(self._backend, dataset, shapes, self._algorithm, cache, device=None)
        with calibration.attach(builder, network, config):
            yield
        if calibration.produced is None:
            if cache is None:
                log.warning("TensorRT did not calibrate: the build failed, or the network has Q/DQ nodes of its own.")
        elif self._path is not None and cache is None and not synthetic:
            files.write(self._path, calibration.produced)
