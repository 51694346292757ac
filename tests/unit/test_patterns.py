"""A schema's `pattern` allows the texts in which Python's `re` finds it, and no others."""

import itertools
import json
import random
import re

import jsonschema
import pytest

from cluster.errors import RequestError
from tests.support.grammars import Grammar

TEXTS = ["".join(text) for length in range(5) for text in itertools.product("ab-", repeat=length)]


def grammar_of(pattern, strict=True):
    return Grammar({"type": "string", "pattern": pattern}, strict)


def random_pattern(draw, depth=2):
    def part():
        if depth and draw.random() < 0.45:
            inner = random_pattern(draw, depth - 1)
            if opener := draw.choice(["?!", "?!", "?=", ""]):
                return f"({opener}{inner})"
            return f"({inner})" + draw.choice(["", "*", "?", "{2}"])
        if draw.random() < 0.15:
            return draw.choice(["^", "$", r"\b", r"\B", "(?<!a)", "(?<=[a-])"])
        atom = draw.choice(["a", "b", "-", ".", "[ab]", "[^a]", r"\w"])
        return atom + draw.choice(["", "", "*", "+?", "?", "{1,2}", "{2,}"])

    branches = ["".join(part() for _ in range(draw.randint(1, 3))) for _ in range(2)]
    return "|".join(branches[: draw.choice([1, 1, 2])])


def test_random_patterns_allow_just_what_they_match():
    draw, refused = random.Random(0), 0
    for _ in range(150):
        head = draw.choice(["", "^", f"^(?!{random_pattern(draw, 1)})"])
        pattern = head + random_pattern(draw) + draw.choice(["", "$"])
        texts = TEXTS[r"\B" in pattern :]  # Python's matches no empty text, unlike any other's.
        matched = [text for text in texts if re.search(pattern, text)]
        try:
            grammar = grammar_of(pattern)
        except RequestError as error:
            assert "too large" in str(error), pattern
            refused += bool(matched)
            continue
        assert [text for text in texts if not grammar.error and grammar.allows(text)] == matched, (
            pattern
        )
    assert refused <= 3


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(?!\.)(?!.*\.\.)([a-z0-9_'+\-\.]*)[a-z0-9_+-]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$",
         "a.b@c.de", ".a@c.de a..b@c.de"),
        (r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+S)?)?)$",
         "P1W P2Y PT5M P1DT2S", "P PT P1DT"),
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
         "-1.5 .25", "- ."),
        (r"^(?=.{1,253}\.?$)[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?(?:\.[a-z]{1,9})*\.?$",
         "a.b.", "-a"),
        (r"^[A-Z]{2}(?!00|01|99)\d{2}[A-Z0-9]{11,30}$", "GB82WEST1234569", "GB99WEST1234569"),
        (r"^(?!-)(?!.*--)[a-z0-9-]{1,63}(?<!-)$", "a-b", "-a a--b a-"),
        (r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!%])(?!.*\s).{8,64}$",
         "aA1!éaaa", "aA1aaaaa aA1!"),
        (r"^(?!.*(admin|root|password|select|drop|insert)).{3,40}$", "admi_roo", "aadmin rroots"),
        (r"^(?!.*\bfoo\b).*$", "food", "a-foo"),
        (r"^(?:(?!\.\.).){1,100}$", "./a.", "a/../b"),
        (r"(?!^\d+$)^.+$", "1a", "12"),
        (r"^(?!\s*$).{1,9}$", "a", "\u00a0"),
        (r"^(?!\w).{1,9}$", "-a", "a- é"),
        (r"^(?!.{200,})a+$", "a" * 199, "a" * 200),
        (r'(?i)^(?!(con|nul|com[1-9])(\..*)?$)[^<>:"/\\|?*]+$', "Cone", 'CON nul.TXT a"b a\\b'),
        (r'^[^"]{1,9}$', "a\\b\n", 'a"b'),
        (r"^[^\\\n]{1,9}$", 'a"b', "a\\b"),
    ],
    ids=itertools.count(),
)  # fmt: skip
def test_patterns_as_libraries_and_people_write_them(pattern, good, bad):
    grammar, draw = grammar_of(pattern), random.Random(0)
    assert [text for text in f"{good} {bad}".split(" ") if grammar.allows(text)] == good.split(" ")
    written = [json.loads(text) for _ in range(10) if (text := grammar.sample(draw))]
    assert written and all(re.search(pattern, text) for text in written), written


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [(r"^(?!\p{Lu})\p{L}+$", "éA", "Éa"), (r"^[\w-.]+$", "a-.", "a/"), ("^[^]$", "\n", "ab")],
)
def test_javascript_s_own_syntax(pattern, good, bad):
    assert grammar_of(pattern).allows(good) and not grammar_of(pattern).allows(bad)


@pytest.mark.parametrize(
    ("pattern", "more", "good", "bad"),
    [
        (r"^(?!\.)(?!.*\.\.)[a-z0-9_+.-]*[a-z0-9_+-]@([a-z0-9][a-z0-9-]*\.)+[a-z]{2,}$",
         {"format": "email", "maxLength": 128}, "a.b@c.de", f"a..b@c.de {'a' * 124}@c.de"),
        (r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!%])(?!.*\s).+$",
         {"minLength": 20, "maxLength": 254}, 'aA1!"\\é' * 3, f"aA1! {'aA1' * 9}"),
        (r"^(?!.*(admin|root|password|select|drop|insert))", {"minLength": 8}, "admi-roo",
         "a aaaaroot"),
    ],
    ids=itertools.count(),
)  # fmt: skip
def test_look_aheads_with_bounds_on_the_length(pattern, more, good, bad):
    text = {"type": ["string", "null"], "pattern": pattern} | more
    grammar = Grammar({"type": "array", "items": text, "minItems": 1, "maxItems": 1})
    assert [one for one in (good, None, *bad.split()) if grammar.allows([one])] == [good, None]
    draw = random.Random(0)
    for written in filter(None, (grammar.sample(draw) for _ in range(10))):
        jsonschema.validate(json.loads(written)[0], text)


def test_a_map_s_names_may_have_a_look_ahead():
    grammar = Grammar({"type": "object", "propertyNames": {"pattern": "^(?!__)(?!.*x$)[a-z_]+$"}})
    assert [name for name in ("_a", "__a", "ax") if grammar.allows({name: 1})] == ["_a"]


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (r"^(?!(.)\1)", "a backreference"),
        (r"(?<!\.git)$", "a look-behind of more than one"),
        ("^(?!a", "near character 6"),
        ("^(?!.*a.{20}$)", "too large"),
        ("^(?!((a{999}){999}){999})", "too large"),
        ("^(?!(){999999999})", "too large"),
        ("(?!" * 300 + "a" + ")" * 300, "too large"),
        ("(?!a)" * 500, "more than 2000 characters"),
    ],
    ids=itertools.count(),
)
def test_what_cannot_be_enforced_is_refused_by_name_where_it_matters(pattern, words):
    with pytest.raises(RequestError, match=f"the pattern .* cannot be enforced: .*{words}"):
        grammar_of(pattern)
    assert grammar_of(pattern, strict=False).allows("aa")
    assert Grammar({"type": "null", "$defs": {"unused": {"pattern": pattern}}}).allows(None)


def test_a_request_has_a_limit_on_such_patterns():
    with pytest.raises(RequestError, match="may have 64 with look-aheads"):
        Grammar({"anyOf": [{"pattern": f"^(?!{number})"} for number in range(65)]})
