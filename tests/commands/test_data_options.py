import subprocess
import sys
from pathlib import Path

import click
import pytest

from trtkit import DataFiles, ImageFolder, InputError, Preprocess, RandomData, SyntheticData
from trtkit.commands.data_options import data_options


@click.command()
@click.option("--before")
@data_options
@click.option("--after")
def command(before, after, data):
    return data


def parse(*arguments):
    return command.main(arguments, standalone_mode=False)


@pytest.mark.parametrize(
    ("line", "want"),
    [
        ("--before a --after b", None),
        ("--seed 0", SyntheticData()),
        ("--preprocess yolox --tokenizer t", SyntheticData(preprocess=Preprocess("yolox"), tokenizer="t")),
        ("--samples 3 --range input:0:-1,2", RandomData(3, ranges={"input:0": (-1, 2)})),
        ("--data a.npy --seed 2", DataFiles(Path("a.npy"), seed=2)),
        ("--images a --pad-value 0", ImageFolder(Path("a"), Preprocess(pad_value=0))),
        (
            "--images a --preprocess ImageNet --no-scale --mean 1,2,3 --std 58 --bgr --layout nhwc",
            ImageFolder(
                Path("a"),
                Preprocess("imagenet", mean=(1, 2, 3), std=(58, 58, 58), bgr=True, scale=False, layout="nhwc"),
            ),
        ),
    ],
)
def test_options_become_a_source(line, want):
    assert parse(*line.split()) == want


@pytest.mark.parametrize("text", [" 0.1, 0.2 ,0.3 ", "[0.1, 0.2, 0.3]", "0.1 0.2 0.3"])
def test_numbers_are_read_as_people_type_them(text):
    assert parse("--images", "a", "--mean", text).preprocess.mean == (0.1, 0.2, 0.3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--images a --data b", "Choose one"),
        ("--images a --range x:0,1", "only bounds random"),
        ("--data a --bgr", "--bgr only applies"),
        ("--data a --preprocess imagenet", "--images"),
        ("--range x:1", "NAME:LO,HI"),
        ("--range x:0,1 --range x:0,2", "twice"),
        ("--images a --mean red", "needs numbers"),
        ("--samples 0", "--samples must be"),
    ],
)
def test_bad_options(line, message):
    with pytest.raises(InputError, match=message):
        parse(*line.split())


def test_importing_is_light():
    code = "import sys, trtkit.commands.data_options; print(*{'numpy', 'PIL', 'onnx'} & set(sys.modules), end='')"
    assert subprocess.check_output([sys.executable, "-c", code]) == b""
