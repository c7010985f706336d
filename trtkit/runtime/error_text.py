"""Turning TensorRT's error messages into plain text."""

import re

_NOISE = re.compile(
    "|".join(
        (
            r"\[\w+\.cpp::catchCudaError.*",  # what RTX adds to any error where there is no GPU
            r"\[\w+\.(?:cpp|h)::\w+::\d+\] ",
            r"\.? ?In \w+ at /\S+?:\d+",
            r"(?:I\w+::\w+: )?Error Code \d+: ",
            r"Invalid Node - \S+ ",
        )
    )
)
# The parser prints the C++ condition that failed, and then a sentence.
_ASSERTION = re.compile(r'(?:Assertion failed: |^\().* && "(?P<quoted>.*)"|Assertion failed: .*?[^:]: (?P<plain>.*)')


def plain_reason(text: str) -> str:
    """Return an error message without its source locations, error codes and C++ conditions."""
    text = _NOISE.sub("", " ".join(text.split()))
    text = _ASSERTION.sub(lambda match: match["quoted"] or match["plain"], text).strip()
    text = re.sub(r"^(?:API Usage|Internal) Error \((.*)\)$", r"\1", text)
    return text.rstrip(".! ")
