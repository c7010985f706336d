"""The errors that trtkit raises. Each message gives the cause and the next step."""

from trtkit.core.messages import printable


class TrtkitError(Exception):
    """The work failed."""

    exit_code = 1

    def __str__(self) -> str:
        return printable(self.args[0] if len(self.args) == 1 and isinstance(self.args[0], str) else super().__str__())


class InputError(TrtkitError):
    """Bad usage or a bad input file."""

    exit_code = 2


class GateError(TrtkitError):
    """An accuracy or speed gate was missed. `result` holds what was measured."""

    exit_code = 3

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result


class UnsupportedError(TrtkitError):
    """This machine lacks what is needed: a GPU, or a feature of TensorRT."""

    exit_code = 4
