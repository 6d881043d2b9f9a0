"""The flags that several commands share, and the small languages of their values."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from typing import NoReturn, TypeVar

from onnx_memopt.errors import InputError
from onnx_memopt.goal import DEFAULT_MAX_SLOWDOWN

_T = TypeVar("_T")
_SIZE = r"[0-9]{1,18}"
_SIZES = re.compile(rf"{_SIZE}(?:(?: *[x×*,] *| +){_SIZE})*,?", re.IGNORECASE)  # noqa: RUF001


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, as every other bad input is."""

    def __init__(
        self, prog: str, description: str, epilog: str = "", usage: str | None = None
    ) -> None:
        super().__init__(
            prog,
            usage,
            description,
            epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # An abbreviation would stop working when a flag is added.
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """Read `name:8x512`, `name:8,512`, `name:[8,512]` or `8x512`. The name may hold colons."""
    cut = max(text.rfind(":"), text.rfind("="))
    name, sizes = text[: max(cut, 0)], text[cut + 1 :].strip()
    if sizes[:1] + sizes[-1:] in ("[]", "()"):
        sizes = sizes[1:-1].strip()
        if not sizes:
            return name, ()
    if not _SIZES.fullmatch(sizes):
        raise InputError(
            f"{text!r} is not a shape: write NAME:8x512, NAME:8,512 or NAME:[8,512], "
            "with whole numbers"
        )
    return name, tuple(map(int, re.findall(_SIZE, sizes)))


def parse_dims(text: str) -> list[tuple[str, int]]:
    """Read `sequence=512`, or several with commas between."""
    parts = re.split(r"(?<=[0-9]), *", text)
    matches = [re.fullmatch(rf"(.*\S) *[=:] *({_SIZE}) *", part) for part in parts]
    if not all(matches):
        raise InputError(f"{text!r} is not a dimension's size: write NAME=512, with a whole number")
    return [(match[1], int(match[2])) for match in matches if match]


def _once_each(pairs: Iterable[tuple[str, _T]], flag: str) -> dict[str, _T]:
    found: dict[str, _T] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InputError(f"{flag} gives {name or 'the input'!r} two different sizes")
    return found


def given_shapes(args: argparse.Namespace) -> dict[str, tuple[int, ...]]:
    return _once_each(map(parse_shape, args.shape), "--shape")


def given_dims(args: argparse.Namespace) -> dict[str, int]:
    return _once_each((pair for text in args.dim for pair in parse_dims(text)), "--dim")


def parse_further_size(text: str) -> dict[str, int | tuple[int, ...]]:
    """Read what `--dim` or `--shape` takes, or several of those with commas between."""
    pairs: list[tuple[str, int | tuple[int, ...]]] = []
    for part in re.split(r"(?<=[0-9\])]), *(?=[^,]*[:=])", text):
        is_dimension = re.fullmatch(r".*[:=][^x×*,\[(]*", part, re.IGNORECASE)  # noqa: RUF001
        pairs += parse_dims(part) if is_dimension else [parse_shape(part)]
    return _once_each(pairs, "--also-at")


def further_sizes(args: argparse.Namespace) -> list[dict[str, int | tuple[int, ...]]]:
    return list(map(parse_further_size, args.also_at))


def add_further_size_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--also-at",
        action="append",
        default=[],
        metavar="NAME:1x16",
        help="a further size at which outputs and time are checked, as for --shape or --dim",
    )


def add_size_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sizes (realistic ones are assumed for the rest)")
    for flag, metavar, text in (
        ("--shape", "NAME:8x512", "an input's shape; leave NAME out if there is one input"),
        ("--dim", "NAME=512", "the size of a named dimension"),
        ("--inputs", "FILE", "real inputs: FILE.npz, NAME:FILE.npy or an ONNX test-data folder"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text)


def add_goal_flags(parser: argparse.ArgumentParser, *, writes: bool = False) -> None:
    group = parser.add_argument_group("goal")
    group.add_argument(
        "--budget", metavar="512MiB", help="the whole peak to stay under, weights included"
    )
    group.add_argument(
        "--max-slowdown",
        type=float,
        metavar="RATIO",
        help="how many times the original's time the result may take (default: as much as pays, "
        f"up to {DEFAULT_MAX_SLOWDOWN})",
    )
    group.add_argument(
        "--external-data",
        action="store_true",
        help="keep the weights in a file beside the model, which loads in less memory",
    )
    for flag, text in (
        ("--map-weights", "leave the weights in that file; count only private memory"),
        ("--runtime-ops", "allow ONNX Runtime's own operators, for its flash attention"),
    ):
        if writes:
            group.add_argument(flag, action="store_true", help=text)
    group.add_argument(
        "--flat",
        action="store_true",
        help="add no Scan, Loop, If or sequence, for runtimes that lack them",
    )


def add_interface_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("outputs (these change the model's interface)")
    for flag, metavar, text in (
        ("--slice-output", "'NAME[:, -1:]'", "only this part of an output, written as in NumPy"),
        ("--drop-output", "NAME", "leave out this output, or those that match: 'attentions.*'"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text)


def add_runtime_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("runtime")
    group.add_argument(
        "--concurrency",
        type=int,
        default=1,
        metavar="N",
        help="peaks and the budget are for N runs at once on one inference session",
    )
    group.add_argument("--provider", default="cpu", help="cpu (the default), cuda or cuda:N")
    group.add_argument(
        "--custom-ops",
        action="append",
        default=[],
        metavar="LIB",
        help="a library of custom operators that the model needs",
    )


def add_check_flags(parser: argparse.ArgumentParser, *, may_skip_outputs: bool) -> None:
    group = parser.add_argument_group("validation")
    if may_skip_outputs:
        group.add_argument("--no-verify", action="store_true", help="do not compare outputs")
    group.add_argument("--no-measure", action="store_true", help="do not measure peak and time")
    group.add_argument(
        "--rtol", type=float, help="the error allowed, as a share of an output's scale"
    )
    group.add_argument("--atol", type=float, help="the error allowed on top of that")


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="write the summary as JSON; - for stdout")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors")
