"""Whether two models can be given the same ids, as a teacher and its student are."""

from baton.data.tokenizer import Tokenizer


def difference(one: Tokenizer, other: Tokenizer) -> str | None:
    """Say how two tokenizers differ in what their ids mean, or return None if they do not.

    The end-of-text token and the chat template may differ, as a base's and its chat model's do.
    """
    if one.vocab_size != other.vocab_size:
        return f"{one.vocab_size:,} tokens against {other.vocab_size:,}"
    if one.bos_id != other.bos_id:
        return "they do not begin a text with the same token"
    if one.fingerprint == other.fingerprint:
        return None
    all_ids = list(range(one.vocab_size))
    if one.spell(all_ids) != other.spell(all_ids):
        return "the same ids stand for other text"
    text = one.decode(all_ids)
    if one.encode(text) != other.encode(text):
        return "they split text in other places"
    return None
