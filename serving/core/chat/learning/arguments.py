"""The notation of arguments that are not JSON."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from serving.core.chat.formats import Literals, Spelling, Tagged
from serving.core.chat.layout import KEY
from serving.core.chat.learning.affixes import common_end, common_start
from serving.core.chat.learning.probe import KEYS, NAMES, TEXTS
from serving.core.chat.writer import as_json

# What the template writes of one call with these arguments.
Show = Callable[[dict[str, Any]], str]

_NUMBER = 7357
_SAMPLES = {
    "number": _NUMBER,
    "boolean": True,
    "null": None,
    "array": [_NUMBER],
    "object": {KEYS[1]: _NUMBER},
}
_AWKWARD = f'{TEXTS[0]}<&"\n{TEXTS[0]}'


class Notation(NamedTuple):
    syntax: Tagged | Literals
    # All that it writes for two text arguments, from the first tag or bracket to the last.
    written: str


def notations(show: Show) -> Iterator[Notation]:
    """Those that fit a call with two texts. Reading a harder call back tells which is right."""
    shown = show(dict(zip(KEYS, TEXTS, strict=True)))
    labels = NAMES[0], KEYS[0], TEXTS[0], KEYS[1], TEXTS[1]
    if not all(label in shown for label in labels):
        return
    start, _, rest = shown.partition(KEYS[0])
    assign, _, rest = rest.partition(TEXTS[0])
    between, _, rest = rest.partition(KEYS[1])
    end = rest.partition(TEXTS[1])[2]
    named, start = start.count(NAMES[0]), start.rpartition(NAMES[0])[2]
    # What a call with no arguments also has belongs to the call. Text that may be either the end
    # of its head or the start of its tail is tried as each.
    empty = show({}).split(NAMES[0], named)[-1]
    head, tail = common_start(start, empty).rstrip(), common_end(end, empty).lstrip()
    short_head = empty.removesuffix(tail).rstrip()
    short_tail = common_end(end, empty.removeprefix(head)).lstrip()
    for own_head, own_tail in dict.fromkeys([(head, short_tail), (short_head, tail)]):
        own_start, own_end = start.removeprefix(own_head), end.removesuffix(own_tail)
        opening = common_end(between, own_start).lstrip()
        after = common_start(between.removesuffix(opening), own_end.replace(KEYS[1], KEYS[0]))
        comma = between.removeprefix(after).removesuffix(opening)
        text = Spelling(opening + KEY + assign.replace(KEYS[0], KEY), after.replace(KEYS[0], KEY))
        pairs = zip(KEYS, TEXTS, strict=True)
        written = comma.join((text.before + v + text.after).replace(KEY, k) for k, v in pairs)
        yield from _literals(show, start, assign, after, comma, written)
        yield Notation(_tagged(show, shown, text, comma), written)


def _literals(
    show: Show, start: str, assign: str, quote: str, comma: str, written: str
) -> Iterator[Notation]:
    brackets = {"(": "()", "{": "{}"}.get(start[-1:])
    assign = assign.removesuffix(quote)
    if not (brackets and quote and comma.strip() == "," and assign.strip() in (":", "=")):
        return

    def of(value: Any) -> str:
        shown = show({KEYS[0]: value, "zqz": _NUMBER}).partition(KEYS[0] + assign)[2]
        return shown.partition(f"{comma}zqz")[0]

    constants = of(True), of(False), of(None) if of(None) in ("null", "None") else "null"
    nests_json = not of(_SAMPLES["object"]).startswith("{" + KEYS[1])
    is_raw = _AWKWARD in of(_AWKWARD)
    syntax = Literals(brackets, assign, comma, quote, constants, is_raw, nests_json)
    yield Notation(syntax, written.join(brackets))


def _tagged(show: Show, shown: str, text: Spelling, comma: str) -> Tagged:
    """Compares a call whose first argument is a text with one where it is of each other type."""
    own = (text.before + TEXTS[0] + text.after).replace(KEY, KEYS[0])
    start, _, end = shown.partition(own)

    def written(value: Any) -> str:
        other = show({KEYS[0]: value, KEYS[1]: TEXTS[1]})
        return other.removeprefix(start).removesuffix(end).replace(KEYS[0], KEY, 1)

    def spelling(value: Any, *forms: str) -> Spelling | None:
        for form in forms:
            before, found, after = written(value).rpartition(form)
            if found:
                return Spelling(before, after.replace(KEYS[0], KEY))
        return None

    if as_json(_AWKWARD) in written(_AWKWARD):
        plain = spelling(_NUMBER, str(_NUMBER)) or text
        return Tagged((plain,), comma, is_json=True)
    types: dict[Spelling, set[str]] = {text: {"string"}}
    for kind, value in _SAMPLES.items():
        types.setdefault(spelling(value, as_json(value), repr(value)) or text, set()).add(kind)
    types.setdefault(spelling(_AWKWARD, _AWKWARD) or text, set()).add("string")  # As CDATA is.
    spellings = tuple(one._replace(types=frozenset(kinds)) for one, kinds in types.items())
    nested = written(_SAMPLES["array"]).removeprefix(text.before).partition(str(_NUMBER))[0]
    left, _, right = text.before.partition(KEY)
    is_nested = left and nested.startswith(left) and nested.endswith(right)
    return Tagged(spellings, comma, item=nested[len(left) : -len(right)] if is_nested else "")
