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
from unfooled.cli import attacking, auditing, certifying, defending, exporting, options, predicting, studies, training
from unfooled.errors import InputError

USERS_MISTAKE, OUR_FAULT = 2, 3  # exit statuses; 1 is reserved for the audit's gates


def _place_in_users_code(error: Exception) -> str | None:
    """Find the innermost line of the user's own model that led to `error`, unless the fault is ours."""
    ours, frames = Path(__file__).parents[1], traceback.extract_tb(error.__traceback__)
    if Path(frames[-1].filename).is_relative_to(ours) and not isinstance(error, RuntimeError):
        return None  # our line failed, and not because PyTorch refused the model's tensors
    installed = [str(ours), sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    for frame in reversed(list(dropwhile(lambda frame: frame.name != "_call_impl", frames))):
        if (file := Path(frame.filename)).is_file() and not any(map(file.is_relative_to, installed)):
            return f"{file}, line {frame.lineno}"
    return None


def _with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's errors into a message and an exit status. A fault of ours keeps its traceback."""

    @wraps(command)
    def run(**values: Any) -> None:
        try:
            return command(**values)
        except typer.Exit:
            raise
        except (InputError, OSError) as error:
            message = str(error)
        except Exception as error:
            from unfooled.runtime.failures import is_out_of_memory

            if is_out_of_memory(error):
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
COMMANDS = studies.demo, auditing.audit, auditing.compare, attacking.attack, attacking.evaluate, training.train
for command in *COMMANDS, defending.defend, certifying.certify, exporting.export, predicting.predict, studies.reproduce:
    app.command()(_with_exit_status(options.expand_groups(command)))


def _version(asked: bool) -> None:
    if asked:
        print(f"unfooled {__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")]


@app.callback()
def _unfooled(version: Version = False) -> None:
    """Train image classifiers, attack them, and audit how robust they really are. Start with: unfooled demo"""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with one message and exit status 2, and a fault of ours with 3."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has a sign for infinity
    app(arguments, prog_name="unfooled")
