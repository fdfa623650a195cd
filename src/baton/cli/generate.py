"""Continue a prompt with a trained model, or chat with one.

baton generate logs/quickstart/default --prompt "def " --max_tokens 200 --temperature 0.8
baton generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --interactive
"""

import json
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from baton.cli.flags import Device, Dtype, Model, TrustCode, require_positive
from baton.data.formats.readers import marked_encoding
from baton.errors import InputError
from baton.inference.request import SAMPLING, Completion, Request, printable, with_models_defaults
from baton.parallel.devices import choose_device


@dataclass
class Flags:
    model: Model
    prompt: Annotated[str, Option(help="the text to continue (default: none)")] = ""
    prompts: Annotated[Path | None, Option(metavar="FILE", help="a prompt on each line")] = None
    interactive: Annotated[bool, Option("--interactive", help="ask for prompts in a loop")] = False
    chat: Annotated[bool, Option("--chat", help="reply to prompts, by the chat template")] = False
    system: Annotated[str | None, Option(help="the system message of --chat")] = None
    max_tokens: Annotated[int, Option("--max_tokens", help="the most new tokens")] = (
        Request.max_tokens
    )
    temperature: Annotated[
        float | None, Option(help="0 is greedy (default: the model's, or 1)")
    ] = None
    top_k: Annotated[
        int | None,
        Option(
            "--top_k", help="sample from the K likeliest tokens (default: the model's, or 0: all)"
        ),
    ] = None
    top_p: Annotated[
        float | None,
        Option(
            "--top_p",
            help="sample from the fewest tokens that reach this mass (default: the model's, or 1)",
        ),
    ] = None
    num_samples: Annotated[int, Option("--num_samples", help="completions of each prompt")] = 1
    batch_size: Annotated[int, Option("--batch_size", help="completions made at once")] = (
        Request.batch_size
    )
    seed: Annotated[int | None, Option(help="makes sampling repeatable (default: random)")] = None
    context: Annotated[int | None, Option(help="the most tokens seen (default: its own)")] = None
    json: Annotated[bool, Option("--json", help="print prompt, completion and tokens")] = False
    dtype: Dtype = "float32"
    device: Device = "auto"
    trust_code: TrustCode = False

    def __post_init__(self) -> None:
        given = [
            f"--{flag}" for flag in ("prompt", "prompts", "interactive") if getattr(self, flag)
        ]
        if len(given) > 1:
            raise InputError(f"{given[1]} is not allowed with {given[0]}: give one of them.")
        if self.system is not None and not self.chat:
            raise InputError("--system needs --chat.")
        if self.chat and not given:
            raise InputError("--chat needs a message: give --prompt, --prompts or --interactive.")


def run(args: Flags) -> None:
    require_positive(args, "num_samples")
    sampling = {name: getattr(args, name) for name in SAMPLING if getattr(args, name) is not None}
    request = Request(
        read_prompts(args.prompts) if args.prompts else [args.prompt],
        max_tokens=args.max_tokens,
        seed=secrets.randbits(32) if args.seed is None else args.seed,
        context=args.context,
        batch_size=args.batch_size,
        chat=args.chat,
        system=args.system,
        **sampling,
    )
    from baton.inference.pretrained import open_pretrained

    pretrained = open_pretrained(args.model, trust_code=args.trust_code)
    pretrained.require_trust()  # before the slow imports

    import torch

    from baton import api
    from baton.inference.prompts import chat_template_of

    device = choose_device(args.device)
    module = api.load(pretrained, getattr(torch, args.dtype)).to(device)
    request = with_models_defaults(request, module.settings.generation, given=sampling)
    if args.chat:
        chat_template_of(module.tokenizer)  # refuse now, and not once a message has been typed
    history: list[dict[str, str]] = []

    def answer(prompts: list[str], seed: int) -> list[Completion]:
        prompts = [prompt for prompt in prompts for _ in range(args.num_samples)]
        printer = None if args.json else Printer([""] * len(prompts) if args.chat else prompts)
        turn = replace(request, prompts=prompts, seed=seed, on_text=printer, history=history)
        try:
            completions = api.generate(module, turn, accelerator=device)
        finally:
            if printer and printer.index >= 0:
                print(flush=True)
        if args.json:
            print(json.dumps([asdict(completion) for completion in completions]), flush=True)
        return completions

    if not args.interactive:
        answer(request.prompts, request.seed)
        return
    for count, prompt in enumerate(typed_prompts()):
        if args.chat and not prompt.strip():
            continue
        try:
            with suppress(KeyboardInterrupt):  # it stops this answer, not the loop
                reply = answer([prompt], request.seed + count)[0].completion
                if args.chat:
                    turn = ("user", prompt), ("assistant", reply)
                    history += [{"role": role, "content": text} for role, text in turn]
        except InputError as error:
            print(error, file=sys.stderr)


class Printer:
    """Shows each prompt, and then its completion as it is made."""

    def __init__(self, prompts: list[str]) -> None:
        self.prompts = prompts
        self.index = -1

    def __call__(self, index: int, text: str) -> None:
        if index != self.index:
            self.index = index
            text = ("\n---\n" if index else "") + self.prompts[index] + text
        encoding = sys.stdout.encoding or "utf-8"
        shown = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        print(shown, end="", flush=True)


def read_prompts(path: Path) -> list[str]:
    """The file's lines that are not blank."""
    try:
        content = path.expanduser().read_bytes()
        text = content.decode(marked_encoding(content) or "utf-8")
    except OSError as error:
        raise InputError(f"Cannot read --prompts {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise InputError(
            f"{path}, line {line}, is not {error.encoding}. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(
            f"{path} holds NUL bytes: it is binary, or UTF-16 with no mark. Use UTF-8."
        )
    prompts = [line for line in re.split("\r\n?|\n", text) if line.strip()]
    if not prompts:
        raise InputError(f"{path} holds no prompts.")
    return prompts


def typed_prompts() -> Iterator[str]:
    on_terminal = sys.stdin.isatty()
    if on_terminal:
        print("Type a prompt. Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    editable = on_terminal and sys.stdout.isatty()
    if editable:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and history)
    while True:
        if on_terminal and not editable:  # keep the marker out of redirected results
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            yield input("> " if editable else "").removesuffix("\r")
        except UnicodeDecodeError as error:
            raise InputError(f"The input is not {error.encoding} text.") from error
        except EOFError:
            return
