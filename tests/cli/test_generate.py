import io
import json
import shutil

import pytest

from baton.cli.generate import read_prompts
from baton.errors import InputError
from baton.inference.request import printable
from tests.models.tiny import edit_json, save_tiny

GREEDY = ("--temperature", "0", "--max_tokens", "8", "--json")


def results(result):
    assert (result.code, result.err) == (0, "")
    return json.loads(result.out)


def test_every_name_of_a_checkpoint_gives_the_same_text(baton, trained_run):
    latest = trained_run / "checkpoints/latest"
    names = [trained_run, latest, latest.resolve(), max(trained_run.glob("hpc_ckpt_*"))]
    first, *others = [results(baton("generate", name, *GREEDY)) for name in names]
    assert list(first[0]) == ["prompt", "completion", "tokens"]
    assert len(first[0]["tokens"]) == 8
    assert others == [first] * 3


def test_a_checkpoint_needs_neither_its_run_nor_its_optimizer(baton, trained_run, tmp_path):
    copy = shutil.copytree(trained_run / "checkpoints/latest", tmp_path / "copy")
    shutil.rmtree(copy / "optimizer")
    expected = results(baton("generate", trained_run, *GREEDY))
    assert results(baton("generate", copy, *GREEDY)) == expected


@pytest.mark.parametrize("prompt", ["a, 'b' \"c\" ${x} [1] {k: v}=", "-x", "Привет 日本語\n"])
def test_a_prompt_is_plain_text(baton, trained_run, prompt):
    [result] = results(baton("generate", trained_run, f"--prompt={prompt}", *GREEDY))
    assert result["prompt"] == prompt


def test_samples_of_a_file_of_prompts(baton, trained_run, tmp_path):
    (tmp_path / "prompts").write_text("one\na longer one\n")
    flags = ("--prompts", tmp_path / "prompts", "--num-samples", "2", "--max-tokens", "12")
    samples = results(baton("generate", trained_run, *flags, "--seed", "3", "--json"))
    assert [sample["prompt"] for sample in samples] == ["one"] * 2 + ["a longer one"] * 2
    assert samples[0] != samples[1]
    shown = baton("generate", trained_run, *flags, "--seed", "3").out
    texts = [s["prompt"] + s["completion"].removesuffix("\ufffd") for s in samples]
    assert shown == printable("\n---\n".join(texts)) + "\n"


@pytest.mark.parametrize(
    ("stated", "given", "meant"),
    [
        (
            {"temperature": 0.3, "top_k": 9, "top_p": 0.8},
            "",
            "--temperature .3 --top_k 9 --top_p .8",
        ),
        ({"temperature": 0.3, "top_k": 2}, "--top_k 0", "--temperature 0.3"),
        ({"do_sample": False, "top_k": None}, "", "--temperature 0"),
        ({"do_sample": False, "temperature": 0.3}, "--top_k 9", "--temperature 0.3 --top_k 9"),
    ],
)
def test_a_models_sampling_defaults_are_those_of_the_flags(baton, tmp_path, stated, given, meant):
    save_tiny(tmp_path)
    flags = ("generate", tmp_path, "--seed", "0", "--max_tokens", "12", "--json")
    plain, expected = (results(baton(*flags, *words.split())) for words in (given, meant))
    edit_json(tmp_path / "generation_config.json", **stated)
    assert results(baton(*flags, *given.split())) == expected != plain


def test_control_characters_never_leave_raw(baton, tmp_path):
    save_tiny(tmp_path)
    flags = ("generate", tmp_path, "--seed", "0", "--num_samples", "16", "--temperature", "100")
    assert any("\x1b" in sample["completion"] for sample in results(baton(*flags, "--json")))
    shown = baton(*flags).out
    assert "\\x1b" in shown
    assert not any(ord(character) < 32 for character in set(shown) - {"\n", "\t"})


def test_a_long_prompt_works_with_a_note(baton, trained_run):
    result = baton("generate", trained_run, "--prompt", "word " * 100, *GREEDY)
    assert "500 tokens" in result.err
    assert len(json.loads(result.out)[0]["tokens"]) == 8


def test_the_prompt_loop(baton, trained_run, monkeypatch):
    expected = [baton("generate", trained_run, "--prompt", p, *GREEDY).out for p in ("a", "def ")]
    monkeypatch.setattr("sys.stdin", io.StringIO("a\r\ndef \n"))
    assert baton("generate", trained_run, "--interactive", *GREEDY).out == "".join(expected)


@pytest.mark.parametrize(
    "flag",
    ["max_tokens=-1", "temperature=nan", "top_k=-2", "top_p=0", "num_samples=0", "prompt=\udcff"],
)
def test_a_bad_flag_is_named(baton, trained_run, flag):
    result = baton("generate", trained_run, f"--{flag}")
    assert (result.code, result.out) == (2, "")
    assert flag.split("=")[0] in result.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "prompts"
    path.write_text("café \n\n  \n  a\u2028b", encoding, newline=newline)
    assert read_prompts(path) == ["café ", "  a\u2028b"]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"\n", "no prompts"), (b"a\ncaf\xe9", "line 2"), (b"a\0b\0", "NUL")]
)
def test_bad_prompt_files(tmp_path, content, cause):
    (tmp_path / "prompts").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / "prompts")


def test_a_folder_of_runs_is_answered_with_one_of_them(baton, trained_run):
    result = baton("generate", trained_run.parent)
    assert result.code == 2 and f"such as {trained_run}" in result.err
