"""The `bnb-ops` command."""

import argparse
import os
import signal
import site
import subprocess
import sys
from pathlib import Path


def run(arguments: list[str]) -> int:
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    if not any(Path(folder, "bnb_ops.pth").exists() for folder in folders):
        sys.exit(f"bnb-ops: there is no bnb_ops.pth in {folders}: install bnb_ops into this Python with pip")
    os.environ["BNB_OPS_ENABLE"] = "1"
    command = [sys.executable, *arguments]
    if os.name == "nt":  # where exec would return to the shell at once
        return subprocess.call(command)
    os.execv(sys.executable, command)


def info() -> int:
    print(f"Python {sys.version.split()[0]}, {sys.executable}")
    try:
        from bnb_ops._report import report
    except (ImportError, OSError, ValueError) as error:
        print(f"bnb_ops does not load: {error}")
        if error.__cause__:
            print(f"The cause: {error.__cause__}")
        return 1
    return 0 if report() else 1


def quantize(args: argparse.Namespace) -> int:
    from bnb_ops_switch.alias import enable

    enable(dense_experts=args.dense_experts, scale_search=args.scale_search)
    try:
        from transformers import BitsAndBytesConfig

        from bnb_ops.hf.converter import convert

        settings = BitsAndBytesConfig(load_in_8bit=True)
        if args.format != "int8":
            four_bit = {"bnb_4bit_quant_type": args.format, "bnb_4bit_use_double_quant": not args.plain_scales}
            settings = BitsAndBytesConfig(load_in_4bit=True, **four_bit)
        # As an exception, so that the half-written folder is removed.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        before, after = convert(args.model, args.out, settings, args.device, args.trust_remote_code)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"bnb-ops: cannot quantize {args.model}: {error}")
    print(f"{args.out}: {before / 1e6:,.1f} MB of weights became {after / 1e6:,.1f} MB, {after / before:.0%}")
    return 0


def main() -> None:
    # Everything after `run` is Python's, options included.
    if sys.argv[1:2] == ["run"] and sys.argv[2:3] not in ([], ["-h"], ["--help"]):
        sys.exit(run(sys.argv[2:]))
    parser = argparse.ArgumentParser(prog="bnb-ops")
    commands = parser.add_subparsers(required=True, dest="command", metavar="run|info|quantize")
    commands.add_parser("info", help="say what was built, and check each device")
    runner = commands.add_parser("run", help="run Python, and all that it starts, with bnb_ops for bitsandbytes")
    runner.add_argument("arguments", nargs="+", help="as after `python`: script.py or -m module, then its own")
    add = commands.add_parser("quantize", help="save a model in 4 or 8 bits, with its tokenizer").add_argument
    add("model", help="a Hugging Face name, or a folder")
    add("out", type=Path, help="the folder to make")
    add("--format", default="nf4", choices=["nf4", "fp4", "int8"], help="default: nf4")
    add("--plain-scales", action="store_true", help="keep 4-bit scales in 32 bits")
    add("--scale-search", action="store_true", help="choose 4-bit scales for the least error")
    add("--dense-experts", action="store_true", help="leave fused experts dense, so that bitsandbytes can run it")
    add("--device", help="default: the GPU, if there is one")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the model")
    args = parser.parse_args()
    if args.command == "info":
        sys.exit(info())
    if args.format == "int8" and (args.plain_scales or args.scale_search):
        parser.error("--plain-scales and --scale-search apply to the 4-bit formats only")
    sys.exit(quantize(args))
