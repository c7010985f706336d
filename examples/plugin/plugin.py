"""The file for `--plugin`: trtkit registers every plugin that it defines or imports."""

from trtkit import MaxPoolPlugin

__all__ = ["MaxPoolPlugin"]
