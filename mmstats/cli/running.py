"""The command line's entry: it runs a command, and turns what goes wrong into a line and an exit status."""

import errno
import gc
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from mmstats.cli.parser import make_parser, with_flags
from mmstats.display.characters import printable
from mmstats.errors import MMStatsError, MMStatsWarning
from mmstats.files import explain


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0, 1 for an error, 2 for a mistake in the arguments, or 3 for an
    alarm that was to fail."""
    try:
        arguments = make_parser().parse_args(argv)
        command = _commands()[arguments.command]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", MMStatsWarning)
            notes = command(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except (MMStatsError, MemoryError) as error:
        _tell("error", str(error) or "There is not enough memory.")
        return 1
    except OSError as error:
        # Closing drops what could not be written, on which Python's own flush at exit would fail again.
        if error.errno in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            with suppress(OSError):
                sys.stdout.close()
        if isinstance(error, BrokenPipeError):
            # The reader has left, as `head` does.
            return 141
        _tell("error", explain(error))
        return 1
    for note in notes:
        _tell("note", note)
    for text in dict.fromkeys(str(warning.message) for warning in caught):
        _tell("warning", text)
    return arguments.status


@cache
def _commands() -> Mapping[str, Callable[[Namespace], list[str]]]:
    """They take a second to import, in which Ctrl-C may come. A sixth of that would go on searching the
    libraries' objects for garbage, and more later."""
    gc.disable()
    try:
        from mmstats.cli.commands import COMMANDS  # noqa: PLC0415

        gc.freeze()
    finally:
        gc.enable()
    return COMMANDS


def _tell(kind: str, message: str) -> None:
    print(f"mmstats: {kind}: " + "\n".join(map(printable, with_flags(message).split("\n"))), file=sys.stderr)
