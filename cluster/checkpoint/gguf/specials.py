"""What each token of a GGUF file is, and which end an answer. Many are known by their text."""

from collections.abc import Mapping

from gguf import TokenType

from cluster.checkpoint.gguf.metadata import Metadata

_ENDS = (
    "</s>", "<EOT>", "_<EOT>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "[EOS]",
    "[EOT]", "[e~[", "<|call|>", "<|calls|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>",
    "<|eom_id|>", "<|eot|>", "<|eot_id|>", "<|flush|>", "<|ifm|im_end|>", "<|im_end|>",
    "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>",
)  # fmt: skip
_FURTHER_ENDS = {"flint": ("<|user|>", "<|observation|>")}  # By pre-tokenizer.
# For filling in the middle: the keys that may name each token, and else the texts that it has.
_FILLING = {
    ("fim_pre", "prefix"): "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    ("fim_suf", "suffix"): "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    ("fim_mid", "middle"): "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> "
    "<|code_middle|> <|middle|> <|plamo:fim_middle|>",
    ("fim_pad",): "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    ("fim_rep",): "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ("fim_sep",): "<|file_sep|> <|plamo:file_separator|>",
}
_ENDING_KEYS = "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_HARMONY = "<|channel|>", "<|constrain|>", "<|message|>", "<|start|>"
_WITH_PLAIN_END_TAG = "<|tool_response>", '<rfl:parameter name="'  # There `</s>` is HTML.


def stated_id(stated: Metadata, role: str, size: int) -> int | None:
    """As in llama.cpp, an id past the vocabulary is as good as none."""
    token = stated.get(f"ggml.{role}_token_id", int, -1)
    return token if 0 <= token < size else None


def mark_specials(
    stated: Metadata, ids: Mapping[str, int], kinds: list[int], pre: str, eos: int | None
) -> set[int]:
    """Corrects `kinds`, and gives the tokens that end an answer."""
    named = {ids[text] for text in (*_ENDS, *_FURTHER_ENDS.get(pre, ())) if text in ids}
    ends = named | {eos, *(stated_id(stated, key, len(ids)) for key in _ENDING_KEYS)}
    listed = stated.get("ggml.eos_token_ids", list[int], [])  # Ollama's converter writes this.
    ends.update(token for token in listed if 0 <= token < len(ids))
    for keys, texts in _FILLING.items():
        if {stated_id(stated, key, len(ids)) for key in keys} == {None}:
            found = [ids[text] for text in texts.split() if text in ids][:1]
            named.update(found)
            ends.update(found if keys[0] in _ENDING_KEYS else ())
    for token in named | {ids[text] for text in _HARMONY if text in ids}:
        kinds[token] = TokenType.CONTROL
    has_calls = "<|call|>" in ids or "<|calls|>" in ids
    if "<|end|>" in ids and has_calls and ("<|return|>" in ids or "<|flush|>" in ids):
        ends.remove(ids["<|end|>"])  # It ends one message of several in a turn.
    if "</s>" in ids and (ids.keys() & _WITH_PLAIN_END_TAG or ids.get("<|plamo:eos|>", -1) in ends):
        ends.remove(ids["</s>"])
        kinds[ids["</s>"]] = TokenType.NORMAL
    return {token for token in ends if token is not None}
