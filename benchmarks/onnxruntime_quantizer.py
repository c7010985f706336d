"""onnxruntime's entropy quantizer, set to write what TensorRT reads: MODEL IMAGES.npy INPUT BATCH OUTPUT."""

import sys
from typing import Any

import numpy as np
from onnxruntime import quantization


class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, path: str, name: str, batch: int) -> None:
        images = np.load(path)
        self.feeds = ({name: images[start : start + batch]} for start in range(0, len(images), batch))

    def get_next(self) -> Any:
        return next(self.feeds, None)


if __name__ == "__main__":
    model, images, name, batch, output = sys.argv[1:]
    operators = ["Conv", "Gemm", "MatMul"]
    quantization.quantize_static(
        model,
        output,
        Reader(images, name, int(batch)),
        op_types_to_quantize=operators,
        per_channel=True,
        calibrate_method=quantization.CalibrationMethod.Entropy,
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": operators,
        },
    )
