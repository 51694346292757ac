"""Which mmproj files may be a model's, judged by their names alone."""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from cluster.checkpoint import hub
from cluster.checkpoint.gguf.names import is_gguf, models_among, stem_of
from cluster.errors import ModelError

logger = logging.getLogger(__name__)

_NOT_OF_A_TITLE = re.compile(r"mmproj|(?<![a-z0-9])((ud-|i1-)?[it]?q\d|b?fp?(16|32)|mxfp4)\w*")
_BEST_TYPES = "bf16", "f16", "f32"  # Most encoders were trained in the first.


class Candidate(NamedTuple):
    """An mmproj file that may be a model's."""

    name: str
    # The user gave it; it is in a repository of one model; the names in its folder point to the
    # model; or they point nowhere.
    evidence: Literal["given", "published", "likely", "none"]


class Place(NamedTuple):
    """A model's folder or repository. The first three are as in `ModelSource`."""

    name: str
    commit: str | None
    root: Path
    files: Collection[str]

    def given(self, mmproj: str) -> Candidate:
        """A file in another folder goes by its whole path."""
        if self.commit:
            if mmproj not in self.files:
                offered = ", ".join(name for name in self.files if "mmproj" in name) or "none"
                raise ModelError(
                    f"{self.name} has no {mmproj:.200}. Its mmproj files: {offered:.999}"
                )
            return Candidate(mmproj, "given")
        places = Path(os.path.expanduser(mmproj)).absolute(), self.root / mmproj
        if not (path := next(filter(os.path.isfile, places), None)):
            raise ModelError(f"there is no file {mmproj:.200} (for no mmproj, give --max-images 0)")
        return Candidate(path.name if path.parent.samefile(self.root) else str(path), "given")

    def beside(self, model: str) -> tuple[Candidate, ...]:
        """Only those that can be read."""
        found = candidates_for(model, self.files, bool(self.commit))
        at_hand = tuple(one for one in found if os.path.isfile(self.root / one.name))
        if not self.commit or at_hand == found:
            return at_hand
        if hub.offers(self.name, self.commit, found[0].name):
            return found
        if not at_hand:
            logger.warning("The Hub does not give %s, so only text is served", found[0].name)
        return at_hand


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
    return plain(_NOT_OF_A_TITLE.sub("", stem_of(name).lower()))
