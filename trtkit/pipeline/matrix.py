"""The builds of a trtkit.toml as a CI's matrix, each with a key for its cache."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from trtkit.core import files
from trtkit.core.errors import TrtkitError
from trtkit.pipeline.preflight.requirements import choose_tensorrt
from trtkit.pipeline.reuse import cache_key
from trtkit.sources.info import informed
from trtkit.sources.resolve import resolved
from trtkit.spec.build import BuildSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ListedBuild:
    """One build. Its `key` changes whenever it would be rebuilt on this machine, or is None if that is unknown."""

    name: str
    model: Path
    engine: Path
    precision: str
    key: str | None


@dataclass(frozen=True)
class Matrix:
    """The builds of a trtkit.toml. As JSON, GitHub takes it for a job's `strategy.matrix`."""

    include: tuple[ListedBuild, ...]


def matrix_of(builds: Mapping[str, BuildSpec]) -> Matrix:
    specs = {name: replace(spec, precision=spec.precision.with_default_fp16()) for name, spec in builds.items()}
    listed = (
        ListedBuild(name, spec.model, spec.destination, spec.precision.label, _key(name, spec))
        for name, spec in specs.items()
    )
    return Matrix(tuple(listed))


def _key(name: str, spec: BuildSpec) -> str | None:
    """Return a build's key, or None: a job that only lists may lack the GPU, TensorRT, the model and the data."""
    from trtkit.graph.load import model_files  # slow to import

    try:
        _, target = choose_tensorrt(spec)
        spec = resolved(spec)
        return cache_key(informed(spec), target, files.digest_all(model_files(spec.model, spec.weights)))
    except TrtkitError as error:
        log.info("Build '%s' has no key here. %s", name, error)
        return None
