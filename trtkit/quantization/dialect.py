"""The forms of graph that the TensorRT which will build a model can parse, and makes fast."""

from dataclasses import dataclass
from typing import get_args

from trtkit.graph.old_parser import OPSET
from trtkit.graph.passes import Form
from trtkit.graph.passes.gelu import GELU_OPSET
from trtkit.graph.passes.normalizations import RMS_OPSET
from trtkit.runtime.backend import Backend


@dataclass(frozen=True)
class Dialect:
    """One form of graph. `opset` is the newest whose operators trtkit may bring in.

    With `int8_attention`, attention in a graph with Q/DQ pairs fuses only if it is quantized too. `forms` are
    those that the optimizer's passes may need. With `needs_streams`, branches run one after another unless it is
    given auxiliary streams. With `unsafe_pins`, FP32 nodes, FP16 and INT8 matrix products may not all meet.
    """

    opset: int
    int8_attention: bool
    forms: tuple[Form, ...] = ()
    needs_streams: bool = False
    unsafe_pins: bool = False


# TensorRT 8.6 runs float attention unfused and in TF32 there, which takes six times as long as its INT8 kernel.
# It fuses Swin's attention only with the scale on the scores, where the guide of TensorRT 11 wants that on Q or K.
PORTABLE = Dialect(OPSET, int8_attention=True, forms=get_args(Form), needs_streams=True, unsafe_pins=True)
# What every TensorRT from 10 on reads.
TYPED = Dialect(opset=GELU_OPSET, int8_attention=False)


def dialect_of(backend: Backend) -> Dialect:
    if not backend.can.strong_typing:
        return PORTABLE
    return Dialect(RMS_OPSET, int8_attention=False) if backend.can.rms_normalization else TYPED
