"""Which GGUF files make up a model."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from cluster.errors import ModelError

GGUF_INDEX = "gguf_index.json"  # It marks a folder that was made from a GGUF file's metadata.
# In that folder: the same for its mmproj file, and a note of which that is, or of why it has none.
MMPROJ_FOLDER, MMPROJ_NOTE = "mmproj", "mmproj.json"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Vision projectors, importance matrices and drafts are GGUF files too.
_NO_MODEL = re.compile(r"(mmproj|imatrix)[^/]*$|(^|/)(mtp|dflash|dspark|eagle3)-[^/]*$")
_MOST_LISTED = 30


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> tuple[str, ...]:
    """All the files of a model, given any one of them."""
    if not (match := _PART.search(name)) or not 0 < int(match[1]) <= int(match[2]):
        return (name,)
    numbers = range(1, int(match[2]) + 1)
    return tuple(_PART.sub(f"-{number:05}-of-{match[2]}", name) for number in numbers)


def models_among(names: Collection[str]) -> list[str]:
    """Each model's first file."""
    models = (name for name in names if is_gguf(name) and not _NO_MODEL.search(name))
    return sorted({parts_of(name)[0] for name in models})


def quantization_of(name: str) -> str:
    return re.split(r"[-.]", stem_of(name))[-1]


def chosen(repository: str, names: Collection[str], wanted: str) -> tuple[str, ...]:
    """`wanted` is how the file's name ends, such as Q4_K_M, or the whole name."""
    if is_gguf(wanted) and parts_of(wanted)[0] in names:
        return parts_of(wanted)
    models, ending = models_among(names), rf"(^|[-_.]){re.escape(wanted)}$"
    found = [name for name in models if re.search(ending, stem_of(name), re.IGNORECASE)]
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


def stem_of(name: str) -> str:
    return PurePosixPath(_PART.sub("", name)).stem
