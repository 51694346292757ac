"""Compile a schema as a request would, and try texts against it, with no model."""

import json

from llguidance import LLMatcher, LLTokenizer

from serving.core.grammar.bounds import PARSER_LIMITS
from serving.core.grammar.rules import Rules

_BYTES = LLTokenizer("byte")


class Grammar:
    def __init__(self, schema, strict=True):
        rules = Rules()
        self.source = rules.source(rules.json(schema, strict))
        self._start = LLMatcher(_BYTES, self.source, log_level=0, limits=PARSER_LIMITS)
        self._start.compute_bitmask()
        self.error = self._start.get_error()

    def allows(self, value):
        matcher, text = self._start.deep_copy(), json.dumps(value, ensure_ascii=False).encode()
        taken = matcher.try_consume_tokens(list(text))
        assert not matcher.is_error(), matcher.get_error()
        return taken == len(text) and matcher.is_accepting()

    def sample(self, draw, most=300):
        """What a model that writes at random would, or None if it goes on for too long."""
        matcher, text = self._start.deep_copy(), b""
        while len(text) < most:
            allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
            assert not matcher.is_error(), (text, matcher.get_error())
            if matcher.is_accepting() and (not allowed or draw.random() < 0.5):
                return text.decode()
            closers = [byte for byte in allowed if byte in b'"]},']
            text += bytes([draw.choice(closers if closers and draw.random() < 0.3 else allowed)])
            matcher.consume_token(text[-1])
        return None
