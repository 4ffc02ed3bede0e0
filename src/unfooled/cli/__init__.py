"""The command line: parse, call, print. Commands import the library when they run, so that --help is quick."""

import sys
from typing import Annotated

import typer

from unfooled import __version__
from unfooled.cli import attacking, auditing, defending, predicting, studies, training
from unfooled.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
COMMANDS = studies.demo, auditing.audit, auditing.compare, attacking.attack, training.train, defending.defend
for command in *COMMANDS, predicting.predict, studies.reproduce:
    app.command()(command)


def _version(asked: bool) -> None:
    if asked:
        print(f"unfooled {__version__}")
        raise typer.Exit


@app.callback()
def _unfooled(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train image classifiers, attack them, and audit how robust they really are. Start with: unfooled demo"""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with one message and exit status 2."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has a sign for infinity
    try:
        app(arguments, prog_name="unfooled")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
