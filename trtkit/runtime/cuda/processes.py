"""Other work on a GPU, as far as nvidia-smi tells."""

import time

from trtkit.runtime.cuda.contexts import open_device
from trtkit.runtime.cuda.driver import call
from trtkit.runtime.cuda.machine import ask_nvidia_smi

IDLE_PERCENT = 5  # not measured: it allows for a desktop's display, and is far below training or serving
# nvidia-smi averages over as much as a second, so this process's own kernels may take two to leave its figure.
READINGS, PAUSE_SECONDS = 5, 0.5


def other_processes(index: int) -> int:
    """Return how many other processes have a CUDA context on the GPU.

    They are counted and not matched, since in a container it lists the host's process ids.
    """
    with open_device(index).active():
        return max(len(_rows_for(index, "--query-compute-apps=gpu_bus_id")) - 1, 0)


def is_busy(index: int) -> bool:
    """Return whether the GPU goes on working while this thread waits. A process that only holds memory is no work.

    Where the GPU reports no utilization, as under MIG, any other process counts.
    """
    for reading in range(READINGS):
        if reading:
            time.sleep(PAUSE_SECONDS)
        percent = next(iter(_rows_for(index, "--query-gpu=pci.bus_id,utilization.gpu")), "").strip(" %")
        if not percent.isdecimal():
            return other_processes(index) > 0
        if int(percent) <= IDLE_PERCENT:
            return False
    return True


def _rows_for(index: int, query: str) -> list[str]:
    """Run a query whose first column is a bus id, and return the rest of each row that is about this GPU."""
    if not (rows := [line.partition(",") for line in ask_nvidia_smi(query).splitlines()]):
        return []
    # The domain has four digits for CUDA, and eight for nvidia-smi.
    own = call("cuDeviceGetPCIBusId", 32, call("cuDeviceGet", index)).split(b"\0")[0].decode().lower()
    return [rest for bus, _, rest in rows if bus.strip().lower().endswith(own)]
