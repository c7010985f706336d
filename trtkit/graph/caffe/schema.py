"""The parts of Caffe's protobuf schema that inference needs, built at run time so that no protoc is involved.

A field is `type name`, then `=default` and `#number` where needed. `*` marks a repeated type, and `A|B` an enum
whose first value is its default. Text is matched by name, so only the messages of a caffemodel have real numbers.
"""

import re
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_WEIGHTS = {
    "Weights": "*V1Weights layers#2, *LayerWeights layer#100",
    "LayerWeights": "bytes name#1, *PackedBlob blobs#7",
    "V1Weights": "V0Weights layer#1, bytes name#4, *PackedBlob blobs#6",
    "V0Weights": "bytes name#1, *PackedBlob blobs#50",
    # Packed numbers are read as bytes, which numpy takes whole. `raw_data` is where NVIDIA's fork keeps them.
    "PackedBlob": "int32 num#1, int32 channels#2, int32 height#3, int32 width#4, *bytes data#5, Shape shape#7, "
    "*bytes double_data#8, bytes raw_data#12",
    "Shape": "*int64 dim#1",
}

_WINDOW = "uint32 kernel_h, uint32 kernel_w, uint32 stride_h, uint32 stride_w, uint32 pad_h, uint32 pad_w"
PARAMETERS = {
    "argmax_param": "bool out_max_val, uint32 top_k=1, int32 axis",
    "batch_norm_param": "bool use_global_stats=true, float eps=1e-5, float moving_average_fraction",
    "bias_param": "int32 axis=1, int32 num_axes=1",
    "concat_param": "int32 axis=1, uint32 concat_dim",
    "convolution_param": "uint32 num_output, bool bias_term=true, *uint32 kernel_size, *uint32 stride, *uint32 pad, "
    f"*uint32 dilation, uint32 group=1, int32 axis=1, bool force_nd_im2col, {_WINDOW}",
    "crop_param": "int32 axis=2, *uint32 offset",
    "dropout_param": "float dropout_ratio=0.5, bool scale_train=true",
    "eltwise_param": "SUM|PROD|MAX operation, *float coeff, bool stable_prod_grad",
    "elu_param": "float alpha=1",
    "flatten_param": "int32 axis=1, int32 end_axis=-1",
    "inner_product_param": "uint32 num_output, bool bias_term=true, int32 axis=1, bool transpose",
    "input_param": "*Shape shape",
    "lrn_param": "uint32 local_size=5, float alpha=1, float beta=0.75, float k=1, "
    "ACROSS_CHANNELS|WITHIN_CHANNEL norm_region",
    "padding_param": "uint32 pad_t, uint32 pad_b, uint32 pad_l, uint32 pad_r, float val",
    "permute_param": "*uint32 order",
    "pooling_param": "MAX|AVE|STOCHASTIC pool, uint32 kernel_size, uint32 stride, uint32 pad, bool global_pooling, "
    f"CEIL|FLOOR round_mode, bool ceil_mode=true, bool cmp_out_shape_floor_as_conv, {_WINDOW}",
    "power_param": "float power=1, float scale=1, float shift",
    "prelu_param": "bool channel_shared",
    "relu_param": "float negative_slope",
    "reshape_param": "Shape shape, int32 axis, int32 num_axes=-1",
    "scale_param": "int32 axis=1, int32 num_axes=1, bool bias_term",
    "slice_param": "int32 axis=1, *uint32 slice_point, uint32 slice_dim",
    "softmax_param": "int32 axis=1",
}
# Caffe's own numbers, for files that spell an enum as one.
_ENUM_NUMBERS = {"SUM|PROD|MAX": (1, 0, 2)}

_V1_TYPES = (
    "NONE|ACCURACY|BNLL|CONCAT|CONVOLUTION|DATA|DROPOUT|EUCLIDEAN_LOSS|FLATTEN|HDF5_DATA|HDF5_OUTPUT|IM2COL|IMAGE_DATA|"
    "INFOGAIN_LOSS|INNER_PRODUCT|LRN|MULTINOMIAL_LOGISTIC_LOSS|POOLING|RELU|SIGMOID|SOFTMAX|SOFTMAX_LOSS|SPLIT|TANH|"
    "WINDOW_DATA|ELTWISE|POWER|SIGMOID_CROSS_ENTROPY_LOSS|HINGE_LOSS|MEMORY_DATA|ARGMAX|THRESHOLD|DUMMY_DATA|SLICE|MVN|"
    "ABSVAL|SILENCE|CONTRASTIVE_LOSS|EXP|DECONVOLUTION"
)
_LAYER = "string name, *string bottom, *string top, *Rule include, *Rule exclude, *Blob blobs, " + ", ".join(
    f"{name.title()} {name}" for name in PARAMETERS
)
_DEFINITION = {
    "Net": "string name, *string input, *Shape input_shape, *int64 input_dim, State state, *Layer layer, "
    "*V1Layer layers",
    "State": "int32 level, *string stage",
    "Rule": "TRAIN|TEST phase, int32 min_level, int32 max_level, *string stage, *string not_stage",
    "Layer": f"string type, {_LAYER}",
    "V1Layer": f"{_V1_TYPES} type, V0Layer layer, {_LAYER}",
    "V0Layer": "string name",
    "Blob": "int32 num, int32 channels, int32 height, int32 width, Shape shape, *float data",
    **{name.title(): fields for name, fields in PARAMETERS.items()},
}

_FIELD = re.compile(r"(\*?)(\S+) (\w+)(?:=([^#]+))?(?:#(\d+))?")


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", syntax="proto2")
    for title, fields in (_WEIGHTS | _DEFINITION).items():
        message = file.message_type.add(name=title)
        for position, text in enumerate(fields.split(", "), 1):
            repeated, kind, name, default, number = _FIELD.findall(text)[0]
            label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number or position), label=label)
            if default:
                field.default_value = default
            if "|" in kind:
                enum = message.enum_type.add(name=name.title())
                values = kind.split("|")
                for value, index in zip(values, _ENUM_NUMBERS.get(kind, range(len(values))), strict=True):
                    enum.value.add(name=value, number=index)
                field.type, field.type_name = Field.TYPE_ENUM, f".{title}.{enum.name}"
            elif kind[0].isupper():
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


def new(title: str) -> Any:
    """Return an empty `Net`, which a prototxt fills, or `Weights`, which a caffemodel fills."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(title))()


def choice(message: Any, field: str) -> str:
    """Return the name of an enum field's value."""
    return str(message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name)
