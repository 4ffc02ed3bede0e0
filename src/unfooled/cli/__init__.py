"""The command line: parse, call, print. Commands import the library when they run, so that --help is quick."""

import site
import sys
import sysconfig
import traceback
from collections.abc import Callable
from functools import wraps
from itertools import dropwhile
from pathlib import Path
from typing import Annotated, Any

import typer

from unfooled import __version__
from unfooled.cli import attacking, auditing, defending, predicting, studies, training
from unfooled.errors import InputError

USERS_MISTAKE, OUR_FAULT = 2, 3  # exit statuses; 1 is only for a gate that fails


def _place_in_users_code(error: Exception) -> str | None:
    """The innermost line of a running model that led to `error`, if it is neither ours nor an installed package's."""
    installed = [
        Path(__file__).parents[1],
        *map(Path, [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]),
    ]
    in_model = dropwhile(lambda frame: frame.name != "_call_impl", traceback.extract_tb(error.__traceback__))
    frames = (frame for frame in reversed(list(in_model)) if Path(frame.filename).is_file())
    own = (frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, installed)))
    return next((f"{frame.filename}, line {frame.lineno}" for frame in own), None)


def _with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**options: Any) -> None:
        try:
            return command(**options)
        except typer.Exit:
            raise
        except (InputError, OSError) as error:
            message = str(error)
        except Exception as error:
            if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
                message = "The memory has run out. Give a smaller --batch-size or --size."
            elif place := _place_in_users_code(error):
                message = f"The model's code failed at {place}, with {type(error).__name__}: {error}"
            else:
                traceback.print_exc()
                print("This is a fault in unfooled, and not in your input. Please report it.", file=sys.stderr)
                raise typer.Exit(OUR_FAULT) from error
        print(f"Error: {message}", file=sys.stderr)
        raise typer.Exit(USERS_MISTAKE)

    return run


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
COMMANDS = studies.demo, auditing.audit, auditing.compare, attacking.attack, training.train, defending.defend
for command in *COMMANDS, predicting.predict, studies.reproduce:
    app.command()(_with_exit_status(command))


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
    """Run a command. A user's mistake ends it with one message and exit status 2, and a fault of ours with 3."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has a sign for infinity
    app(arguments, prog_name="unfooled")
