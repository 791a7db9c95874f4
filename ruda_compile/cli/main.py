"""Parses the command line and turns errors into messages.

Help and argument errors must be instant, so a command imports torch only once it runs.
"""

import os
import signal
import sys
from collections.abc import Sequence

from ruda_compile.cli.doctor import command as doctor
from ruda_compile.cli.evaluate import command as evaluate
from ruda_compile.cli.export import command as export
from ruda_compile.cli.inspect import command as inspect
from ruda_compile.cli.options import Parser
from ruda_compile.cli.train import command as train
from ruda_compile.cli.verify import command as verify
from ruda_compile.errors import RudaError, UsageError

_COMMANDS = (train, evaluate, export, inspect, verify, doctor)


def build_parser() -> Parser:
    parser = Parser(
        prog="ruda-compile",
        description="Compile and train unchanged Hugging Face models on sharded ranks.",
        epilog="To see it work, run `ruda-compile train`: it needs no download.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except RudaError as error:
        if os.environ.get("RUDA_TRACEBACK"):
            raise
        print(f"ruda-compile: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("\nruda-compile: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush again on exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
