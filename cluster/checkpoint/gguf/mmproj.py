"""Find which mmproj file is a model's own, and describe the two as one multimodal model.

An encoder of the right shape may still be another model's, and would give wrong answers with no
error. So the files' names, or the names within them, must also show that they belong together.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig

from cluster.checkpoint.gguf import mapping
from cluster.checkpoint.gguf.candidates import Candidate, plain
from cluster.checkpoint.gguf.encoder import Encoder
from cluster.checkpoint.gguf.header import Header, Part
from cluster.checkpoint.gguf.projectors import PROJECTORS, Projector
from cluster.checkpoint.gguf.vocabulary import SPECIAL_KINDS, Vocabulary
from cluster.errors import ModelError, one_line

Candidates = Iterable[tuple[Candidate, Mapping[str, Part]]]
_OF_THE_TEXT = re.compile(r"\b(language_model|text_model|lm_head)\.")
_IDLE = "has_text_encoder", "has_vision_encoder", "has_audio_encoder", "has_llava_projector"
# These change nothing where a record does not read them.
_NEUTRAL: dict[str, tuple[object, ...]] = {"use_gelu": (True,), "use_silu": (False,)}
_MOST_REASONS = 3


class Pairing(NamedTuple):
    file: str
    projector: str
    config: PreTrainedConfig  # The whole model's.
    parameters: dict[str, mapping.Parameter]  # The encoder's.
    processors: dict[str, Mapping[str, object]]  # Their configs, by the name of each one's file.


def paired(
    model: Header, text: PreTrainedConfig, vocabulary: Vocabulary, candidates: Candidates
) -> Pairing | str:
    """The first that is the model's, or else why it takes no images."""
    reasons = []
    for candidate, parts in candidates:
        try:
            header = Header(parts, is_model=False)
            pairing = _pairing(header, text, vocabulary)
            _check_names(candidate, header, model)
            return pairing
        except Exception as error:  # Transformers raises any kind for settings that do not fit.
            reason = str(error)
            if not isinstance(error, ModelError):
                reason = f"{candidate.name} cannot be read: {one_line(error)}"
            if candidate.evidence == "given":
                raise ModelError(reason) from error
            reasons.append(reason)
    return "; ".join(reasons[:_MOST_REASONS]) or "no mmproj file is beside it, or given by --mmproj"


def _check_names(candidate: Candidate, header: Header, model: Header) -> None:
    if candidate.evidence in ("given", "published"):
        return
    own, wanted = (one.general.get("name", str, "") for one in (header, model))
    if own and wanted and plain(own) != plain(wanted):
        doubt = f"is of {own!r:.100} and not of {wanted!r:.100}"
    elif not (own and wanted) and candidate.evidence == "none":
        doubt = "may be another model's"
    else:
        return
    raise ModelError(f"{header.name} {doubt} (to use it all the same, give it as --mmproj)")


def _pairing(header: Header, text: PreTrainedConfig, vocabulary: Vocabulary) -> Pairing:
    projector, file = _projector_of(header), Encoder(header)
    header.check_types()
    if misfit := _misfit(projector, file, text):
        raise ModelError(f"{header.name} is another model's: {misfit}")
    tokens = _tokens(projector, vocabulary, header.name)
    config = AutoConfig.for_model(
        projector.model_types[text.model_type],
        text_config=copy.deepcopy(text),
        vision_config=dict(projector.vision(file)),
        **projector.whole(file),
    )
    config.image_token_id = tokens["image_token_id"]
    colours = {"do_normalize": True, "image_mean": file.mean, "image_std": file.deviation}
    processors: dict[str, Mapping[str, object]] = {
        "preprocessor_config.json": {**projector.pixels(file), **colours},
        "processor_config.json": {**projector.prompt(file), "gguf_tokens": tokens},
    }
    stated = file.stated
    stated.ignore(*_IDLE, "projector_type", "vision.projector_type")
    stated.ignore(*(f"audio.{key}" for key in stated.names_under("audio")))
    stated.check_all_are_read(_NEUTRAL)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(config))
    wanted = {n: one for n, one in mapping.wanted_by(model).items() if not _OF_THE_TEXT.search(n)}
    try:
        found = mapping.parameters(projector.record(config.model_type), wanted, file.tensors)
    except ModelError as error:
        raise ModelError(f"{header.name} cannot be served: {error}") from error
    return Pairing(header.name, projector.name, config, found, processors)


def _projector_of(header: Header) -> Projector:
    stated = header.under("clip")
    if not stated.get("has_vision_encoder", bool):
        raise ModelError(f"{header.name} has no vision encoder")
    name = stated.get("projector_type", str) or stated.get("vision.projector_type", str)
    for projector in PROJECTORS:
        if projector.name == name:
            return projector
    raise ModelError(
        f"{header.name} has a projector of type {name!r:.100}, and only these are read: "
        + ", ".join(projector.name for projector in PROJECTORS)
    )


def _misfit(projector: Projector, file: Encoder, text: PreTrainedConfig) -> str | None:
    if text.model_type not in projector.model_types:
        return f"a {projector.name} projector is not read with a model of type {text.model_type}"
    if file.output_width != text.hidden_size:
        return f"its features have {file.output_width} values, and not {text.hidden_size}"
    if len(file.deepstack) != (layers := getattr(text, "deepstack_layers", 0)):
        return f"it adds features to {len(file.deepstack)} layers, and not to {layers}"
    return None


def _tokens(projector: Projector, vocabulary: Vocabulary, name: str) -> dict[str, object]:
    """As a processor asks its tokenizer for them."""
    ids, found = vocabulary.ids, dict[str, object]()
    for role, texts in projector.tokens.items():
        known = [t for t in texts.split() if t in ids and vocabulary.kinds[ids[t]] in SPECIAL_KINDS]
        if not known:
            raise ModelError(f"{name} is another model's: this one has no token {texts.split()[0]}")
        found |= {f"{role}_token": known[0], f"{role}_token_id": ids[known[0]]}
    return found
