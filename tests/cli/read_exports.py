"""What the `transformers` of this process makes of exports.

As a script it reads each export in a folder, and saves the readings in that folder.
"""

import sys
from pathlib import Path

import torch

TOKENS = torch.randint(3, 250, (1, 24), generator=torch.Generator().manual_seed(0))
TEXTS = ["the heron counts 1234 stones", "then  five:\n\tcafé 走"]
CHAT = [{"role": "user", "content": "the heron"}]


@torch.no_grad()
def read(export):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        export, output_loading_info=True
    )
    reading = {
        "logits": model(TOKENS, use_cache=False).logits,
        "faults": {kind: sorted(names) for kind, names in report.items() if names},
    }
    if (export / "tokenizer.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(export)
        reading["ids"] = tokenizer(TEXTS).input_ids
        reading["special"] = sorted(set(tokenizer.all_special_ids))
        reading["eos"] = tokenizer.eos_token_id
        if tokenizer.chat_template:
            reading["chat"] = tokenizer.apply_chat_template(CHAT, return_dict=False)
    return reading


if __name__ == "__main__":
    sys.modules["kernels"] = None  # The installed release needs a newer huggingface_hub.
    from transformers import __version__

    folder = Path(sys.argv[1])
    readings = {}
    for export in sorted(folder.iterdir()):
        try:
            readings[export.name] = read(export)
        except Exception as error:
            readings[export.name] = {"faults": repr(error)}
    torch.save((__version__, readings), folder / "readings.pt")
