import re
import sys
from pathlib import Path

import pytest

from baton import cli
from baton.cli import COMMANDS, generate, plan
from baton.cli.flags import parse
from baton.errors import InputError
from tests.support import run_process


@pytest.mark.parametrize("words", ["--max_tokens 3", "--max-tokens 3", "--max-tokens=3"])
def test_each_spelling_of_a_flag(words):
    assert parse("generate", generate.Flags, "", ["run", *words.split()]).max_tokens == 3


def test_a_path_need_not_be_utf_8():
    flags = parse("generate", generate.Flags, "", ["caf\udce9", "--prompts", "caf\udce9"])
    assert (flags.model, flags.prompts) == ("caf\udce9", Path("caf\udce9"))


def test_hydras_words_pass_through_as_they_are():
    before, after = ["a_b=c-d", "-m", "--config-dir", "x_y"], ["-cd=/home", "--cfg=job", "~seed"]
    flags = parse("plan", plan.Flags, "", [*before, "--gpu", "A100-40GB", *after])
    assert (flags.gpu, flags.overrides) == ("a100-40gb", before + after)


@pytest.mark.parametrize("command", COMMANDS)
def test_short_help(baton, command):
    result = baton(command, "-h")
    assert (result.code, result.err) == (0, "") and f"Usage: baton {command} " in result.out


def test_a_new_command_is_one_file_and_one_entry(baton, workdir, monkeypatch):
    (workdir / "greet.py").write_text(
        '"""Say hello."""\n'
        "from dataclasses import dataclass\n"
        "@dataclass\n"
        "class Flags:\n"
        "    name: str = 'you'\n"
        "def run(args): print('hello', args.name)\n"
    )
    monkeypatch.setattr(cli, "__path__", [*cli.__path__, str(workdir)])
    monkeypatch.setitem(COMMANDS, "greet", cli.Command("[--name NAME]", "say hello"))
    assert baton("greet", "--name", "Ada").out == "hello Ada\n"
    assert "Say hello." in baton("greet", "--help").out
    assert re.search(r"baton greet \[--name NAME\] +say hello", baton("--help").out)
    assert "`baton greet`?" in baton("gret").err


def test_help_needs_no_torch():
    script = (
        "import sys; from baton import cli; from baton.launch.exits import exit_code;"
        "assert not any(exit_code(lambda: cli.dispatch([c, '--help'])) for c in cli.COMMANDS);"
        "assert not {'torch', 'lightning', 'transformers'} & set(sys.modules)"
    )
    done = run_process(sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("generate", "MODEL"),
        ("generate run once upon", "(once upon)"),
        ("generate run --max_tokens many", "--max_tokens"),
        ("generate run --max_tok 3", "No such option"),
        ("generate run --seed", "--seed"),
        ("generate run --prompt a --interactive", "--interactive is not allowed with --prompt"),
        ("eval run --split train", "validation"),
        ("export run", "OUT_DIR"),
        ("plan --gpu h1000", "a100-40gb"),
        ("resume", "RUN"),
        ("retry failed", "STATUS"),
        ("stats", "baton status"),
    ],
)
def test_a_mistake_gets_one_line(baton, words, named):
    result = baton(*words.split())
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert named in result.err


@pytest.mark.parametrize("words", ["generate run", "eval run", "export run out"])
@pytest.mark.parametrize("flags", [[], ["--trust_code"], ["--trust-code"]])
def test_trust_is_handed_on(baton, workdir, monkeypatch, words, flags):
    def refuse(name, trust_code):
        raise InputError(f"trusted: {trust_code}")

    monkeypatch.setattr("baton.inference.pretrained.open_pretrained", refuse)
    assert f"trusted: {bool(flags)}" in baton(*words.split(), *flags).err


def test_a_closed_pipe_ends_quietly(workdir):
    script = (
        "import os, sys; from baton import cli; read, write = os.pipe(); os.close(read);"
        "os.dup2(write, 1); cli.main()"
    )
    done = run_process(sys.executable, "-u", "-c", script, "status")
    assert (done.returncode, done.stderr) == (141, "")
