"""From a pattern to plain ones, all of which a text must match."""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import takewhile

from serving.core.grammar.patterns import characters
from serving.core.grammar.patterns.automaton import Automaton, automaton_of
from serving.core.grammar.patterns.syntax import (
    END,
    START,
    Characters,
    Either,
    LookAhead,
    LookBehind,
    Node,
    Repeat,
    Series,
    Unenforceable,
    parse,
    parts_of,
)
from serving.core.threads import checkpoint

MOST_LENGTH = 2000  # Of a pattern that needs rewriting.
_MOST_WRITTEN, _MOST_CONDITIONS = 1 << 16, 32
_ESCAPE_OR_CLASS = re.compile(r"\\.|(\[(?:\\.|[^\[\]\\])++\])", re.DOTALL)
_CONTROLS = characters.span(0, 0x1F) & ~characters.NEWLINE
_BEFORE, _AFTER = -1, -2  # States before an automaton's first, and after its accepting ones.


@lru_cache(maxsize=128)
def plain_patterns(pattern: str, as_one: bool = False) -> tuple[str, ...]:
    """It raises `Unenforceable` if that cannot be done within the limits."""
    if len(pattern) > MOST_LENGTH:
        raise Unenforceable(f"it has more than {MOST_LENGTH} characters")
    plain = list[str]()
    for node in [parse(pattern)] if as_one else _conditions(parse(pattern)):
        plain.append(_as_it_is(node) or _through_automaton(automaton_of(node)))
        if len(plain) > _MOST_CONDITIONS or sum(map(len, plain)) > _MOST_WRITTEN:
            raise Unenforceable
    return tuple(map(with_quotes_kept_out, plain))


def with_quotes_kept_out(pattern: str) -> str:
    """Where a class has every control character, as `[^"]` has, llguidance allows every escape.

    That lets in a quote and a backslash, so such a class loses NUL.
    """

    def mended(found: re.Match[str]) -> str:
        checkpoint()
        with contextlib.suppress(Unenforceable):
            match parts_of(parse(found[1] or "")):
                case (Characters(members),) if members & _CONTROLS == _CONTROLS:
                    if characters.QUOTING & ~members:
                        return characters.written(members & ~1)
        return found[0]

    return _ESCAPE_OR_CLASS.sub(mended, pattern)


def _conditions(node: Node) -> Iterator[Node]:
    """Parts that can stand alone do, since one automaton for all would be their product."""
    parts = parts_of(node)
    if parts[2:] and parts[-1] == END and isinstance(parts[-2], LookBehind):
        yield Series(parts[-2:])
        parts = (*parts[:-2], END)
    leading = list(takewhile(lambda part: part == START or isinstance(part, LookAhead), parts))
    if START not in leading:
        yield Series(parts)
        return
    match rest := parts[len(leading) :]:
        case (Repeat(body, least, most), end) if end == END and _is_checked_character(body):
            yield Series((START, Repeat(Characters(characters.ALL), least, most), END))
            rest = Repeat(body, 0, None), END
    yield Series((START, *rest))
    for look in leading:
        if isinstance(look, LookAhead) and look.is_negative:
            yield from (Series((START, LookAhead(one, True))) for one in _searches(look.body))
        elif isinstance(look, LookAhead):
            yield from _conditions(Series((START, *parts_of(look.body))))


def _is_checked_character(node: Node) -> bool:
    """As in `((?!ab).){1,99}`."""
    *looks, last = parts_of(node) or [None]
    return isinstance(last, Characters) and {type(look) for look in looks} == {LookAhead}


def _searches(node: Node) -> list[Node]:
    """`.*(a|b)` as `.*a` and `.*b`. A text that has neither is far shorter to say in two parts."""
    match parts_of(node):
        case (Repeat(most=None) as skip, Either(branches), *rest):
            return [Series((skip, branch, *rest)) for branch in branches]
        case (Either(branches),) if any(map(_begins_with_skip, branches)):
            return list(branches)
    return [node]


def _begins_with_skip(node: Node) -> bool:
    return any(isinstance(part, Repeat) and part.most is None for part in parts_of(node)[:1])


def without_anchors(node: Node) -> tuple[bool, Node, bool]:
    """Whether it begins with `^`, its middle, and whether it ends with `$`."""
    parts = parts_of(node)
    begins, ends = parts[:1] == (START,), parts[-1:] == (END,)
    return begins, Series(parts[begins : len(parts) - ends]), ends


def written(node: Node, atom: Callable[[int], str] = characters.written) -> str:
    """It raises `Unenforceable` at an anchor or a look-around."""
    match node:
        case Characters(members):
            checkpoint()
            return atom(members)
        case Series(parts):
            return "".join(written(part, atom) for part in parts)
        case Either(branches):
            return f"(?:{'|'.join(written(branch, atom) for branch in branches)})"
        case Repeat(body, least, most):
            return f"(?:{written(body, atom)}){{{least},{'' if most is None else most}}}"
    raise Unenforceable


def _as_it_is(node: Node) -> str | None:
    begins, inner, ends = without_anchors(node)
    try:
        return f"{'^' * begins}(?:{written(inner)}){'$' * ends}"
    except Unenforceable:
        return None


def _through_automaton(automaton: Automaton) -> str:
    """Take out its states one by one, and write on each new edge the paths that it replaces."""
    classes, moves, accepts = automaton
    live = {state for state, row in enumerate(moves) if accepts[state] or set(row) != {state}}
    if not live:
        return f"^{characters.written(0)}$"
    outs: dict[int, dict[int, str]] = {state: {} for state in (_BEFORE, *live)}
    ins: dict[int, dict[int, str]] = {state: {} for state in (_AFTER, *live)}
    atom = lru_cache(None)(lambda own: characters.written(sum(classes[n] for n in own)))

    def link(source: int, target: int, text: str) -> None:
        text = f"(?:{outs[source][target]}|{text})" if target in outs[source] else text
        if len(text) > _MOST_WRITTEN:
            raise Unenforceable
        outs[source][target] = ins[target][source] = text

    def weight(state: int) -> int:
        """About how much text its new edges would have."""
        before, after = ([t for s, t in e[state].items() if s != state] for e in (ins, outs))
        loop = len(outs[state].get(state, "")) * len(before) * len(after)
        return sum(map(len, before)) * len(after) + sum(map(len, after)) * len(before) + loop

    link(_BEFORE, 0, "")
    for state in sorted(live):
        for target in live & set(row := moves[state]):
            link(state, target, atom(tuple(n for n, to in enumerate(row) if to == target)))
        if accepts[state]:
            link(state, _AFTER, "")
    weights = {state: weight(state) for state in sorted(live)}
    while weights:
        checkpoint()
        if weights.pop(state := min(weights, key=weights.__getitem__)) > _MOST_WRITTEN:
            raise Unenforceable
        loop = f"(?:{outs[state].pop(state)})*" if ins[state].pop(state, None) else ""
        for source, head in ins[state].items():
            del outs[source][state]
            for target, tail in outs[state].items():
                link(source, target, head + loop + tail)
        for target in outs[state]:
            del ins[target][state]
        for neighbour in (ins.pop(state).keys() | outs.pop(state).keys()) & weights.keys():
            weights[neighbour] = weight(neighbour)
    return f"^(?:{outs[_BEFORE][_AFTER]})$"
