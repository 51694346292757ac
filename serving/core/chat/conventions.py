"""How one model writes its reasoning and its tool calls."""

from cluster.errors import RequestError
from serving.core.chat.calls import Calling
from serving.core.chat.formats import HERMES, PARSERS, THINKING, Thinking, format_for
from serving.core.options import Options
from serving.core.text.tokenizer import Tokenizer


class Conventions:
    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str) -> None:
        source = tokenizer.template_source
        self._format = format_for(source, tool_call_parser)
        known = (t for hint, t in THINKING if hint in source or hint in tokenizer.added_ids)
        self._thinking = next(known, None)
        self.history_format = self._format or HERMES  # A history may hold another model's calls.

    def thinking_after(self, prompt: str) -> Thinking | None:
        for thinking in filter(None, [self._thinking, *(one for _, one in THINKING)]):
            if prompt.endswith(thinking.opener):
                return thinking._replace(is_open=True)
        own = self._thinking
        return None if own and prompt.endswith(own.closer) and not own.next_channel else own

    def calling(self, options: Options) -> Calling | None:
        if not options.functions:
            return None
        if not self._format:
            raise RequestError(
                "this model's chat template cannot take tools, or has no format of calls that we "
                f"know: if it writes one of {', '.join(PARSERS)}, give --tool-call-parser",
                "tools",
            )
        parameters = {one["name"]: one.get("parameters", {}) for one in options.functions}
        several = options.parallel_tool_calls and not options.tool_rule.is_single
        return Calling(self._format, parameters, several, after_text=not options.structure)
