"""A GGUF file's tokenizer, as llama.cpp understands its keys."""

import logging
from collections import Counter
from dataclasses import dataclass

from gguf import TokenType

from cluster.checkpoint.gguf.header import Header
from cluster.checkpoint.gguf.metadata import Metadata
from cluster.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from cluster.checkpoint.gguf.specials import mark_specials, stated_id
from cluster.errors import ModelError

logger = logging.getLogger(__name__)

# These are found in a text before anything else is done to it.
SPECIAL_KINDS = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED
_SENTENCEPIECE = PreTokenizer((), adds_bos=True, is_bytes=False)
_GEMMA4 = "gemma4", "granite-embed-multi-311m"
_FALCONS_END = 11  # llama.cpp's BOS and EOS for any BPE file that names none.
# llama.cpp uses none of these with the tokenizer models that are read here.
_IDLE = (
    "huggingface.json", "chat_templates", "ggml.token_type_count", "ggml.clean_spaces",
    "ggml.remove_extra_whitespaces", "ggml.precompiled_charsmap", "ggml.add_sep_token",
    "ggml.seperator_token_id", "ggml.cls_token_id", "ggml.mask_token_id", "ggml.normalizer.nfc",
    "ggml.normalizer.lowercase", "ggml.normalizer.strip_accents",
    # Ollama's converter writes these.
    "ggml.add_padding_token", "ggml.add_unknown_token", "ggml.add_mask_token",
    "ggml.add_seperator_token", "ggml.add_cls_token", "ggml.bos_token_ids",
)  # fmt: skip


@dataclass
class Vocabulary:
    ids: dict[str, int]  # In the order of the ids.
    kinds: list[int]  # Each token's `TokenType`.
    scores: list[float] | None  # Only SentencePiece has these, and only BPE has merges.
    merges: list[str]
    pre: PreTokenizer
    roles: dict[str, int]  # Any of "bos", "eos", "unk" and "pad".
    ends: set[int]
    suppressed: list[int]  # These are never drawn.
    adds_bos: bool
    adds_eos: bool
    space_before: str  # Which texts between special tokens get one: "always", "first" or "never".
    whole_lines: bool  # A run of line breaks that is a token is taken whole.
    strip_before: set[str]  # The special tokens that swallow the white space beside them.
    strip_after: set[str]
    templates: dict[str, str]


def read_vocabulary(header: Header) -> Vocabulary:
    stated = header.under("tokenizer")
    model, name = stated.need("ggml.model", str), stated.get("ggml.pre", str)
    is_bpe, name = model != "llama", "gemma4" if model == "gemma4" else name
    pre = _pre_tokenizer(stated, model, name)
    ids, kinds = _tokens(stated)
    scores = stated.get("ggml.scores", list[float], [0.0] * len(ids))
    if len(scores) < len(ids):
        raise stated.refusal("ggml.scores", "which are fewer than its tokens")
    roles = _roles(stated, kinds, model)
    ends = mark_specials(stated, ids, kinds, name or "", roles.get("eos"))
    is_gemma4 = is_bpe and name in _GEMMA4
    adds_bos = stated.get("ggml.add_bos_token", bool, pre.adds_bos) or is_gemma4
    adds_eos = stated.get("ggml.add_eos_token", bool, False)
    for role, adds in ("bos", adds_bos), ("eos", adds_eos):
        if adds and role not in roles:
            raise ModelError(f"{header.name} needs a valid tokenizer.ggml.{role}_token_id")
    has_merges = is_bpe and (name != "kimi-k2" or stated.has("ggml.merges"))
    specials = {text for text, token in ids.items() if kinds[token] in SPECIAL_KINDS}
    is_phi3 = any(part in header.general.get("name", str, "").lower() for part in ("phi-3", "phi3"))
    vocabulary = Vocabulary(
        ids=ids,
        kinds=kinds,
        scores=None if is_bpe else scores[: len(ids)],
        merges=stated.need("ggml.merges", list[str]) if has_merges else [],
        pre=pre,
        roles=roles,
        ends=ends,
        suppressed=stated.get("ggml.suppress_tokens", list[int], []),
        adds_bos=adds_bos,
        adds_eos=adds_eos,
        space_before=_space_before(stated, pre),
        whole_lines=is_gemma4,
        strip_before=specials & {"<mask>"} if (name or "").startswith("jina-v2-") else set(),
        strip_after=specials - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set(),
        templates=_templates(stated),
    )
    stated.ignore("ggml.merges", *_IDLE)
    stated.check_all_are_read()
    return vocabulary


def _pre_tokenizer(stated: Metadata, model: str, name: str | None) -> PreTokenizer:
    if model not in ("llama", "gpt2", "gemma4"):
        raise stated.refusal("ggml.model", "and only 'llama', 'gpt2' and 'gemma4' are read")
    if model == "llama":
        return _SENTENCEPIECE
    if not name:
        logger.warning("%s names no pre-tokenizer, so it gets llama.cpp's default", stated.file)
    if not (pre := PRE_TOKENIZERS.get(name or "default")):
        raise stated.refusal("ggml.pre", "a pre-tokenizer that Stagecoach does not know")
    return pre


def _tokens(stated: Metadata) -> tuple[dict[str, int], list[int]]:
    listed = stated.need("ggml.tokens", list[str])
    # llama.cpp reads them as C's strings.
    texts = [text.partition("\0")[0] or f"[EMPTY_{token}]" for token, text in enumerate(listed)]
    if len(ids := {text: token for token, text in enumerate(texts)}) < len(texts):
        [(text, count)] = Counter(texts).most_common(1)
        raise ModelError(f"{stated.file} has the token {text!r:.100} {count} times")
    kinds = stated.get("ggml.token_type", list[int], [int(TokenType.NORMAL)] * len(ids))
    if len(kinds) < len(ids):
        raise stated.refusal("ggml.token_type", "which are fewer than its tokens")
    known = set(TokenType)
    return ids, [kind if kind in known else TokenType.UNUSED for kind in kinds[: len(ids)]]


def _roles(stated: Metadata, kinds: list[int], model: str) -> dict[str, int]:
    roles = {"unk": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    if model == "gpt2" and kinds[_FALCONS_END : _FALCONS_END + 1] == [TokenType.CONTROL]:
        roles = dict.fromkeys(("bos", "eos"), _FALCONS_END)  # In most, that id is a comma.
    for role, key in ("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"):
        if (token := stated_id(stated, key, len(kinds))) is not None:
            roles[role] = token
    return {role: token for role, token in roles.items() if token < len(kinds)}


def _space_before(stated: Metadata, pre: PreTokenizer) -> str:
    has_prefix = stated.get("ggml.add_space_prefix", bool, True)
    key = "ggml.metaspace.prepend_scheme"
    if pre is _SENTENCEPIECE:
        stated.ignore(key)
        return "always" if has_prefix else "never"
    stated.expect(key, "never", *["first"] * (not pre.is_bytes))
    return stated.get(key, str, "never")


def _templates(stated: Metadata) -> dict[str, str]:
    names = stated.names_under("chat_template")
    templates = {name: stated.need(f"chat_template.{name}", str) for name in names}
    default = stated.get("chat_template", str)
    return templates | ({"default": default} if default else {})
