import shlex
from pathlib import Path

import pytest

import trtkit
from tests.support import models
from trtkit.commands import build, trtexec
from trtkit.commands.build_arguments import PARAMETERS


def spec(line):
    return build.requested_builds(build.command.make_context("build", shlex.split(line)))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--saveEngine=out/m.plan", "-o out/m.plan"),
        ("--best --data d", "--int8 --fp16 --data d"),
        ("--best --fp16 --range x:0,1", "--int8 --fp16 --range x:0,1"),
        ("--int8 --calib=c.cache", "--int8 --calib-cache c.cache"),
        ("--memPoolSize=workspace:2048M", "--workspace 2G"),
        ("--memPoolSize=workspace:512", "--workspace 512M"),
        ("--memPoolSize=workspace:1.5GiB", "--workspace 1536M"),
        ("--timingCacheFile=t", "--timing-cache t"),
        ("--builderOptimizationLevel=0", "--optimization-level 0"),
        ("--maxAuxStreams=2", "--max-aux-streams 2"),
        ("--noTF32", "--no-tf32"),
        ("--staticPlugins=a.so --staticPlugins=b.so", "--plugin a.so --plugin b.so"),
        ("--skipInference", "--no-measure-latency"),
        ("--explicitBatch --buildOnly --stronglyTyped --tacticSources=+CUDNN --warmUp=5", ""),
        ("--inputIOFormats=fp32:chw,int64:chw --outputIOFormats=fp32:chw", ""),
        ("--inputIOFormats=fp16:chw", "--io-type fp16"),
        ("--inputIOFormats=int32:chw,FP16:CHW --outputIOFormats=fp16:chw", "--io-type fp16"),
        ("--shapes=a:1x3,b:1x8", "--shape a:1x3 --shape b:1x8"),
        ("--optShapes=a:2x3 --shapes=a:1x3", "--shape a:2x3"),
        ("--optShapes=a:2x3,s:scalar", "--shape a:2x3"),
        ("--shapes=\"'in:0':1x3,'a,b':4\"", "--shape in:0:1x3 --shape a,b:4"),
        ("--shapes=in:0:1x3,0:1x8", "--shape in:0:1x3 --shape 0:1x8"),
        ("--shapes=' a : 1,3, b:1,8 '", "--shape a:1,3 --shape b:1,8"),
        (
            "--minShapes=a:1x3,b:1x8 --optShapes=b:2x8,a:2x3,c:5 --maxShapes=a:4x3,b:4x8",
            "--shape b:1x8..2x8..4x8 --shape a:1x3..2x3..4x3 --shape c:5",
        ),
    ],
)
def test_a_spelling_means_what_ours_does(theirs, ours):
    assert spec(f"--onnx=m.onnx {theirs}") == spec(f"m.onnx {ours}")


def test_a_timing_run_gets_noise():
    assert spec("m.onnx --best").data == spec("--onnx=m.onnx --fp8").data == trtkit.RandomData()
    assert spec("--onnx=m.onnx --fp16").data is spec("m.onnx --best --max-error 1").data is None


def test_a_trtexec_line_builds_an_engine(tmp_path, cli):
    proto = models.model("(float[N, 3] a, float[N, 3] b) => (float[N, 3] y) { y = Add (a, b) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "a:0"
    cli.ok(
        "build",
        f"--onnx={models.save(proto, tmp_path / 'm.onnx')}",
        f"--saveEngine={tmp_path / 'm.plan'}",
        *("--fp16", "--minShapes='a:0':1x3,b:1x3", "--optShapes='a:0':2x3,b:2x3", "--maxShapes='a:0':8x3,b:8x3"),
        *("--memPoolSize=workspace:2048M", "--builderOptimizationLevel=0", "--noTF32", "--skipInference"),
    )
    record = trtkit.inspect(tmp_path / "m.plan").record
    assert (record.precision, record.profiles) == ("FP16", ({"a:0": "1x3..2x3..8x3", "b": "1x3..2x3..8x3"},))
    assert record.settings["options"]["workspace"] == 2 << 30


def test_best_says_what_it_means(cli):
    assert "--best means --int8 --fp16" in cli("build", "--onnx=missing.onnx", "--best").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--onnx=other.onnx", "--onnx and MODEL"),
        ("--saveEngine=a -o b", "--saveEngine and --output"),
        ("--minShapes=a:1 --optShapes=a:2", "'a' has no --maxShapes"),
        ("--minShapes=a:1 --maxShapes=a:2", "'a' has no --optShapes"),
        ("--shapes=a:1xN,b:2", "should look like"),
        ("--shapes=", "should look like"),
        ("--shapes=a:1,a:2", "twice"),
        ("--shapes=a:1 --shape b:1", "Keep one"),
        ("--memPoolSize=workspace:1G,dlaSRAM:1", "only the workspace"),
        ("--memPoolSize=workspace:lots", "not a size"),
        ("--loadEngine=m.trt", "trtkit profile"),
        ("--exportTimes=t.json", "trtkit profile"),
        ("--inputIOFormats=fp16:hwc8", "linear"),
        ("--inputIOFormats=fp16:chw --outputIOFormats=fp32:chw", "mixed"),
        ("--useDLACore=0", "--dla-core"),
        ("--tilingOptimizationLevel=2", "docs/trtexec.md"),
        ("--fp61", "--fp16"),
    ],
)
def test_what_does_not_carry_over_is_explained(cli, line, message):
    shown = cli("build", "m.onnx", *line.split())
    assert shown.code == 2
    assert message in shown.err


def test_a_flag_that_changes_nothing_gets_a_note_and_half_formats_reach_the_engine(workdir, cli):
    shown = cli.ok("build", "--onnx=model.onnx", "--explicitBatch", "--inputIOFormats=fp16:chw", "--save-onnx=out.onnx")
    assert "--explicitBatch changes nothing" in shown.err
    assert trtkit.inspect("out.onnx").inputs[0].dtype == "float16"


def test_all_options_that_are_not_taken_are_reported_together(cli):
    shown = cli("build", "m.onnx", "--useDLACore=0", "--buildOnly", "--fp61", "--maxTactics=2")
    assert shown.code == 2
    assert all(part in shown.err for part in ("--dla-core", "'--fp16'", "--maxTactics"))
    assert "--buildOnly" not in shown.err


def test_the_spellings_are_in_the_manual_and_not_in_help(cli):
    shown, manual = cli("build", "--help").out, (Path(__file__).parents[2] / "docs/trtexec.md").read_text("utf-8")
    assert "--config" in shown
    for option in trtexec.OPTIONS:
        assert option.opts[0] not in shown.split()
        assert f"`{option.opts[0]}" in manual


def test_no_pointer_is_hidden_by_an_option_of_ours():
    taken = {name for parameter in build.command.params for name in parameter.opts}
    assert taken > {parameter.opts[0] for parameter in PARAMETERS.values()}
    assert not taken & {f"--{spelling}" for spellings in trtexec._POINTERS for spelling in spellings.split()}
