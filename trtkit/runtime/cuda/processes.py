"""Counting the other processes on a GPU."""

from trtkit.runtime.cuda.contexts import open_device
from trtkit.runtime.cuda.driver import call
from trtkit.runtime.cuda.machine import ask_nvidia_smi


def other_processes(index: int) -> int:
    """Return how many other processes have a CUDA context on the GPU, as far as nvidia-smi tells.

    They are counted and not matched, since in a container it lists the host's process ids.
    """
    with open_device(index).active():
        listed = ask_nvidia_smi("--query-compute-apps=gpu_bus_id").split()
        if len(listed) < 2:
            return 0
        # The domain has four digits for CUDA, and eight for nvidia-smi.
        own = call("cuDeviceGetPCIBusId", 32, call("cuDeviceGet", index)).split(b"\0")[0].decode().lower()
    return max(sum(each.lower().endswith(own) for each in listed) - 1, 0)
