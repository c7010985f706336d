import json
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import models
from trtkit.core.shapes import TensorSpec
from trtkit.data.dataset import open_dataset
from trtkit.data.text.reading import read_texts

pytest.importorskip("tokenizers")
WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "red", "green", "blue", "é"]
INPUTS = [TensorSpec(name, "int64", (-1, -1)) for name in ("token_type_ids", "input_ids", "attention_mask")]


@pytest.fixture(autouse=True)
def _files(workdir):
    Path("vocab.txt").write_text("\n".join(WORDS) + "\n", "utf-8")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    # A saved tokenizer may pad and cut to lengths of its own.
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 3, "pad_type_id": 0, "pad_token": "[PAD]"}
    spec = {
        "version": "1.0",
        "padding": padding,
        "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordPiece", "vocab": vocabulary, **pieces},
    }
    Path("tokenizer.json").write_text(json.dumps(spec))


def feeds(content, tokenizer="tokenizer.json", length=5, largest=5, inputs=INPUTS):
    Path("lines.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    source, shapes = trtkit.TextFile("lines.txt", tokenizer), {"input_ids": (1, length)}
    dataset = open_dataset(source, inputs, shapes, largest={"input_ids": (1, largest)})
    return [{name: array.tolist() for name, array in batch.feed.items()} for batch in dataset.batches(8)]


@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "vocab.txt", "."])
def test_lines_become_ids_masks_and_types(tokenizer):
    assert feeds("Red\ngreen blue red green\n", tokenizer) == [
        {
            "input_ids": [[1, 4, 2, 3, 3], [1, 5, 6, 4, 2]],
            "attention_mask": [[1, 1, 1, 0, 0], [1] * 5],
            "token_type_ids": [[0] * 5] * 2,
        }
    ]


def test_a_long_line_gets_the_largest_length_of_the_profile():
    batches = feeds("red\nred red red red\n" + "red " * 20, largest=7)
    assert [np.sum(batch["attention_mask"], 1).tolist() for batch in batches] == [[3], [6, 7]]
    assert [len(batch["input_ids"][0]) for batch in batches] == [5, 7]


def test_a_tab_parts_a_pair():
    (batch,) = feeds("red\tgreen blue\n", length=7, largest=7)
    assert (batch["input_ids"], batch["token_type_ids"]) == ([[1, 4, 2, 5, 6, 2, 3]], [[0, 0, 0, 1, 1, 1, 0]])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("pairs.txt", 'Questions\t\nMay\n"red"\t"say ""blue"""\n\t\na\tb\n', [["red", 'say "blue"'], ["a", "b"]]),
        ("pairs.tsv", '"Red," he said\tblue\t4.5\n"a\tb\t0\n', [['"Red," he said', "blue"], ['"a', "b"]]),
        ("labelled.tsv", "sentence\tlabel\nred\t1\ngreen, blue\t0\n", [["red"], ["green, blue"]]),
        ("sheet.CSV", 'id;text;\n1;"red\nblue";\n2;a, b;\n', [["red\nblue"], ["a, b"]]),
        ("sheet.csv", '"red, blue",1\ngreen,0\n', [["red, blue"], ["green"]]),
        ("plain.txt", '"Red", blue\na\tb, c\n7, 8\n', [['"Red", blue'], ["a\tb, c"], ["7, 8"]]),
    ],
)
def test_a_table_gives_its_columns_of_text(name, content, expected):
    Path(name).write_text(content)
    assert list(read_texts(Path(name)).rows.values()) == expected


@pytest.mark.parametrize("label", ["1E+00", "1,234.5", "NaN", "n/a", "#DIV/0!", "-"])
def test_a_label_that_is_missing_or_spelt_otherwise_makes_no_pairs(label):
    Path("texts.tsv").write_text(f"sentence\tlabel\nred\t{label}\ngreen\t0\n")
    assert list(read_texts(Path("texts.tsv")).rows.values()) == [["red"], ["green"]]


@pytest.mark.parametrize(("content", "warns"), [("a;b\nc;d\n", True), ("a\nb\nc, d\n", False)])
def test_a_tsv_that_another_separator_may_part_is_named(caplog, content, warns):
    Path("pairs.tsv").write_text(content)
    assert list(read_texts(Path("pairs.tsv")).rows.values()) == [[line] for line in content.splitlines()]
    assert ("has no tabs" in caplog.text) == warns


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_it_is_really_saved(encoding):
    assert feeds("\r\n  red \r\n\r\ngreen blue\t\r\n".encode(encoding)) == feeds("red\ngreen blue")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"content": "\n \n"}, "no lines of text"),
        ({"content": "red\nbl\0ue"}, "line 2, has a NUL"),
        ({"content": "a\tb\nc\td\ne\n"}, "line 3, does not have 2 columns"),
        ({"content": "a\tb\tc\n"}, "3 columns of text"),
        ({"tokenizer": "absent.json"}, "is no file"),
        ({"tokenizer": "images"}, "no folder with a tokenizer.json"),
        ({"tokenizer": "lines.txt"}, "is no tokenizer"),
        ({"inputs": [TensorSpec("x", "float32", (1, 8))]}, "one integer input"),
        ({"inputs": [*INPUTS, TensorSpec("speaker", "int64", (1,))]}, "--feed speaker:VALUE"),
    ],
)
def test_what_cannot_be_tokenized_is_explained(settings, message):
    with pytest.raises(trtkit.InputError, match=message):
        feeds(**{"content": "red"} | settings)


def encoder(words=8, pooled=False):
    """The padding's embedding is huge and quantizes well, so a check that counts it sees a smaller error."""
    table = models.weight(words, 32)
    table[3] *= 50
    end, shape = ("ReduceMean <axes = [1], keepdims = 0>", "B") if pooled else ("Identity", "B, L")
    text = f"""(int64[B, L] input_ids, int64[B, L] attention_mask) => (float[{shape}, 32] y) {{
        e = Gather (table, input_ids)  h = MatMul (e, w)  y = {end} (h)
    }}"""
    return models.save(models.model(text, table=table, w=models.weight(32, 32)), "encoder.onnx")


@pytest.fixture
def quantized(cli):
    Path("lines.txt").write_text("red\ngreen blue\nblue red\nblue\n" * 4)

    def run(model, *more):
        text = ("--text", "lines.txt", "--tokenizer", "tokenizer.json", "--shape", "input_ids:2x12")
        return cli("quantize", model, "-o", "out.onnx", "--method", "max", "--json", *text, *more)

    return run


def test_padding_is_left_out_of_the_check(quantized):
    result = quantized(encoder(), "--no-gate").json["result"]
    masked = quantized(encoder(), "--no-gate", "--mask", "attention_mask").json["result"]
    assert result["int8"]["layers"] == 1 and "lines.txt" in result["data"]
    assert result["accuracy"]["error"] == masked["accuracy"]["error"] > 0.05


def test_a_classifier_has_no_positions_to_leave_out(quantized):
    assert quantized(encoder(pooled=True)).code == 0


def test_the_tokenizer_of_another_model_is_refused(quantized):
    result = quantized(encoder(words=5))
    assert result.code == 2 and "only 5 tokens" in result.err


def test_an_engine_is_reused_until_the_text_changes(cli):
    arguments = ("build", encoder(), "--fp16", "--text", "lines.txt", "--tokenizer", ".", "--shape", "input_ids:1x8")
    reused = []
    for line in ("red", "red", "blue"):
        Path("lines.txt").write_text(line)
        reused.append(cli(*arguments, "--json").json["result"]["reused"])
    assert reused == [False, True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "a"], "needs --tokenizer"),
        (["--tokenizer", "a", "--data", "b"], "--text"),
        (["--text", "a", "--data", "b"], "one"),
    ],
)
def test_the_options_go_together(cli, arguments, message):
    models.save(models.cnn(), Path("model.onnx"))
    assert message in cli.refusal("build", "model.onnx", *arguments)
