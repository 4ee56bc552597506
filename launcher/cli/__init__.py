"""The `pretrain` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from launcher import __version__

if TYPE_CHECKING:
    import typer

# Each command's module and function.
COMMANDS = {
    "run": ("run", "run"),
    "submit": ("run", "submit"),
    "stop": ("status", "stop"),
    "status": ("status", "status"),
    "report": ("status", "report"),
    "sweep": ("run", "sweep"),
    "ladder": ("ladder", "ladder"),
    "forecast": ("ladder", "forecast"),
    "doctor": ("run", "doctor"),
    "plan": ("plan", "plan"),
    "prepare": ("data", "prepare"),
    "samples": ("data", "samples"),
    "rollback": ("data", "rollback"),
    "verify": ("models", "verify"),
    "export": ("models", "export"),
    "average": ("models", "average"),
    "eval": ("models", "evaluate"),
    "generate": ("models", "generate"),
    "show": ("recipes", "show"),
    "from-deepspeed": ("recipes", "from_deepspeed"),
    "schema": ("recipes", "schema"),
}


def application(names: Iterable[str] = COMMANDS) -> "typer.Typer":
    import typer
    from typer.core import TyperCommand, TyperGroup

    class Command(TyperCommand):
        def get_params(self, ctx: Any) -> list[Any]:
            return _without_types_of_flags(super().get_params(ctx))

    class Group(TyperGroup):
        def get_params(self, ctx: Any) -> list[Any]:
            return _without_types_of_flags(super().get_params(ctx))

    def print_version(is_asked: bool) -> None:
        if is_asked:
            print(f"pretrain-launcher {__version__}")
            raise typer.Exit

    # Without a callback, typer would also make a lone command the whole program.
    def own_options(
        version: Annotated[
            bool, typer.Option("--version", callback=print_version, help="Print the version.")
        ] = False,
    ) -> None: ...

    app = typer.Typer(
        help="Pretrain language models from one YAML recipe.",
        cls=Group,
        callback=own_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name in names:
        module, function = COMMANDS[name]
        app.command(name, cls=Command)(getattr(importlib.import_module(f"launcher.cli.{module}"), function))
    return app


def _without_types_of_flags(parameters: list[Any]) -> list[Any]:
    """Hide the `<bool>` that typer's help shows beside a flag, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


def main() -> None:
    # Most of a quick command is imports, and a fifth of those would go to the collector and to a search
    # of every installed package for pydantic's plugins.
    gc.set_threshold(100_000)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "true")
    if sys.argv[1:2] == ["plan"]:
        atexit.register(_skip_collecting)
    from launcher.core.errors import PretrainError
    from launcher.core.logs import log_to_console
    from launcher.core.redaction import redact_console

    app = application([word for word in sys.argv[1:2] if word in COMMANDS] or COMMANDS)
    log_to_console()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # for paths that are not UTF-8
    # What other commands print is their result, such as a sample's text.
    redact_console(
        stdout=sys.argv[1:2] in (["run"], ["submit"], ["prepare"], ["sweep"], ["ladder"], ["status"])
    )
    try:
        if "PRETRAIN_CODE" in os.environ:
            from launcher.launch.snapshot import use_copied_modules

            use_copied_modules()
        app(prog_name="pretrain")
    except PretrainError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)


def _skip_collecting() -> None:
    """Skip the garbage collections at exit, which only cost time since `plan` leaves nothing open."""
    if "triton" not in sys.modules:  # Its bindings would list pages of leaks.
        gc.freeze()
