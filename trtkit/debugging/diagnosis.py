"""`doctor`: what is installed, what works, and how to fix the rest. It builds and runs a tiny engine to find out."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from trtkit import __version__
from trtkit.core.errors import TrtkitError
from trtkit.debugging.selftest.results import CaseResult, describe_error
from trtkit.runtime.backend import Backend, installed, load_backend, requested
from trtkit.runtime.cuda.contexts import device_library
from trtkit.runtime.cuda.driver import Gpu, cuda_version, find_gpu, gpus, why_no_gpu
from trtkit.runtime.cuda.machine import Machine, describe_machine, install_commands, major_of, too_old
from trtkit.runtime.driver_compatibility import too_new
from trtkit.runtime.target import target_of
from trtkit.spec.options import BackendName, BuilderOptions

log = logging.getLogger(__name__)

_PROBE = """<ir_version: 8, opset_import: ["": 17]>
probe (float[2, 4] x) => (float[2, 4] y) <float[4] factor = {1.0, 2.0, 3.0, 4.0}> { y = Mul (x, factor) }"""

# A feature, the capability that it rests on, and which TensorRT has it.
_FEATURES = (
    ("--bf16", "bf16", "TensorRT 10 or later, and TensorRT-RTX"),
    ("--calibrator native", "native_calibrator", "TensorRT 8.6 and 10. The default calibrator works everywhere"),
    ("--debug-unfused", "unfused_debug_tensors", "TensorRT 10.12 or later, and TensorRT-RTX"),
    ("--timing-cache", "timing_cache", "TensorRT, and not TensorRT-RTX"),
    ("--target-gpu", "target_gpus", "TensorRT-RTX"),
    ("Python plugins", "python_plugins", "TensorRT 10 or later, and not TensorRT-RTX"),
)


@dataclass(frozen=True)
class Finding:
    """Whether one thing works. `commands` fix it, where a command can."""

    name: str
    works: bool
    detail: str
    commands: tuple[str, ...] = ()


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` found.

    `findings` were tried on this machine, `features` are what the TensorRT in use offers, and `trials` are the
    self-test's results, if it was asked for.
    """

    trtkit: str
    machine: Machine
    gpus: tuple[Gpu, ...]
    findings: tuple[Finding, ...]
    features: tuple[Finding, ...]
    trials: tuple[CaseResult, ...] = ()


def doctor(*, backend: BackendName = "auto", device: int = 0, test: bool = False) -> Diagnosis:
    """Examine this machine. What is wrong with it is reported, and not raised.

    `test` also builds a small model of each kind, and runs it if it can. That may take two minutes.
    """
    options = BuilderOptions(backend=backend, device=device, optimization_level=0)
    # Bad usage is raised all the same.
    wanted = requested(backend)
    device_library()
    find_gpu(device)
    machine = describe_machine()
    findings = [_onnxruntime(machine), *_cuda_provider(machine), *check_bindings(machine), _gpu(machine, device)]
    features: list[Finding] = []
    try:
        chosen = load_backend(backend)
    except TrtkitError as error:
        findings.append(_no_tensorrt(machine, wanted, str(error)))
    else:
        findings += [_tensorrt(machine, chosen), *_build_and_run(machine, chosen, options)]
        for name, capability, where in _FEATURES:
            present = getattr(chosen.can, capability)
            features.append(Finding(name, present, "" if present else f"It is in {where}."))
    trials: tuple[CaseResult, ...] = ()
    if test and findings[0].works and any(each.name == "Build engines" and each.works for each in findings):
        from trtkit.debugging.selftest.worker import run_self_test  # which needs all that may be broken

        trials = run_self_test(options)
    elif test:
        log.warning("Nothing is tested, since that needs a TensorRT that builds, and onnxruntime.")
    return Diagnosis(__version__, machine, tuple(gpus()), tuple(findings), tuple(features), trials)


def _cuda_major(machine: Machine) -> int | None:
    return major_of(machine.cuda) if machine.cuda else None


def _install(machine: Machine, backend: str) -> tuple[str, ...]:
    """Return the commands that install a TensorRT for this driver. Unsuffixed packages need the newest CUDA."""
    major = _cuda_major(machine)
    if machine.jetson:
        bindings = f' "cuda-bindings=={major}.*"' if major else ""
        return (
            "sudo apt-get install python3-libnvinfer python3-venv",
            "/usr/bin/python3 -m venv --system-site-packages ~/trtkit-env",
            f"~/trtkit-env/bin/pip install PATH_TO_TRTKIT{bindings}",
        )
    if machine.system not in ("Linux", "Windows"):
        return ()
    package = ("tensorrt-rtx" if backend == "rtx" else "tensorrt") + (f"-cu{major}" if major else "")
    return (f"pip install {'--force-reinstall ' if backend in installed() else ''}{package}",)


def _no_tensorrt(machine: Machine, backend: str, error: str) -> Finding:
    if machine.jetson:
        error = "A Jetson needs JetPack's own TensorRT, which this Python does not load. Let a venv see the system's."
    elif machine.system not in ("Linux", "Windows"):
        error = f"There is no TensorRT for {machine.system}. `trtkit quantize` works without one."
    else:
        # The command that follows suits this driver better than the error's own advice.
        error = error.partition(" Run `pip")[0].partition(" Reinstall it")[0]
    broken = next(iter(installed()), "tensorrt")
    return Finding("TensorRT", False, error, _install(machine, broken if backend == "auto" else backend))


def check_bindings(machine: Machine) -> Iterator[Finding]:
    """Check cuda-bindings against the driver. Newer bindings load, and fail at the first call that it lacks."""
    major, version = _cuda_major(machine), machine.packages.get("cuda-bindings")
    if major is None:
        return
    commands = install_commands(str(major), ["cuda-bindings"])
    if major < 12:
        yield Finding("cuda-bindings", False, f"The driver is for CUDA {machine.cuda}. Update it to one for CUDA 12.")
    elif version is None:
        yield Finding("cuda-bindings", False, "It is not installed.", commands)
    elif major_of(version) > major:
        yield Finding("cuda-bindings", False, f"{version} is newer than the driver's CUDA {machine.cuda}.", commands)
    else:
        yield Finding("cuda-bindings", True, f"{version} suits the driver's CUDA {machine.cuda}.")


def _gpu(machine: Machine, device: int) -> Finding:
    if gpu := find_gpu(device):
        return Finding("GPU", True, f"{gpu}.")
    advice = (
        "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists it."
        if machine.cuda
        else "If there is one, install NVIDIA's driver, or start the container with --gpus all."
    )
    return Finding("GPU", False, f"None can be used: {why_no_gpu()}. {advice}")


def _tensorrt(machine: Machine, backend: Backend) -> Finding:
    if backend.name != "rtx":
        return Finding("TensorRT", True, f"{backend}.")
    detail = f"{backend}. Its engines do not load in TensorRT, Triton or DeepStream. For engines that do:"
    return Finding("TensorRT", True, detail, _install(machine, "tensorrt"))


def _probe() -> bytes:
    import onnx

    model: bytes = onnx.parser.parse_model(_PROBE).SerializeToString()
    return model


def _require_right_answer(result: Sequence[Sequence[float]]) -> None:
    if result != [[1, 2, 3, 4]] * 2:
        raise TrtkitError(f"A test model gave the wrong answer {result}.")


def _restore_gpu_package(machine: Machine) -> tuple[str, ...]:
    """Return the command that reinstalls onnxruntime-gpu, if it is there. onnxruntime writes the same files."""
    version = machine.packages.get("onnxruntime-gpu")
    return (f"pip install --force-reinstall --no-deps onnxruntime-gpu=={version}",) if version else ()


def _cuda_provider(machine: Machine) -> Iterator[Finding]:
    """Check that the user's onnxruntime-gpu has survived the installation of onnxruntime, which trtkit requires."""
    if not (commands := _restore_gpu_package(machine)):
        return
    with suppress(Exception):  # an onnxruntime that does not load has a finding of its own
        import onnxruntime

        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            yield Finding("onnxruntime-gpu", True, "It has its CUDA provider.")
        else:
            detail = "The package onnxruntime has taken its place, so your own programs have no CUDA provider."
            yield Finding("onnxruntime-gpu", False, detail, commands)


def _onnxruntime(machine: Machine) -> Finding:
    name = "Calibrate and check on the CPU"
    try:
        import numpy as np
        import onnxruntime

        session = onnxruntime.InferenceSession(_probe(), providers=["CPUExecutionProvider"])
        _require_right_answer(session.run(None, {"x": np.ones((2, 4), np.float32)})[0].tolist())
    except Exception as error:  # a broken installation may raise anything
        commands = ("pip install --force-reinstall onnx onnxruntime", *_restore_gpu_package(machine))
        return Finding(name, False, describe_error(error), commands)
    return Finding(name, True, "onnxruntime ran a test model.")


def _build_and_run(machine: Machine, backend: Backend, options: BuilderOptions) -> Iterator[Finding]:
    import numpy as np

    from trtkit.runtime.building.compile import Job, compile_engine
    from trtkit.runtime.inference.engine import Engine

    gpu = find_gpu(options.device)
    reinstall = _install(machine, backend.name) if gpu else ()
    try:
        target = target_of(backend, options)
        if gpu and gpu.compute_capability not in target.compute_capabilities:
            # RTX builds for some GPUs only on request.
            with suppress(TrtkitError):
                target = target_of(backend, replace(options, target_gpus=["current"]))
                options = replace(options, target_gpus=["current"])
        serialized = compile_engine(backend, Job(_probe(), [], options)).serialized
    except Exception as error:
        yield Finding("Build engines", False, describe_error(error), reinstall)
        return
    request = " This GPU needs --target-gpu current." if options.target_gpus else ""
    yield Finding("Build engines", True, f"Built one for {target}.{request}")
    if not gpu:
        yield Finding("Run engines", False, "That needs a GPU. Until then, builds are checked by simulation.")
    elif gpu.compute_capability not in target.compute_capabilities:
        yield Finding("Run engines", False, f"{backend} does not support {gpu}.", _install(machine, "tensorrt"))
    elif packages := too_new(backend):
        detail = too_old(cuda_version(), packages).partition(" Run `")[0]
        commands = install_commands(cuda_version(), packages)
        yield Finding("Run engines", False, f"{detail} Builds are checked by simulation.", commands)
    else:
        try:
            with Engine(serialized, backend=options.backend, device=options.device) as engine:
                _require_right_answer(engine.infer({"x": np.ones((2, 4), np.float32)})["y"].tolist())
        except Exception as error:
            yield Finding("Run engines", False, describe_error(error), reinstall)
        else:
            yield Finding("Run engines", True, f"Ran it through {device_library()}, with the right answer.")
