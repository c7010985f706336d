"""Building an engine with TensorRT's parser, builder and calibrator."""
