import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests.support import bindings
from tests.support.tensor_types import CASES, call
from trtkit import DebugWriter, InputError, TrtkitError
from trtkit.data.tensor_files.encoding import read_tensor

trt = pytest.importorskip("tensorrt_rtx")


def summary(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((folder / "tensor_summary.json").read_text(), parse_constant=refuse)


def test_the_cases_cover_every_type():
    assert CASES.keys() == trt.DataType.__members__.keys()


@pytest.mark.parametrize("kind", CASES)
def test_every_type_in_every_format(tmp_path, kind):
    data, values = CASES[kind]
    with DebugWriter(tmp_path, formats=["npy", "raw", "text"]) as writer:
        call(trt, writer.listener(trt), "t", data, kind, (1, 3))
    (entry,) = summary(tmp_path)["tensors"]
    assert (entry["name"], entry["shape"], entry["type"]) == ("t", [1, 3], kind)
    assert (entry["statistics"]["min"], entry["statistics"]["max"]) == (values.min(), values.max())
    suffix = "_to_int8" if kind == "INT4" else "_to_float" if kind in ("BF16", "FP8", "FP4", "E8M0") else ""
    assert entry["files"] == {"numpy": f"0000_t{suffix}.npy", "raw": "0000_t.raw", "string": "0000_t.str"}
    assert (tmp_path / "0000_t.raw").read_bytes() == data
    np.testing.assert_array_equal(np.load(tmp_path / entry["files"]["numpy"]), values[None], strict=True)
    for form, name in (("raw", "0000_t.raw"), ("text", "0000_t.str")):
        np.testing.assert_array_equal(read_tensor(tmp_path / name, form, kind, (1, 3)), values[None], strict=True)


def test_scalars_empty_tensors_and_repeated_names(tmp_path):
    arrays = [np.array(2.5, np.float32), np.empty((2, 0), np.float32), np.float32([1, 2])]
    with DebugWriter(tmp_path, formats=["npy", "raw", "text"]) as writer:
        for array in arrays:
            call(trt, writer.listener(trt), "loop", array.tobytes(), shape=array.shape)
    for entry, array in zip(summary(tmp_path)["tensors"], arrays, strict=True):
        for form, key in (("npy", "numpy"), ("raw", "raw"), ("text", "string")):
            found = read_tensor(tmp_path / entry["files"][key], form, entry["type"], entry["shape"])
            np.testing.assert_array_equal(found, array, strict=True)


def test_names_become_safe_unique_files_inside_the_folder(tmp_path):
    names = ["input:0", "/m.0/Conv_output_0", "a/b", "a_b", "A_B", "../up", "x" * 300, "x" * 301, 'q"\n\x00é', ""]
    with DebugWriter(tmp_path / "dump") as writer:
        for index, name in enumerate(names):
            writer.write(name, np.float32([index]))
    entries = summary(tmp_path / "dump")["tensors"]
    assert [entry["name"] for entry in entries] == names
    assert [np.load(tmp_path / "dump" / entry["files"]["numpy"])[0] for entry in entries] == list(range(len(names)))
    assert {path.parent for path in tmp_path.rglob("*.npy")} == {tmp_path / "dump"}


def test_statistics_and_summary_only(tmp_path):
    with DebugWriter(tmp_path, formats=(), engine_name="m.trt") as writer:
        writer.write("fine", np.arange(12, dtype=np.float32))
        writer.write("broken", np.float16([np.nan, np.inf, 0, -1]))
    found = summary(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["tensor_summary.json"]
    assert found["metadata"]["engine_name"] == "m.trt" and found["metadata"]["complete"]
    assert {"title", "time_generated", "command_line"} < found["metadata"].keys()
    fine, broken = (entry["statistics"] for entry in found["tensors"])
    assert (fine["avg"], fine["std"]) == (5.5, pytest.approx(np.arange(12).std()))
    assert fine["elements"] == "0, 1, 2, 3, 4, ..., 7, 8, 9, 10, 11"
    assert [broken[key] for key in ("min", "max", "avg", "nan", "inf", "zero")] == [-1, "inf", "nan", 1, 1, 1]


def test_assigned_files(tmp_path):
    assigned = {"a": tmp_path / "a.bin", "b": tmp_path / "b.npy"}
    with DebugWriter(tmp_path / "dump", formats=(), assigned=assigned) as writer:
        writer.write("a", np.uint8([1, 2]))
        writer.write("b", np.uint8([3]))
    assert assigned["a"].read_bytes() == b"\1\2" and np.load(assigned["b"]).tolist() == [3]
    assert summary(tmp_path / "dump")["tensors"][0]["files"] == {"assigned": str(assigned["a"])}


def test_a_silent_listener_and_a_misspelt_name_are_errors(tmp_path):
    with pytest.raises(InputError, match="--debug-tensor"), DebugWriter(tmp_path):
        pass
    assert summary(tmp_path)["metadata"]["complete"] is False
    misspelt = DebugWriter(tmp_path, assigned={"rleu1": tmp_path / "r.npy"})
    with pytest.raises(InputError, match="Did you mean relu1"), misspelt as writer:
        writer.write("relu1", np.float32([1]))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), MemoryError()])
def test_a_failure_in_a_callback_is_raised_later_and_leaves_a_valid_summary(tmp_path, monkeypatch, error):
    def move_and_fail(scratch, target):
        scratch.rename(target)
        raise error

    writer = DebugWriter(tmp_path)
    listener = writer.listener(trt)
    call(trt, listener, "first", np.float32([1]))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", move_and_fail)
        call(trt, listener, "second", np.float32([2]))
    call(trt, listener, "third", np.float32([3]))
    with pytest.raises(type(error)):
        writer.close()
    found = summary(tmp_path)
    assert (found["metadata"]["complete"], found["metadata"]["error"]) == (False, type(error).__name__)
    assert [entry["name"] for entry in found["tensors"]] == ["first"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0000_first.npy", "tensor_summary.json"]
    with pytest.raises(TrtkitError, match="closed"):
        writer.write("late", np.float32([4]))


def dump(folder, *names):
    with DebugWriter(folder) as writer:
        for name in names:
            writer.write(name, np.float32([1]))


def test_an_older_dump_is_replaced_and_nothing_else_is_touched(tmp_path):
    folder = tmp_path / "dump"
    dump(folder, "a", "b")
    for path in (folder / "mine.npy", tmp_path / "0001_b.npy"):
        path.write_text("kept")
    edited = summary(folder)
    edited["tensors"].append({"name": "c", "files": {"numpy": "mine.npy", "raw": "../0001_b.npy"}})
    (folder / "tensor_summary.json").write_text(json.dumps(edited))
    with pytest.raises(RuntimeError), DebugWriter(folder):
        raise RuntimeError
    assert summary(folder) == edited
    dump(folder, "c")
    assert sorted(path.name for path in folder.iterdir()) == ["0000_c.npy", "mine.npy", "tensor_summary.json"]
    assert (tmp_path / "0001_b.npy").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [("0000_x.npy", "x"), ("tensor_summary.json", '{"metadata": {}, "tensors": []}'), ("tensor_summary.json", "[]")],
)
def test_the_dump_of_another_tool_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="another folder"):
        dump(tmp_path, "a")
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_memory_holds_one_tensor_at_a_time(tmp_path):
    array = np.ones(1 << 21, np.float32)
    tracemalloc.start()
    with DebugWriter(tmp_path, formats=()) as writer:
        for _ in range(6):
            writer.process_debug_tensor(
                array.ctypes.data, trt.TensorLocation.HOST, trt.DataType.FLOAT, array.shape, "t", 0
            )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(writer.tensors) == 6 and peak < 2 * array.nbytes


@pytest.mark.parametrize("version", ["10.16", "11.4"])
def test_the_listener_under_other_bindings(tmp_path, version):
    script = f"""
        import sys, tensorrt as trt, trtkit
        from tests.support.tensor_types import CASES, call

        assert sys.modules[trt.IExecutionContext.__module__].IDebugListener is trt.IDebugListener
        with trtkit.DebugWriter({str(tmp_path)!r}, formats=["raw"]) as writer:
            listener = writer.listener(trt)
            assert isinstance(listener, trt.IDebugListener)
            for kind in trt.DataType.__members__:
                call(trt, listener, kind, CASES[kind][0], kind, (3,))
    """
    bindings.run(version, script)
    entries = summary(tmp_path)["tensors"]
    assert {entry["type"]: (tmp_path / entry["files"]["raw"]).read_bytes() for entry in entries} == {
        kind: data for kind, (data, _) in CASES.items()
    }
