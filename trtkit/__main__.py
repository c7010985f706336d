"""The program's entry. It listens for signals before it imports the commands, so that an early Ctrl-C is handled."""

from trtkit.commands.streams import fill_closed_descriptors
from trtkit.core.signals import StopRequests


def main() -> None:
    fill_closed_descriptors()
    stops = StopRequests()
    stops.listen()

    from trtkit import cli

    cli.main(stops)


if __name__ == "__main__":
    main()
