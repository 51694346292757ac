"""Which GGUF files make up a model."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from cluster.errors import ModelError

GGUF_INDEX = "gguf_index.json"  # It marks a folder that was made from a GGUF file's metadata.
# In that folder: the same for its mmproj file, and a note of which that is, or of why it has none.
MMPROJ_FOLDER, MMPROJ_NOTE = "mmproj", "mmproj.json"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NOT_OF_A_TITLE = re.compile(r"mmproj|(?<![a-z0-9])((ud-|i1-)?[it]?q\d|b?fp?(16|32)|mxfp4)\w*")
_BEST_TYPES = "bf16", "f16", "f32"  # Most encoders were trained in the first.
_MOST_LISTED = 30


class Candidate(NamedTuple):
    """An mmproj file that may be a model's."""

    name: str
    # The user gave it; it is in a repository of one model; the names in its folder point to the
    # model; or they point nowhere.
    evidence: Literal["given", "published", "likely", "none"]


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> tuple[str, ...]:
    """All the files of a model, given any one of them."""
    if not (match := _PART.search(name)) or not 0 < int(match[1]) <= int(match[2]):
        return (name,)
    numbers = range(1, int(match[2]) + 1)
    return tuple(_PART.sub(f"-{number:05}-of-{match[2]}", name) for number in numbers)


def models_among(names: Collection[str]) -> list[str]:
    """Each model's first file. Vision projectors and importance matrices are GGUF files too."""
    models = (name for name in names if is_gguf(name) and not re.search("mmproj|imatrix", name))
    return sorted({parts_of(name)[0] for name in models})


def quantization_of(name: str) -> str:
    return re.split(r"[-.]", _stem(name))[-1]


def chosen(repository: str, names: Collection[str], wanted: str) -> tuple[str, ...]:
    """`wanted` is how the file's name ends, such as Q4_K_M, or the whole name."""
    models, ending = models_among(names), rf"(^|[-_.]){re.escape(wanted)}$"
    found = [name for name in models if name == parts_of(wanted)[0]]
    found = found or [name for name in models if re.search(ending, _stem(name), re.IGNORECASE)]
    if not models:
        raise ModelError(f"{repository} has no GGUF files: leave out ':{wanted:.100}'")
    if not found:
        offered = ", ".join(sorted(set(map(quantization_of, models)))[:_MOST_LISTED])
        raise ModelError(f"{repository} has no GGUF file for '{wanted:.100}', only for {offered}")
    if found[1:]:
        raise ModelError(
            f"{repository} has several GGUF files for '{wanted}': put one of these names after the "
            f"colon: {', '.join(found[:_MOST_LISTED])}"
        )
    return parts_of(found[0])


def candidates_for(model: str, names: Collection[str], is_on_hub: bool) -> tuple[Candidate, ...]:
    """The mmproj files among `names` that are not named after another model, the best first."""
    own, folders = _title(model), PurePosixPath(model).parents
    others = set(map(_title, models_among(names))) - {own}

    def candidate(name: str) -> Candidate:
        title = _title(name)
        if is_on_hub and (title == own or not others):
            return Candidate(name, "published")
        is_vague = any(re.match("(ggml)?model|$", one) for one in (title, own))
        return Candidate(name, "likely" if title == own or (is_vague and not others) else "none")

    def rank(name: str) -> tuple[object, ...]:
        words, depth = re.split("[-_.]", name.lower()), name.count("/")
        return _title(name) != own, -depth, [kind not in words for kind in _BEST_TYPES], name

    found = [name for name in names if is_gguf(name) and "mmproj" in PurePosixPath(name).name]
    found = [n for n in found if PurePosixPath(n).parent in folders and _title(n) not in others]
    return tuple(map(candidate, sorted(found, key=rank)))


def plain(name: str) -> str:
    """Publishers spell one name with other cases, spaces and hyphens."""
    return re.sub(r"[\W_]", "", name.lower())


def _title(name: str) -> str:
    """What all the files of one model have in common."""
    return plain(_NOT_OF_A_TITLE.sub("", _stem(name).lower()))


def _stem(name: str) -> str:
    return PurePosixPath(_PART.sub("", name)).stem
