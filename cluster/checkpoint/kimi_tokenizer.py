"""Kimi's tokenizer, from its `tiktoken.model`. None of the code in its folder is run.

That file has only the tokens. How text is cut before they merge is in the model's code, so it is
known here by the name of its class.
"""

import ast
import base64
import json
from collections.abc import Mapping
from pathlib import Path

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

RANKS_FILE = "tiktoken.model"
CLASSES = "tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer"
_RESERVED = 256  # Ids after the last rank, for special tokens.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: Path) -> dict[bytes, int]:
        """The `tiktoken` package would keep a copy by the file's path, and read that ever after."""
        lines = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        has_bytes = all(bytes([byte]) in ranks for byte in range(256))
        if not has_bytes or sorted(ranks.values()) != list(range(len(ranks))):
            raise ValueError("some of its tokens are missing")
        return ranks


class KimiTokenizer(PreTrainedTokenizerFast):
    @classmethod
    def open(cls, folder: Path, named: Mapping[int, AddedToken]) -> "KimiTokenizer":
        """`named` has the special tokens that `tokenizer_config.json` lists."""
        for module in CLASSES:
            _check_pattern(folder / f"{module.partition('.')[0]}.py")
        backend = _Converter(folder / RANKS_FILE, PATTERN).converted()
        size = backend.get_vocab_size()
        if named and not size == min(named) <= max(named) < size + 2 * _RESERVED:
            raise ValueError(f"its {size} tokens do not end where the special ones begin")
        for token in range(size, max(size + _RESERVED, max(named, default=0) + 1)):
            reserved = AddedToken(f"<|reserved_token_{token}|>", special=True)
            one = named.get(token, reserved)
            backend.add_tokens([AddedToken(one.content, normalized=False, special=one.special)])
        return cls.from_pretrained(folder, tokenizer_object=backend, trust_remote_code=False)

    @classmethod
    def convert_to_native_format(cls, **options: object) -> dict[str, object]:
        """Transformers would read the ranks again, with Llama 3's pattern."""
        return options

    def apply_chat_template(self, *arguments: object, **options: object) -> str:
        """Kimi's class sorts the keys of the tools."""
        options["tools"] = json.loads(json.dumps(options.get("tools"), sort_keys=True))
        return super().apply_chat_template(*arguments, **options)


def _check_pattern(code: Path) -> None:
    """A later model may keep the class's name and cut its text otherwise."""
    for node in ast.walk(ast.parse(code.read_bytes())) if code.is_file() else ():
        match node:
            case ast.Assign([ast.Name("pat_str")], ast.Call(args=[ast.List() as listed])):
                stated = "|".join(ast.literal_eval(listed))
            case ast.Assign([ast.Name("pat_str")], ast.Constant(str(stated))):
                pass
            case _:
                continue
        if stated != PATTERN:
            raise ValueError(f"the pat_str of {code.name} is not the one that Stagecoach knows")
