"""The program's entry. It listens for signals before it imports the commands, so that an early Ctrl-C is handled."""

import signal


def main() -> None:
    # Even the listener takes a moment to import.
    early: list[int] = []
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda number, _: early.append(number))

    from trtkit.commands.streams import fill_closed_descriptors
    from trtkit.core.signals import StopRequests

    fill_closed_descriptors()
    stops = StopRequests()
    stops.listen()
    if early:
        signal.raise_signal(signal.SIGINT)

    from trtkit.cli import main as run_and_exit

    run_and_exit(stops)


if __name__ == "__main__":
    main()
