"""A chat template with its reader and its grammar, and calls to put through them."""

import json
import re
from pathlib import Path

from serving.core.chat.layout import NAME, fixed_start, markers_in, pieces_of
from serving.core.chat.reader import Parts, Reader
from serving.core.chat.template import Chat, ChatTemplate
from serving.core.grammar.matcher import Compiler, Matcher
from serving.core.options import Options
from serving.core.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.templates import CALLING, published

ALL = CALLING | published()
HI = [{"role": "user", "content": "Hello?"}]
PLACE = {"type": "object", "properties": {"x": {"type": "number"}, "tag": {"type": "string"}}}
FIELDS = {
    "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
    "code": {"type": "string", "description": "Any text"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "fast": {"type": "boolean"},
    "unit": {"type": "string", "enum": ["C", "deg F"]},
    "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
    "sizes": {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 3},
    "place": {"$ref": "#/$defs/place"},
    "day": {"type": "string", "format": "date"},
    "either": {"type": ["string", "integer"], "maxLength": 2, "minimum": 50},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["zip", "days"]}
SCHEMA |= {"additionalProperties": False, "$defs": {"place": PLACE}}
CODE = 'if a < b:\n\tprint("it\'s", {\'é\': [1]}, "C:\\new")\n'
ARGUMENTS = {"zip": "007", "code": CODE, "days": 2, "fast": True, "unit": "deg F", "note": None}
ARGUMENTS |= {"sizes": [1, 2], "place": {"x": -1.5, "tag": "7"}}
CALLS = [("get.weather", ARGUMENTS), ("get", {})]


def tools(strict=False):
    weather = {"name": "get.weather", "description": "Now", "parameters": SCHEMA, "strict": strict}
    return [{"function": {"name": "get"}}, {"function": weather}]


def turn_of(calls, **more):
    made = [{"id": f"c{name}", "function": {"name": name, "arguments": a}} for name, a in calls]
    return {"role": "assistant", "tool_calls": made, **more}


class Model:
    """A template, with a tokenizer that has its markers as special tokens or spells them out."""

    def __init__(self, source, folder, as_tokens, parser="auto"):
        made = tiny.byte_tokenizer()
        if as_tokens:
            plain = {"</parameter>", "</function>", "<s>", "</s>", "<item>", "</item>"}
            # Some tokens are only a part of a tag, and some have no brackets.
            odd = [one for one in ("｜DSML｜", "｜X｜", "]<]minimax[>[", "@@run") if one in source]
            whole = [one for one in markers_in(source) if not any(part in one for part in odd)]
            whole = [one for one in whole if re.search(r"\w\w|\|", one) and "minimax[" not in one]
            made.add_tokens(sorted({*odd, *whole} - plain), True)
        made.save_pretrained(folder)
        self.tokenizer = Tokenizer(Path(folder), source)
        self.template = ChatTemplate(self.tokenizer, parser, None)
        self.compiler = Compiler(self.tokenizer, self.tokenizer.size, frozenset([tiny.EOS]))
        self.form = self.template.turn(Chat(HI), Options.checked(tools=tools())).calling.format

    def prompt(self, messages, variables=None, **options):
        turn = self.template.turn(Chat(messages, variables or {}), Options.checked(**options))
        return self.tokenizer.decode_whole(turn.token_ids)

    def written(self, calls, **more):
        """The calls, as the template shows them in a history."""
        history, form = [*HI, turn_of(calls, **more)], self.form
        shown = self.prompt(history, {"add_generation_prompt": False})
        shown = shown[shown.rindex("Hello?") :]
        name, fixed = calls[0][0], fixed_start(form.opener + form.heads[0]).rstrip()
        starts = [" to=f"] if form.end == "<|call|>" else [fixed, form.trigger, '{"name']
        start = next(
            (at for one in starts if one and (at := shown.find(one)) >= 0), shown.find(name)
        )
        end = pieces_of((form.tail + form.closer).replace(NAME, calls[-1][0]).strip() or "}")[-1]
        shown = shown[start:].partition("</s>")[0]
        return shown[: shown.rindex(end) + len(end)]

    def matcher(self, **options):
        options = Options.checked(**options)
        turn = self.template.turn(Chat(HI), options)
        grammar, calling = self.compiler.for_answer(options, turn.thinking, turn.calling)
        matcher = grammar and Matcher(self.compiler.compiled(grammar), self.compiler.eos_ids)
        return turn._replace(calling=calling), matcher

    def answer(self, text, draw=None, closes=True, **options):
        """Reasoning, text and calls, or None if the grammar forbids the answer."""
        turn, matcher = self.matcher(**options)
        if closes and turn.thinking and turn.thinking.is_open:
            text = turn.thinking.closer + text
        for token in [*self.tokenizer.encode(text, False), tiny.EOS] if matcher else ():
            if not int.from_bytes(matcher.mask(True), "little") >> token & 1:
                return None
            matcher.advance(token)
        return read(turn, text, draw)


def read(turn, text, draw=None, is_cut=False):
    """Reasoning, text and calls. Arguments that a client cannot parse are None."""
    reader, parts = Reader(turn.thinking, turn.calling), Parts()
    while text:
        size = draw.randint(1, 9) if draw else len(text)
        is_last = len(text) <= size
        reader.read(text[:size], parts, is_last, is_cut and is_last)
        text = text[size:]
    calls = [(call.name, _parsed(call.arguments)) for call in parts.tool_calls]
    return parts.reasoning, parts.text, calls


def _parsed(arguments):
    assert arguments.startswith("{"), "clients take empty arguments for an empty object"
    try:
        return json.loads(arguments)
    except ValueError:
        return None
