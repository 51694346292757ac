"""All that decides a run's answers. Each row records it, so that no file mixes two kinds."""

from collections.abc import Mapping

from cluster.checkpoint.identity import Identity
from cluster.config import Settings
from cluster.config.parts import ModelSettings
from cluster.disk import digests

# The digests of the weights and of each small file, and the flags that were given.
Conditions = Mapping[str, str]

WEIGHTS = "weights"
_TEMPLATE, _MMPROJ = "--chat-template", "mmproj file"
_DIGITS = 16
# Every other setting of the model counts, so a new one does unless it is put here. A draft changes
# no token, and the last three are in a row's `precision`.
_UNRECORDED = {
    "model", "revision", "served_model_name", "draft", "chat_template", "mmproj", "dtype",
    "quantize", "activations",
}  # fmt: skip


def conditions_of(
    identity: Identity, chat_template: str | None, settings: Settings
) -> dict[str, str]:
    found = {WEIGHTS: identity.own_weights_digest[:_DIGITS]}
    if identity.mmproj:
        found[_MMPROJ] = identity.mmproj_digest[:_DIGITS]
    if not identity.gguf:  # Its small files are ours, made from what the weights' digest covers.
        found |= {name: content.digest[:_DIGITS] for name, content in identity.small.items()}
    if chat_template:
        found[_TEMPLATE] = digests.of_values(chat_template)[:_DIGITS]
    of_model = [(settings.model, n) for n in ModelSettings.model_fields if n not in _UNRECORDED]
    for part, name in *of_model, (settings.cache, "kv_dtype"), (settings.cluster, "device"):
        if (value := getattr(part, name)) != type(part).model_fields[name].default:
            found["--" + name.replace("_", "-")] = str(value)
    return found


def differences(then: Conditions, now: Conditions) -> list[str]:
    """What the earlier rows were made with, in words."""
    names = {name for name, _ in then.items() ^ now.items()}
    if WEIGHTS not in now:  # Some are only on other nodes, which have yet to be asked.
        names.discard(WEIGHTS)
    if _MMPROJ not in then:  # It changes no answer to a text.
        names.discard(_MMPROJ)
    return [_in_words(name, then.get(name), now.get(name)) for name in sorted(names)]


def _in_words(name: str, then: str | None, now: str | None) -> str:
    if name == WEIGHTS:
        return "other weights"
    if name.startswith("--") and name != _TEMPLATE:
        return f"{name:.80} {then or 'at its default':.80} (this run: {now or 'its default'})"
    if then and now:
        return f"another {name}"
    return f"a {name:.80} (this run has none)" if then else f"no {name} (this run has one)"
