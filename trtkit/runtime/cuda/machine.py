"""Facts about the machine that hold even where the Python packages for CUDA are broken."""

import ctypes
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

_SMI_SECONDS = 20  # generous, since it only keeps a hung driver from hanging trtkit
_PACKAGES = ("cuda-bindings", "pycuda", "numpy", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "polygraphy")


@dataclass(frozen=True)
class Machine:
    """The system and its packages. `cuda` is the driver's newest CUDA, and `jetson` the release of Jetson Linux."""

    python: str
    system: str
    architecture: str
    jetson: str | None
    driver: str | None
    cuda: str | None
    packages: dict[str, str]


def describe_machine() -> Machine:
    versions = {str(package.name).lower().replace("_", "-"): package.version for package in metadata.distributions()}
    names = [name for name in versions if name.startswith("tensorrt") and not name.endswith(("-libs", "-bindings"))]
    return Machine(
        python=platform.python_version(),
        system=platform.system(),
        architecture=platform.machine(),
        jetson=_jetson_release(),
        driver=_driver_release(),
        cuda=driver_cuda(),
        # With two on the path, as in a venv that sees the system's packages, the first is the one imported.
        packages={name: metadata.version(name) for name in (*sorted(names), *_PACKAGES) if name in versions},
    )


def _jetson_release() -> str | None:
    try:
        text = Path("/etc/nv_tegra_release").read_text(errors="replace")
    except OSError:
        return None
    return text.partition(", GCID")[0].partition("\n")[0].strip("# ") or "unknown"


def _driver_release() -> str | None:
    answer = ask_nvidia_smi("--query-gpu=driver_version")
    return answer.split()[0] if answer.strip()[:1].isdigit() else None


def ask_nvidia_smi(query: str) -> str:
    """Run a query of nvidia-smi and return its rows, which are none if the program is missing or fails."""
    if not (program := shutil.which("nvidia-smi")):
        return ""
    try:
        command = [program, query, "--format=csv,noheader"]
        return subprocess.run(command, capture_output=True, text=True, timeout=_SMI_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def driver_cuda() -> str | None:
    """Return the driver's newest CUDA, or None. It asks without cuda-bindings, since it decides which to install."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) or not version.value:
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def major_of(version: str) -> int:
    return int(version.partition(".")[0])


def install_commands(cuda: str, packages: Sequence[str]) -> tuple[str, ...]:
    """Return the pip commands that install each package, NAME or NAME==VERSION, for a driver of that CUDA."""
    major, commands = major_of(cuda), []
    for name, equals, version in (package.partition("==") for package in packages if major >= 12):
        if name == "cuda-bindings":
            commands.append(f'pip install "{name}=={major}.*"')
        else:  # the builds for each CUDA are separate packages that write the same files
            commands.append(f"pip install --force-reinstall {name}-cu{major}{equals}{version}")
    return tuple(commands)


def too_old(cuda: str, packages: Sequence[str]) -> str:
    """Return the message for packages that need a newer driver."""
    names = " and ".join(package.partition("==")[0] for package in packages)
    commands = " and ".join(f"`{command}`" for command in install_commands(cuda, packages))
    remedy = f"Run {commands}, or update the driver" if commands else "Update it to one for CUDA 12 or later"
    return f"The driver is for CUDA {cuda}, which is too old for the installed {names}. {remedy}."
