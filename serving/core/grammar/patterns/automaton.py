"""The smallest deterministic automaton of the texts in which a pattern finds a match."""

from typing import NamedTuple

from serving.core.grammar.patterns.characters import ALL
from serving.core.grammar.patterns.syntax import (
    Characters,
    Either,
    LookAhead,
    LookBehind,
    Node,
    Repeat,
    Series,
    Unenforceable,
)
from serving.core.threads import checkpoint

_MOST_STATES, _MOST_CLASSES, _MOST_PLACES, _MOST_WORK = 400, 128, 4000, 300_000
_MATCHED = 0  # A place, after which any text may follow.

# A state is a set of ways to go on. A way is a place in the pattern, with the look-aheads that it
# has passed and that the text has yet to decide: whether each is negative, and its own state.
_Looks = frozenset[tuple[bool, "_State"]]
_State = frozenset[tuple[int, _Looks]]
_NO_LOOKS: _Looks = frozenset()
_SURE: _State = frozenset([(_MATCHED, _NO_LOOKS)])


class Automaton(NamedTuple):
    """It starts in state 0."""

    classes: list[int]  # Sets of characters that the pattern does not tell apart.
    moves: list[list[int]]  # By state and class.
    accepts: list[bool]


def automaton_of(node: Node) -> Automaton:
    graph = _Graph()
    entry = graph.add(Series((Repeat(Characters(ALL), 0, None), node)), _MATCHED)
    classes, states = graph.classes(), [graph.reached(entry, frozenset())]
    numbers, moves = {states[0]: 0}, list[list[int]]()
    for state in states:  # It grows meanwhile.
        checkpoint()
        moves.append([])
        for members in classes:
            if (following := graph.after(state, members.bit_length() - 1)) not in numbers:
                numbers[following] = len(states)
                states.append(following)
            moves[-1].append(numbers[following])
        if len(states) > _MOST_STATES:
            raise Unenforceable
    return _smallest(Automaton(classes, moves, list(map(_accepts, states))))


class _Place(NamedTuple):
    """It reads a character, checks something, or only forks."""

    onward: list[int]
    reads: int | None = None  # An index in `_Graph._sets`.
    ahead: tuple[bool, int] | None = None  # Whether it is negative, and its first place.
    behind: tuple[bool, int] | None = None  # Whether it is negative, and an index as in `reads`.


class _Graph:
    def __init__(self) -> None:
        self._places, self._sets, self._work = [_Place([])], dict[int, int](), 0
        self._having: dict[int, set[int]] = {}  # By a character of each class, the sets with it.
        self._after: dict[tuple[_State, int], _State] = {}
        self._reached: dict[tuple[int, frozenset[int]], _State] = {}
        self._behind = frozenset[int]()  # The sets that look-behinds ask about.

    def add(self, node: Node, onward: int) -> int:
        """The place from which `node` leads to `onward`."""
        self._spend(1)
        match node:
            case Characters(members):
                return self._new(_Place([onward], self._sets.setdefault(members, len(self._sets))))
            case LookBehind(members, is_negative):
                self._behind |= {index := self._sets.setdefault(members, len(self._sets))}
                return self._new(_Place([onward], behind=(is_negative, index)))
            case LookAhead(body, is_negative):
                return self._new(_Place([onward], ahead=(is_negative, self.add(body, _MATCHED))))
            case Either(branches):
                return self._new(_Place([self.add(branch, onward) for branch in branches]))
            case Series(parts):
                for part in reversed(parts):
                    onward = self.add(part, onward)
                return onward
            case Repeat(body, least, most):
                entry = self._new(_Place([onward]))
                if most is None:
                    self._places[entry].onward.append(self.add(body, entry))
                for _ in range(least, most or 0):
                    entry = self._new(_Place([self.add(body, entry), onward]))
                for _ in range(least):
                    entry = self.add(body, entry)
                return entry

    def classes(self) -> list[int]:
        classes = [ALL]
        for members in self._sets:
            checkpoint()
            halves = ((inside := one & members, one ^ inside) for one in classes)
            if len(classes := [half for pair in halves for half in pair if half]) > _MOST_CLASSES:
                raise Unenforceable
        for one in classes:
            self._having[one.bit_length() - 1] = {n for s, n in self._sets.items() if s & one}
        return classes

    def reached(self, entry: int, last: frozenset[int]) -> _State:
        """Without reading a character. `last` are the sets of `_behind` that had the last one."""
        if (entry, last) in self._reached:
            return self._reached[entry, last]
        seen, unseen, ways = set(), [(entry, _NO_LOOKS)], set()
        while unseen:
            self._spend(1)
            if (way := unseen.pop()) in seen:
                continue
            seen.add(way)
            place, looks = self._places[way[0]], way[1]
            if way[0] == _MATCHED or place.reads is not None:
                ways.add(way)
            elif not place.behind or place.behind[0] != (place.behind[1] in last):
                if place.ahead:
                    looks |= {(place.ahead[0], self.reached(place.ahead[1], last))}
                unseen += [(onward, looks) for onward in place.onward]
        return self._reached.setdefault((entry, last), _decided(ways))

    def after(self, state: _State, character: int) -> _State:
        if (state, character) in self._after:
            return self._after[state, character]
        ways, last = set(), self._behind & self._having[character]
        for index, looks in state:
            self._spend(1 + len(looks))
            if index == _MATCHED:
                following = _SURE
            elif (place := self._places[index]).reads in self._having[character]:
                self._spend(len(following := self.reached(place.onward[0], last)))
            else:
                continue
            moved = {(is_negative, self.after(own, character)) for is_negative, own in looks}
            ways |= {(onward, more | moved) for onward, more in following}
        return self._after.setdefault((state, character), _decided(ways))

    def _new(self, place: _Place) -> int:
        if len(self._places) == _MOST_PLACES:
            raise Unenforceable
        self._places.append(place)
        return len(self._places) - 1

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise Unenforceable


_FAILED = {(True, _SURE), (False, frozenset())}
_PASSED = {(False, _SURE), (True, frozenset())}


def _decided(ways: set[tuple[int, _Looks]]) -> _State:
    """Without the ways whose look-aheads have failed, and the look-aheads that have passed."""
    state = frozenset((place, looks - _PASSED) for place, looks in ways if not looks & _FAILED)
    return _SURE if state >= _SURE else state


def _accepts(state: _State) -> bool:
    return any(
        place == _MATCHED and all(_accepts(own) != is_negative for is_negative, own in looks)
        for place, looks in state
    )


def _smallest(automaton: Automaton) -> Automaton:
    """Split groups of states until no character tells a group's states apart."""
    classes, moves, accepts = automaton
    groups, count = list(map(int, accepts)), 0
    while count < (count := len(set(groups))):
        checkpoint()
        numbers: dict[tuple[int, ...], int] = {}
        groups = [
            numbers.setdefault((group, *map(groups.__getitem__, row)), len(numbers))
            for group, row in zip(groups, moves, strict=True)
        ]
    firsts = [groups.index(group) for group in range(count)]
    rows = [[groups[state] for state in moves[first]] for first in firsts]
    return Automaton(classes, rows, [accepts[first] for first in firsts])
