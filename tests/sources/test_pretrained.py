import json

import numpy as np
import onnx
import pytest

from tests.support import models
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.sources import resolve as resolving
from trtkit.sources.info_files import read_info
from trtkit.sources.resolve import resolve

torch = pytest.importorskip("torch", reason="torch is not installed")
pytest.importorskip("onnxscript", reason="torch's exporter needs onnxscript")
transformers = pytest.importorskip("transformers", reason="the extra hub is not installed")
pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
FEED = {
    "input_ids": np.array([[2, 5, 6, 3], [2, 7, 3, 0]]),
    "attention_mask": np.array([[1, 1, 1, 1], [1, 1, 1, 0]]),
    "token_type_ids": np.zeros((2, 4), np.int64),
}


def bert(folder, kind="BertModel", **changes):
    model = getattr(transformers, kind)(transformers.BertConfig(vocab_size=8, **SMALL)).eval()
    model.save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return model


def result_of(model, feed):
    with torch.no_grad():
        return model(**{name: torch.tensor(array) for name, array in feed.items()})


def test_a_classifier_is_exported_once_with_its_files(tmp_path, monkeypatch):
    model = bert(tmp_path, "BertForSequenceClassification")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\nc\n")
    path = resolve(tmp_path)
    np.testing.assert_allclose(models.run(onnx.load(path), FEED)["logits"], result_of(model, FEED).logits, atol=1e-5)
    assert {"config.json", "tokenizer.json"} <= {file.name for file in path.parent.iterdir()}
    monkeypatch.setattr(resolving, "find_spec", lambda name: None)
    assert resolve(tmp_path) == path
    bert(tmp_path, "BertForSequenceClassification")  # trained further
    with pytest.raises(UnsupportedError, match="exporting it needs torch"):
        resolve(tmp_path)


@pytest.mark.parametrize("named", ["BertModel", "BertForMaskedLM"])
def test_a_sentence_model_pools_and_normalizes(tmp_path, named):
    model = bert(tmp_path, architectures=[named])
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps.items()]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    states = result_of(model, FEED).last_hidden_state
    want = torch.nn.functional.normalize(torch.stack([states[0].mean(0), states[1, :3].mean(0)]))
    np.testing.assert_allclose(models.run(onnx.load(resolve(tmp_path)), FEED)["sentence_embedding"], want, atol=1e-5)


def test_a_picture_model_takes_the_size_that_its_processor_crops_to(tmp_path):
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=32, patch_size=8, **SMALL)).save_pretrained(tmp_path)
    processor = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    (picture,) = onnx.load(resolve(tmp_path)).graph.input
    assert [size.dim_param or size.dim_value for size in picture.type.tensor_type.shape.dim] == ["batch", 3, 16, 16]


def test_a_detector_gives_only_its_last_stage(tmp_path, monkeypatch):
    forward = transformers.YolosForObjectDetection.forward

    def staged(self, pixel_values, return_dict):
        result = forward(self, pixel_values, return_dict=return_dict)
        return {**result, "intermediate_logits": result.logits / 2, "enc_topk_bboxes": result.pred_boxes / 2}

    monkeypatch.setattr(transformers.YolosForObjectDetection, "forward", staged)
    config = transformers.YolosConfig(image_size=[16, 16], patch_size=8, **SMALL)
    transformers.YolosForObjectDetection(config).save_pretrained(tmp_path)
    assert [output.name for output in onnx.load(resolve(tmp_path)).graph.output] == ["logits", "pred_boxes"]


def test_a_speech_model_is_exported_without_the_weight_that_only_training_reads(tmp_path):
    convolutions = {"conv_dim": [8, 8], "conv_stride": [20, 8], "conv_kernel": [20, 8], "num_conv_pos_embeddings": 4}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**convolutions, **SMALL)).eval()
    weights = {name: each for name, each in model.state_dict().items() if "masked_spec_embed" not in name}
    model.save_pretrained(tmp_path, state_dict=weights)
    (tmp_path / "preprocessor_config.json").write_text('{"sampling_rate": 8000}')
    feed, path = {"input_values": models.normal(1, 999)}, resolve(tmp_path)
    np.testing.assert_allclose(models.run(onnx.load(path), feed)["logits"], result_of(model, feed).logits, atol=1e-4)
    assert (read_info(path).shapes, read_info(path).task) == (("input_values:1x800..1x40000..1x240000",), "sequence")


@pytest.mark.parametrize(("tag", "names"), [("r160_in1k", ("tench, Tinca tinca",)), ("birds", ())])
def test_a_timm_model_of_imagenet_has_its_names(tmp_path, tag, names):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"tag": tag})
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    assert read_info(resolve(tmp_path)).class_names[:1] == names


def test_a_timm_model_has_its_own_weights(tmp_path):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    model = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    x = models.normal(1, *model.pretrained_cfg["input_size"])
    got = models.run(onnx.load(resolve(tmp_path)), {"pixel_values": x})["logits"]
    np.testing.assert_allclose(got, model(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "code from its own repository"),
        ({"architectures": ["BertForSequenceClassification"]}, "no weights for classifier"),
        ({"transformers_weights": "adapter_model.bin"}, "never opens a pickle"),
    ],
)
def test_what_is_unsafe_or_incomplete_is_refused(tmp_path, changes, message):
    bert(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        resolve(tmp_path)
