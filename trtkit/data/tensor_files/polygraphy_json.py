"""The JSON of `polygraphy run --save-inputs` and `--save-outputs`.

Polygraphy's own reader would rebuild any registered type, and unpickle torch's tensors.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core import files
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.serialization import read_json
from trtkit.data.tensor_files.encoding import is_numeric

RunnerResults = tuple[str, Sequence[Mapping[str, Array]]]
_MALFORMED = (AttributeError, KeyError, TypeError, OSError, *files.DAMAGED_ARRAY)


def read_inputs(path: Path) -> list[dict[str, Array]]:
    content = read_json(path)
    try:
        return [
            {name: _decode(value) if isinstance(value, dict) else np.asarray(value) for name, value in feed.items()}
            for feed in (content if isinstance(content, list) else [content])
        ]
    except _MALFORMED as error:
        raise InputError(
            f"{path} is not a list of numpy inputs in Polygraphy's JSON. Write it with `polygraphy run --save-inputs`."
        ) from error


def read_results(path: Path) -> list[RunnerResults]:
    """Return the tensors of each iteration, for each runner."""
    content = read_json(path)
    try:
        runners: list[RunnerResults] = [
            (str(runner), [{name: _decode(value["values"]) for name, value in run["outputs"].items()} for run in runs])
            for runner, runs in content["lst"]
        ]
    except _MALFORMED as error:
        raise InputError(
            f"{path} is not a file of numpy results in Polygraphy's JSON. "
            "Write one with `polygraphy run --save-outputs`, or give a dump's folder."
        ) from error
    if not runners or not all(runs for _, runs in runners):
        raise InputError(f"{path} holds no results. Write it again with `polygraphy run --save-outputs`.")
    return runners


def _decode(value: Any) -> Array:
    loaded = np.load(io.BytesIO(base64.b64decode(value["array"])), allow_pickle=False)
    array: Array = loaded if isinstance(loaded, np.ndarray) else loaded["arr_0"]
    if not is_numeric(array.dtype):
        raise ValueError(array.dtype)
    return array


def write_results(path: PathLike, runners: Sequence[RunnerResults]) -> None:
    from polygraphy.comparator import RunResults

    results = RunResults()
    for name, runs in runners:
        results.add([dict(run) for run in runs], runner_name=name)
    files.write(path, results.to_json())
