"""The options that commands share, and the checks that need nothing but the options."""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from ruda_compile.errors import RudaError, UsageError
from ruda_compile.mesh import SCHEDULES, Mesh
from ruda_compile.support.machine import total_memory, usable_cores

DEFAULT_SEQ_LEN = 128
# The mesh axis that each option sets.
AXIS_OPTIONS = {
    "replicas": "replicas",
    "expert_parallel": "expert",
    "tensor_parallel": "tensor",
    "context_parallel": "context",
    "pipeline_parallel": "pipeline",
}
_BUILT_IN_RANKS = 2
_MOST_ROWS = 1 << 20
# Small machines may try out a larger mesh, slowly.
_RANKS_ON_ANY_MACHINE, _RANKS_A_CORE, _BYTES_A_RANK = 32, 4, 100 << 20


@contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Loaders raise errors of every type for bad files, so all of them count as bad input."""
    try:
        yield
    except RudaError:
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().split("\n\n")[0].split()).rstrip(".")
        raise UsageError(f"{what}: {cause or type(error).__name__}. {remedy}") from error


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ruda-compile: error: {message}. See `{self.prog} --help`.\n")


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"needs a whole number, not {text!r}") from None
        if not least <= value <= most:
            limit = f"at least {least}" if value < least else f"at most {most}"
            raise argparse.ArgumentTypeError(f"must be {limit}, not {value}")
        return value

    return parse


def not_negative(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"needs a finite number of at least 0, such as 1e-4, not {text!r}")
    return value


def positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 1e-9 < value < 1e9:
        raise argparse.ArgumentTypeError(f"needs a positive number below a billion, not {text!r}")
    return value


def share(text: str) -> float:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"needs a share between 0 and 1, such as 0.05 or 5%, not {text!r}")
    return value


def add_step_options(
    parser: argparse.ArgumentParser,
    *,
    default_target: str,
    precisions: Sequence[str] = ("fp32", "bf16"),
    trains: bool = False,
) -> None:
    """The options that decide which step is compiled. One that `trains` fits them to data and machine."""
    length = "the longest record" if trains else DEFAULT_SEQ_LEN
    parser.add_argument(
        "--model",
        metavar="MODEL",
        help="a hub name, a folder, or package.module:function (default: a small built-in MoE)",
    )
    add_rank_options(parser, trains)
    parser.add_argument(
        "--batch-size",
        type=whole_number(1, _MOST_ROWS),
        metavar="ROWS",
        help="sequences a step, over all ranks (default: 4; built-in model: 8)",
    )
    parser.add_argument(
        "--seq-len",
        type=whole_number(2),
        metavar="TOKENS",
        help=f"tokens a sequence (default: {length}, or the model's limit if that is less)",
    )
    parser.add_argument(
        "--target",
        choices=("auto", "cpu", "triton", "cuda"),
        default=default_target,
        help=f"which kernels to generate (default: {default_target})",
    )
    parser.add_argument(
        "--precision",
        choices=precisions,
        default="fp32",
        help=f"dtype of gathers and compute (default: {'bf16 on a GPU, else ' * trains}fp32)",
    )


def add_rank_options(parser: argparse._ActionsContainer, trains: bool) -> None:
    ranks = "one for each GPU, else " * trains + "1; built-in model: 2"
    parser.add_argument("--ranks", type=whole_number(1), metavar="N", help=f"ranks in all (default: {ranks})")
    parser.add_argument(
        "--expert-parallel",
        type=whole_number(1),
        metavar="E",
        help="ranks on the expert axis; must divide N (default: 1; built-in model: 2)",
    )
    parser.add_argument(
        "--tensor-parallel",
        type=whole_number(1),
        metavar="T",
        help="ranks that split each layer's weights and work (default: 1)",
    )
    parser.add_argument(
        "--context-parallel",
        type=whole_number(1),
        metavar="C",
        help="ranks that split each sequence (default: 1)",
    )
    parser.add_argument(
        "--pipeline-parallel",
        type=whole_number(1),
        metavar="P",
        help="stages that share the blocks (default: 1)",
    )
    parser.add_argument(
        "--pipeline-schedule", choices=SCHEDULES, help="1f1b keeps less memory (default: interleaved)"
    )
    parser.add_argument(
        "--replicas", type=whole_number(1), metavar="R", help="whole copies of the sharded state (default: 1)"
    )


def batch_size_of(options: argparse.Namespace) -> int:
    return options.batch_size or (8 if options.model is None else 4)


def add_mesh_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--mesh",
        choices=("auto",),
        help="choose the axes and the micro-batch size that are not given, for the fastest step that fits",
    )


def given_axes(options: argparse.Namespace) -> dict[str, int]:
    return {axis: size for name, axis in AXIS_OPTIONS.items() if (size := getattr(options, name))}


def options_for(mesh: Mesh) -> dict[str, int | str]:
    """Those that give this mesh."""
    axes = {name: getattr(mesh, axis) for name, axis in AXIS_OPTIONS.items()}
    return {"ranks": mesh.ranks, **axes, "pipeline_schedule": mesh.schedule}


def fixed_ranks(options: argparse.Namespace) -> int:
    """The product of the axes that the options give. The data axis takes what is left."""
    return math.prod(given_axes(options).values())


def mesh_of(options: argparse.Namespace, running: int | None = None) -> Mesh:
    """`running` is the size of a job that has already started."""
    ranks, fixed, built_in = options.ranks, fixed_ranks(options), options.model is None
    if running is not None:
        if ranks not in (None, running):
            raise UsageError(f"--ranks is {ranks}, but torchrun started {running}. Leave --ranks out.")
        ranks = running
    if ranks is None:
        ranks = max(fixed, _BUILT_IN_RANKS if built_in else 1)
    if ranks % fixed:
        given = {name: size for name in AXIS_OPTIONS if (size := getattr(options, name) or 1) > 1}
        flags = " times ".join(f"{flag_of(name)} {size}" for name, size in given.items())
        smaller = f"{flag_of(*given)} {math.gcd(ranks, fixed)}" if len(given) == 1 else "smaller sizes"
        raise UsageError(
            f"{flags} does not divide the number of ranks, {ranks}. Use a multiple of {fixed} ranks, or "
            f"{smaller}."
        )
    sizes = {axis: getattr(options, name) or 1 for name, axis in AXIS_OPTIONS.items()}
    if built_in and options.expert_parallel is None:
        sizes["expert"] = math.gcd(ranks // fixed, _BUILT_IN_RANKS)
    schedule = options.pipeline_schedule or SCHEDULES[0]
    return Mesh(ranks // math.prod(sizes.values()), **sizes, schedule=schedule)  # type: ignore[arg-type]


def check_local_ranks(ranks: int) -> None:
    """Starting them would bring the machine to a halt."""
    most = min(max(_RANKS_ON_ANY_MACHINE, _RANKS_A_CORE * usable_cores()), total_memory() // _BYTES_A_RANK)
    if ranks > most:
        raise UsageError(
            f"--ranks would be {ranks:,}, but each is a process, and this machine can run at most "
            f"{most}. Use one for each GPU, or up to {usable_cores()} on its CPU; for several machines, use "
            "torchrun."
        )
