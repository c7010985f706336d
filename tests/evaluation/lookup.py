"""Models that give prepared answers. Sample N is a picture or an array whose values are all N."""

import numpy as np
from PIL import Image

import trtkit
from tests.support import models

SIDE = 64
PLAIN = trtkit.Preprocess("yolo", scale=False)


def model(path, batch=1, **tables):
    """Each output is row N of its table. A letterbox's padding is brighter than any sample, and changes nothing."""
    types = {"f": "float", "i": "int64"}
    tables = {name: np.asarray(table) for name, table in tables.items()}
    outputs = ", ".join(
        f"{types[table.dtype.kind]}[{', '.join(map(str, (batch, *table.shape[1:])))}] {name}"
        for name, table in tables.items()
    )
    text = f"""(float[{batch}, 3, {SIDE}, {SIDE}] images) => ({outputs}) {{
        darkest = ReduceMin <axes = [1, 2, 3], keepdims = 0> (images)
        row = Cast <to = 7> (darkest)
        {" ".join(f"{name} = Gather ({name}_table, row)" for name in tables)}
    }}"""
    return models.save(models.model(text, **{f"{name}_table": table for name, table in tables.items()}), path)


def pictures(folder, names, size=(SIDE, SIDE)):
    """`names` may be a number of pictures."""
    names = [f"{index:03}.png" for index in range(names)] if isinstance(names, int) else names
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, (index,) * 3).save(folder / name, "PNG")
    return trtkit.ImageFolder(folder, PLAIN)


def scores(classes, count=10):
    """Logits that rank `classes` first, and the class after each second."""
    eye = np.eye(count)
    return 5 * eye[classes] + 3 * eye[(np.asarray(classes) + 1) % count] - 1


def evaluate(model, data, reference=None, max_drop=None, **task):
    return trtkit.evaluate(model, data=data, reference=reference, max_drop=max_drop, task=trtkit.TaskOptions(**task))


def values(result):
    return {name: figure.value for name, figure in result.metrics.items()}
