"""Another library's tensors on the stand-in's GPU, whose memory numpy can read."""

import ctypes

import numpy as np

from trtkit.runtime.cuda import dlpack


class InterfaceTensor:
    """It has `__cuda_array_interface__`. `changes` overrides that dictionary's entries."""

    def __init__(self, array, **changes):
        self.array, self.changes = array, changes

    @property
    def __cuda_array_interface__(self):
        return self.array.__array_interface__ | self.changes


class DlpackTensor:
    """numpy's own capsule, said to be on a device. `streams` has those that consumers have asked for."""

    def __init__(self, array, device=(dlpack.CUDA, 0)):
        self.array, self.device, self.streams = array, device, []

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__()


def through_numpy(tensor, **arguments):
    """numpy's own reading of a tensor's capsule, once that is said to be on the host."""
    capsule = tensor.__dlpack__(**arguments)
    device = (ctypes.c_int32 * 2).from_address(ctypes.addressof(dlpack.tensor_in(capsule)) + 8)
    assert tuple(device) == tensor.__dlpack_device__() == (2, 0)
    device[0] = 1
    lender = type("Lender", (), {"__dlpack__": lambda *_, **__: capsule, "__dlpack_device__": lambda _: (1, 0)})
    return np.from_dlpack(lender())
