"""Parses the command line. Each command imports what it needs, so that --help is quick."""

import argparse
import logging
import re
import sys
from dataclasses import fields

from ..parallel.common import specs
from ..parallel.common.dependencies import DROP_IN, PIPELINE, check_dependencies
from ..parallel.common.errors import LockstepError

_BY_HAND = ("prompt", "images", "stage2_lora", "width", "height")


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*(?:[xX×*,]\s*(\d+)\s*)?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1024x768")
    return int(match[1]), int(match[2] or match[1])


def _lora(text: str) -> specs.Lora:
    match = re.fullmatch(r"(.+?)(?::\s*(-?\d*\.?\d+))?(?::(high_noise|low_noise))?", text.strip())
    if not match:
        raise argparse.ArgumentTypeError("give a file")
    return specs.Lora(match[1], float(match[2] or 1), match[3] or "all")


def _add_fields(parser: argparse.ArgumentParser, title: str, spec: type[specs.Parallel | specs.Request]) -> None:
    group = parser.add_argument_group(title)
    for field in (field for field in fields(spec) if field.name not in _BY_HAND):
        flag = f"--{field.name.replace('_', '-')}"
        if field.default is False:
            group.add_argument(flag, default=argparse.SUPPRESS, action="store_true")
        else:
            group.add_argument(flag, default=argparse.SUPPRESS, type=type(field.default))


def _add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a diffusers folder, a Hub id, or demo")
    parser.add_argument("--size", type=_size, metavar="WxH", help="of the output")
    parser.add_argument("--dtype", default="auto", help=", ".join(specs.DTYPES))
    parser.add_argument("--quantize", default="none", help=", ".join(specs.QUANTIZE))
    parser.add_argument("--lora", type=_lora, action="append", default=[], metavar="FILE[:STRENGTH]")
    parser.add_argument("--stage2-lora", type=_lora, metavar="FILE[:STRENGTH]", help="LTX-2's distilled LoRA")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="to edit or start from")
    _add_fields(parser, "devices and layout, as on Lockstep Parallel Config", specs.Parallel)
    _add_fields(parser, "sampling, as on the samplers; the defaults are the model's usual ones", specs.Request)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lockstep", description="Several GPUs work on one image or video.")
    commands = parser.add_subparsers(dest="command", required=True)
    generate = commands.add_parser("generate", help="make an image or a video")
    _add_job(generate)
    generate.add_argument("--prompt", required=True)
    generate.add_argument("-o", "--output", help="by default out/lockstep.png or .mp4")
    plan = commands.add_parser(
        "plan",
        help="show layout, placement and memory, from headers alone",
        description="MODEL may also be a single file, and --devices may name imagined cards: 2x16GB or 24GB,16GB.",
    )
    _add_job(plan)
    demo = commands.add_parser("demo", help="draw shapes on one rank and in parallel, with no download")
    demo.add_argument("--devices", help="by default every GPU, and at least two ranks")
    demo.add_argument("-o", "--output", default="out/demo.png")
    check = commands.add_parser("check", help="test the devices and their link, and print a report")
    check.add_argument("--devices", default="auto")
    bench = commands.add_parser("bench", help="time one rank and each layout on random weights, with no download")
    bench.add_argument("--cfg", type=float, default=1.0, help="above 1 for guided steps")
    for name in ("devices", "weights", "attention", "transport", "wire"):
        bench.add_argument(f"--{name}", default=argparse.SUPPRESS, help="as on Lockstep Parallel Config")
    commands.add_parser("worker", help="join another machine's pool; start it with torchrun")
    return parser


def main() -> None:
    try:
        arguments = vars(_parser().parse_args())
        command = arguments.pop("command")
        check_dependencies(DROP_IN if command == "worker" else PIPELINE)
        if command == "worker":
            from ..parallel.pool.worker.main import main as work

            work()
        logging.basicConfig(format="%(message)s")
        logging.getLogger(__name__.split(".")[0]).setLevel(logging.INFO)
        from . import commands

        getattr(commands, command)(arguments)
    except LockstepError as error:
        sys.exit(f"lockstep: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
