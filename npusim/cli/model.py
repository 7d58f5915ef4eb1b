"""`npusim model`."""

import argparse
import re
from typing import Any

from npusim.cli.options import add_json, add_set, count, overrides, path
from npusim.cli.output import progress_bar
from npusim.errors import NpusimError
from npusim.models.config import example_names
from npusim.models.request import DEFAULT_PROMPT, Request, model_document
from npusim.models.result import answer

_OPTIONS: dict[str, dict[str, Any]] = {
    "hardware": {"metavar": "CHIP", "help": "a preset or a hardware file"},
    "batch": {"type": count, "metavar": "N", "help": "sequences (1)"},
    "prompt": {"type": count, "metavar": "N", "help": f"tokens of each in prefill ({DEFAULT_PROMPT})"},
    "context": {
        "type": count,
        "metavar": "N",
        "help": "tokens of each in the KV cache at the decode step (the prompt)",
    },
    "weights": {"metavar": "TYPE", "help": "w8a8, w4a16, fp16 or bf16; by default the checkpoint's type"},
    "tp": {"type": count, "metavar": "N", "help": "tensor parallelism over N chips"},
    "phase": {"metavar": "NAME", "help": "time only prefill, or only decode"},
}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options of a model")
    for name, settings in _OPTIONS.items():
        group.add_argument(f"--{name}", **settings)


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    examples = ", ".join(example_names())
    parser.add_argument("path", metavar="PATH", help=f"a config.json, a checkpoint's folder, or an example: {examples}")
    add_model_options(parser)
    add_set(parser, of="the chip, such as")
    parser.add_argument("--tokens", type=_ids, metavar="1,2,3", help="run the checkpoint with values, on this prompt")
    parser.add_argument("--generate", type=count, metavar="N", help="greedy tokens to generate after it (1)")
    parser.add_argument(
        "--save", type=path, metavar="DIR", help="write the report, a layer of each phase, and logits.npy"
    )
    # Attention alone is nearly half of the work, so more than two gain little.
    parser.add_argument("--workers", type=count, default=2, metavar="N", help="processes that time the operators (2)")
    add_json(parser)


def execute(args: argparse.Namespace) -> int:
    options = model_options(args) | {"tokens": args.tokens, "generate": args.generate}
    request = Request(model_document(args.path, options, overrides(args)))
    with progress_bar() as progress:
        result = answer(request, args.save, args.workers, progress)
    try:
        if args.save:
            result.save(args.save)
    except NpusimError:
        print(result)  # the figures still come
        raise
    if args.json:
        args.reply(result.to_dict())
    else:
        print(result)
    return int(result.failed)


def _ids(text: str) -> list[int]:
    words = text.strip().strip("[]").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"-?\d{1,18}", word) for word in words):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of token ids, such as 1,2,3. A tokenizer gives them")
    return list(map(int, words))
