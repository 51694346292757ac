"""Write a GGUF file's vocabulary as a tokenizer's files, which `GgufTokenizer` opens."""

import json
from collections.abc import Iterator
from pathlib import Path

import msgspec
from gguf import TokenType
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as cutters

from cluster.checkpoint.gguf.tokenizer import PIECES_FILE, RULES_FILE, SPACE, Rules
from cluster.checkpoint.gguf.vocabulary import SPECIAL_KINDS, Vocabulary

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_LONGEST_MERGED = 256  # Characters. It bounds the work of finding SentencePiece's merges.


def write_tokenizer(vocabulary: Vocabulary, folder: Path) -> None:
    texts, roles = list(vocabulary.ids), vocabulary.roles
    _backend(vocabulary, texts).save(str(folder / "tokenizer.json"), pretty=False)
    config: dict[str, object] = {f"{role}_token": texts[token] for role, token in roles.items()}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config |= {"add_bos_token": vocabulary.adds_bos, "add_eos_token": vocabulary.adds_eos}
    if templates := vocabulary.templates:
        named = [{"name": name, "template": source} for name, source in templates.items()]
        config["chat_template"] = templates["default"] if set(templates) == {"default"} else named
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    rules = Rules(
        kinds=vocabulary.kinds,
        first=[roles["bos"]] if vocabulary.adds_bos else [],
        last=[roles["eos"]] if vocabulary.adds_eos else [],
        is_bytes=vocabulary.pre.is_bytes,
        is_sentencepiece=vocabulary.scores is not None,
        space_before=vocabulary.space_before,
        whole_lines=vocabulary.whole_lines,
        strip_before=sorted(vocabulary.strip_before),
        strip_after=sorted(vocabulary.strip_after),
    )
    (folder / RULES_FILE).write_bytes(msgspec.json.encode(rules))
    if vocabulary.scores is not None:
        (folder / PIECES_FILE).write_bytes(_sentencepiece(texts, vocabulary.scores))


def _backend(vocabulary: Vocabulary, texts: list[str]) -> Tokenizer:
    ids, pre = vocabulary.ids, vocabulary.pre
    merges = list(dict.fromkeys(_merges(vocabulary)))  # The first of two equal ones counts.
    backend = Tokenizer(
        models.BPE(ids, merges, ignore_merges=pre.ignores_merges, byte_fallback=not pre.is_bytes)
    )
    steps: list[cutters.PreTokenizer] = [cutters.Split(Regex(p), "isolated") for p in pre.patterns]
    if pre.is_bytes:
        steps.append(cutters.ByteLevel(add_prefix_space=False, use_regex=False))
        # A byte that has no token is lost, but its neighbours must not merge across it.
        steps += [cutters.Split(b, "removed") for b in _letters_without_tokens(vocabulary)]
        backend.decoder = decoders.ByteLevel()
    else:
        prefix = [normalizers.Prepend(SPACE)] * (vocabulary.space_before == "always")
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        spaces = decoders.Replace(SPACE, " ")
        backend.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse()])
    backend.pre_tokenizer = cutters.Sequence(steps)
    # An unused token has no text, so a grammar must never take it for its name.
    backend.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind != TokenType.USER_DEFINED)
            for text, kind in zip(texts, vocabulary.kinds, strict=True)
            if kind in (*SPECIAL_KINDS, TokenType.UNUSED)
        ]
    )
    return backend


def _letters_without_tokens(vocabulary: Vocabulary) -> list[Regex]:
    missing = sorted(set(cutters.ByteLevel.alphabet()) - vocabulary.ids.keys())
    return [Regex("|".join(rf"\x{{{ord(letter):x}}}" for letter in missing))] if missing else []


def _merges(vocabulary: Vocabulary) -> Iterator[tuple[str, str]]:
    ids, scores = vocabulary.ids, vocabulary.scores
    if scores is None:
        cuts = ((merge, merge.find(" ", 1)) for merge in vocabulary.merges)
        pairs = ((merge[:at], merge[at + 1 :]) for merge, at in cuts if at > 0)
    else:
        # Only grammars use these. They cannot say, as SentencePiece does, that two merges tie.
        ranked = sorted(ids, key=lambda text: (-scores[ids[text]], -len(text)))
        short = (text for text in ranked if len(text) <= _LONGEST_MERGED)
        pairs = ((text[:at], text[at:]) for text in short for at in range(len(text) - 1, 0, -1))
    return (
        (left, right)
        for left, right in pairs
        if left in ids and right in ids and left + right in ids
    )


def _sentencepiece(texts: list[str], scores: list[float]) -> bytes:
    """llama.cpp merges into any token, whatever its type. The unknown one is added at the end."""
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    model.trainer_spec.model_type = "BPE"
    model.trainer_spec.byte_fallback = has_bytes = _BYTE_TOKENS.issubset(texts)
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    for text, score in zip(texts, scores, strict=True):
        kind = "BYTE" if has_bytes and text in _BYTE_TOKENS else "NORMAL"
        model.pieces.add(piece=text, score=score, type=kind)
    model.pieces.add(piece="<no such token>", type="UNKNOWN")
    return model.SerializeToString()
