"""The qrscale command. Everything heavy is imported after the arguments are read."""

import signal
import sys
import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import NoReturn

import click

from qrscale.cli import fit, predict
from qrscale.results.writing import print_parts
lazy from qrscale.backend import describe_devices

# The library's advice, in the command's words.
AS_OPTIONS = {
    "the option unseen='nan'": "--unseen nan",
    "pass trusted=True": "give --trusted",
    "the option censored": "--censored-above",
}


@click.group(
    commands=[fit.fit, predict.predict],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=fit.EXAMPLES,
)
@click.version_option(package_name="qrscale")
def command() -> None:
    """Exact linear quantile regression."""
    # A scheduler's signal then removes the draft of a file, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.get_current_context().call_on_close(partial(signal.signal, signal.SIGTERM, before))


@command.command()
def devices() -> None:
    """List the devices that JAX can compute on."""
    print_parts([f"{describe_devices()}\n".encode()])


def say(kind: str, message: object) -> None:
    line = " ".join(str(message).split())
    for argument, option in AS_OPTIONS.items():
        line = line.replace(argument, option)
    click.echo(f"qrscale: {kind}: {line}", err=True)


def fail(message: object, status: int) -> NoReturn:
    say("error", message)
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, with one line on standard error for each warning and for a failure."""
    say_once = cache(say)  # though every block of a file may warn alike
    with warnings.catch_warnings(action="default", category=UserWarning):
        warnings.showwarning = lambda message, *_, **__: say_once("warning", str(message))
        try:
            command.main(arguments, "qrscale", standalone_mode=False)
        except click.exceptions.NoArgsIsHelpError as request:
            click.echo(request.format_message())
        except click.ClickException as error:
            fail(error.format_message(), error.exit_code)
        except click.Abort:
            fail("interrupted", 130)
        except Exception as error:
            plain = isinstance(error, ValueError | OSError | ImportError)
            fail(error if plain else f"{type(error).__name__}: {error}", 1)
