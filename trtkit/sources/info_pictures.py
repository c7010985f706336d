"""The preprocessing of pictures, as transformers and timm write it down.

Each reader returns it with the picture's height and width, and raises ValueError for what trtkit cannot do alike.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from trtkit.spec.data import Interpolation, Preprocess

Reading = tuple[Preprocess, tuple[int, int] | None]

_FILTERS: dict[int, Interpolation] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}  # Pillow's
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
# What transformers' processors assume where their file is silent. With `short`, a bare size is the shorter side's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {**_HALVES, "size": 224},
    "siglip|beit": {**_HALVES, "size": 224, "resample": 3},
    "deit": {**_HALVES, **_CROPPED, "size": 256, "resample": 3},
    "clip|chineseclip|bit": {**_CLIP, **_CROPPED, "size": 224, "resample": 3, "short": True},
    "convnext": {**_HALVES, "size": 384, "crop_pct": 0.875, "resample": 3, "short": True},
    "poolformer": {**_IMAGENET, **_CROPPED, "size": 224, "crop_pct": 0.9, "resample": 3, "short": True},
    "levit": {**_IMAGENET, **_CROPPED, "size": 224, "crop_pct": 0.875, "resample": 3, "short": True},
    "mobilenetv[12]": {**_HALVES, **_CROPPED, "size": 256, "short": True},
    "mobilevit": {"do_center_crop": True, "crop_size": 256, "do_flip_channel_order": True, "short": True},
    "efficientnet": {**_HALVES, "include_top": True, "resample": 3},
    "segformer": {**_IMAGENET, "size": 512},
    "(conditional|deformable)?detr|yolos": {**_IMAGENET, "size": 800, "short": True},
    "rtdetr": {"do_normalize": False, "size": 640},
}
_CONVNEXT_UNCROPPED = 384  # from this size on, its processor stretches the picture


def from_transformers(stated: Mapping[str, Any], model_type: str) -> Reading:
    """Read a preprocessor_config.json. One that names no processor has that of the `model_type`."""
    kind = stated.get("image_processor_type") or stated.get("feature_extractor_type") or model_type
    family = re.sub("imageprocessor.*|featureextractor|_", "", kind.lower())
    defaults = next((each for pattern, each in _DEFAULTS.items() if re.fullmatch(pattern, family)), {})
    config = defaults | {key: value for key, value in stated.items() if value is not None}
    if family == "mobilevit":  # which never normalizes
        config["do_normalize"] = False
    geometry, size = _geometry(config, family)
    if (resample := config.get("resample", 2)) not in _FILTERS:
        raise ValueError(f"its resample is {resample!r}")
    flipped = bool(config.get("do_flip_channel_order"))
    return Preprocess(interpolation=_FILTERS[resample], bgr=flipped, **geometry, **_values(config)), size


def _geometry(config: Mapping[str, Any], family: str) -> tuple[dict[str, Any], tuple[int, int] | None]:
    size = config.get("size") if config.get("do_resize", True) else None
    crop = _sides(config["crop_size"]) if config.get("do_center_crop") else None
    if size is None:
        if crop:
            raise ValueError("it crops pictures without resizing them")
        return {"resize": "stretch"}, None
    short = size.get("shortest_edge") if isinstance(size, dict) else size if config.get("short") else None
    if config.get("do_pad") and not re.search("detr|yolos", family):
        raise ValueError("it pads pictures in a way of its own")
    if short and family == "convnext" and short < _CONVNEXT_UNCROPPED:
        crop = short, short
    resized = _sides(short or size)
    if not crop:  # a processor that keeps each picture's proportions has no one size, which an engine needs
        return {"resize": "stretch"}, resized
    if family in ("convnext", "poolformer", "levit"):
        resized = int(resized[0] / config["crop_pct"]), int(resized[1] / config["crop_pct"])
    return {"resize": "crop" if short else "stretch", "crop_fraction": max(crop) / max(resized)}, crop


def _sides(size: Any) -> tuple[int, int]:
    sides = [size["height"], size["width"]] if isinstance(size, dict) else size if isinstance(size, list) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(side, int | float) and side >= 1 for side in sides):
        raise ValueError(f"{size!r} is no size")
    return int(sides[0]), int(sides[-1])


def _channels(value: Any) -> list[float]:
    return [float(each) for each in value] if isinstance(value, list | tuple) else [float(value)]


def _values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the mean and the deviation that do all of a processor's rescaling and normalizing."""
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    mean, std = [0.0], [1.0]
    if config.get("do_normalize", "image_mean" in config):
        mean, std = _channels(config["image_mean"]), _channels(config["image_std"])
    if config.get("rescale_offset"):
        mean = [each + 1 for each in mean]
    if config.get("include_top"):  # EfficientNet's divides once more
        std = [one * other for one, other in zip((std * 3)[:3], (_channels(config["image_std"]) * 3)[:3], strict=True)]
    if math.isclose(factor, 1 / 255, rel_tol=1e-4) and max(mean + std) <= 1:
        return {"mean": mean, "std": std}
    return {"mean": [each / factor for each in mean], "std": [each / factor for each in std], "scale": False}


def from_timm(config: Mapping[str, Any]) -> Reading:
    """Read timm's `pretrained_cfg`, as its `create_transform` does for evaluation."""
    size, mode = _sides(config["input_size"][1:]), config.get("crop_mode") or "center"
    if mode not in ("center", "squash"):
        raise ValueError(f"its crop_mode is {mode!r}")
    settings = Preprocess(
        resize="crop" if mode == "center" else "stretch",
        crop_fraction=size[0] / math.floor(size[0] / (config.get("crop_pct") or 0.875)),
        crop_rounding="even",
        interpolation=config.get("interpolation", "bicubic"),
        mean=config["mean"],
        std=config["std"],
    )
    return settings, size
