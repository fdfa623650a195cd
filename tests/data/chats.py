"""Conversations, and tokenizers with the kinds of template that published models have."""

import json
import random

import tokenizers
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

SPECIALS = ["<|begin|>", "<|end|>", "<|turn|>", "<|over|>"]
BOS, EOS, TURN, OVER = range(4)
WORDS = ["heron", "weir", "stone,", "café", "走", "counts\n", "three", "is", "the", '"hm"']
_ASK = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
TEMPLATES = {
    "turns": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|over|>\n{% endfor %}"
    + _ASK,
    "trims, with BOS and a date": "{{ bos_token + strftime_now('%Y') }}{% for m in messages %}"
    "<|turn|>{{ m.role }}\n{{ m.content | trim }}<|over|>{% endfor %}" + _ASK,
    "ends the whole with a token": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "<|over|>\n{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt else eos_token }}",
    "changes the last question": "{% for m in messages %}{% if m.role == 'user' %}"
    "[{{ 'Be brief. ' if loop.revindex <= 2 }}{{ m.content }}]"
    "{% else %}{{ m.content }}<|over|>{% endif %}{% endfor %}",
    "marks its replies": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ '' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|over|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|over|>{% endif %}{% endfor %}" + _ASK,
}
STRICT = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + TEMPLATES["turns"]
)


def save_tokenizer(folder, template=TEMPLATES["turns"], adds_bos=False, pieces=False, bos=BOS):
    """Byte-level, or with `pieces` one that puts a space before a text, as SentencePiece does."""
    made = tokenizers.Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    if pieces:
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        made.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=290, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator([" ".join(WORDS), "user assistant"], trainer)
    if adds_bos:
        first = SPECIALS[bos]
        made.post_processor = processors.TemplateProcessing(
            single=f"{first} $A", special_tokens=[(first, bos)]
        )
    folder.mkdir(parents=True, exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": SPECIALS[bos], "eos_token": SPECIALS[EOS], "chat_template": template}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def make_chats(count, seed=0, turns=3, words=6):
    """Each question and each reply begins with its conversation's number."""
    rng = random.Random(seed)

    def message(role, number):
        said = " ".join(rng.choices(WORDS, k=rng.randint(0, words)))
        return {"role": role, "content": f"{role[0]}{number} {said} x"}

    return [
        [message(role, n) for _ in range(rng.randint(1, turns)) for role in ("user", "assistant")]
        for n in range(count)
    ]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_chats(path, chats):
    return write_records(path, [{"messages": messages} for messages in chats])


def unpacked(batch):
    """Each document's ids and scored targets. Padding is a last document that has none."""
    for tokens, targets, positions in zip(
        batch.tokens.tolist(), batch.targets.tolist(), batch.positions.tolist(), strict=True
    ):
        starts = [n for n, position in enumerate(positions) if position == 0]
        for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
            yield tokens[start:end], [t for t in targets[start:end] if t != -100]


def chat_run(folder):
    """Overrides for a run of several epochs, whose batch does not divide between two ranks."""
    path = write_chats(folder / "chats.jsonl", make_chats(50))
    return [
        *("experiment=debug", "datamodule=files", f"datamodule.path={path}"),
        *("datamodule.rows=chat", f"datamodule.tokenizer={save_tokenizer(folder / 'tokenizer')}"),
        *("datamodule.seq_len=128", "datamodule.batch_size=5", "datamodule.micro_batch_size=2"),
        *("model.dropout=0.1", "trainer.max_steps=16", "trainer.val_check_interval=5"),
        *("trainer.sample_tokens=2", "checkpoint.every_n_steps=4"),
    ]


class Strict:
    """It fails on a target of -100, as it would on any other that is no token."""

    def __call__(self, logits, targets):
        return F.cross_entropy(logits, targets, ignore_index=-1, reduction="none")


class Bigram(LightningModule):
    """It takes the mean over its own rank's replies, as a user's would."""

    def __init__(self, vocab_size):
        super().__init__()
        self.table = torch.nn.Embedding(vocab_size, vocab_size)

    def forward(self, tokens):
        return self.table(tokens)

    def training_step(self, batch):
        inputs, targets = batch
        return F.cross_entropy(self(inputs).flatten(0, 1), targets.flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)
