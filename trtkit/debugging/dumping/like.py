"""`--like ENGINE`: building a debug engine with another's settings, and finding whether it has the same fault."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.record import read_record, record_path
from trtkit.evaluation.error import relative_error
from trtkit.execution.engine_runner import DebugRunner
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import name_of
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import ImageFolder, path_of
from trtkit.spec.options import BuilderOptions, given
from trtkit.spec.transforms import LostTransform

log = logging.getLogger(__name__)

NO_FAULT = 1e-3  # a relative error of about one step of FP16, 2**-10, is rounding
REPRODUCED = 0.5  # the share of the engine's error that must show, since marking tensors changes the kernels


@dataclass(frozen=True)
class Reproduction:
    """The worst output's error against the model, for the engine and for the run that was dumped.

    `shows` is None if the engine has no fault to show. Without `same_data`, the engine could not be run here, and
    its error is the one in its record.
    """

    engine: str
    engine_error: float
    dump_error: float
    same_data: bool
    shows: bool | None


def spec_like(engine: Path, asked: BuildSpec) -> BuildSpec:
    """Return the settings that an engine was built with, on this run's GPU and with its plugins."""
    if given(asked.precision) or given(asked.check):
        raise InputError(
            "--like takes its settings from the engine's record. Leave out the precision and check options."
        )
    record = read_record(engine)
    if record is None:
        raise InputError(
            f"--like needs the record {record_path(engine)}, which is missing or is about another engine. "
            "Give the precision options instead."
        )
    if (recorded := BuildSpec.recorded(record)) is None:
        raise InputError(f"{record_path(engine)} lacks the build's settings. Give the precision options.")
    data, precision = recorded.data, recorded.precision
    if isinstance(data, ImageFolder) and isinstance(data.preprocess, LostTransform):
        data = None
    if (path := path_of(data)) and not Path(path).exists():
        if asked.data is None:
            raise InputError(f"{engine} was built with the data in {path}, which is gone. Give --images or --data.")
        data = None
    if data is None and asked.data is not None and not record.timing_only:
        data = asked.data
        if precision.quantized and precision.calib_cache is None:
            log.warning("The data that calibrated %s is not at hand, so the ranges may differ from its own.", engine)
    options = replace(recorded.options, **given(asked.options))
    return replace(recorded, model=asked.model, data=data, options=options, weights=asked.weights or recorded.weights)


def reproduce(
    engine: Path, options: BuilderOptions, model: ir.Model, feed: Mapping[str, Array], dumped: Mapping[str, Array]
) -> Reproduction | None:
    """Compare the output errors of an engine and of the run that was dumped, whose outputs are in `dumped`."""
    names = [name_of(value) for value in model.graph.outputs]
    try:
        reference = OnnxRunner(model, names).run(feed)
    except UnsupportedError as error:
        log.warning("Cannot tell whether the fault of %s shows: %s", engine, error)
        return None

    def error_of(outputs: Mapping[str, Array]) -> float:
        if missing := [name for name in names if name not in outputs]:
            raise InputError(f"{engine} has no output '{missing[0]}', so it is not from this model. Check --like.")
        return max(relative_error(outputs[name], reference[name]) for name in names)

    try:
        with DebugRunner(engine, names.__contains__, options) as runner:
            engine_error, same_data = error_of(runner.run(feed)), True
    except UnsupportedError as error:
        record = read_record(engine)
        if record is None or record.accuracy is None:
            log.warning("Cannot tell whether the fault of %s shows: %s", engine, error)
            return None
        engine_error, same_data = record.accuracy.error, False
    dump_error = error_of(dumped)
    shows = None if engine_error <= NO_FAULT else dump_error >= REPRODUCED * engine_error
    return Reproduction(str(engine), engine_error, dump_error, same_data, shows)
