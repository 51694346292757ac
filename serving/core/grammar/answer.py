"""The grammar of a whole answer: unconstrained reasoning, then tool calls or structured text."""

from serving.core.chat.calls import Calling
from serving.core.chat.formats import Thinking
from serving.core.grammar.calls import tool_calls
from serving.core.grammar.rules import ANY_TEXT, Rules
from serving.core.options import Options


def grammar_of(
    options: Options, thinking: Thinking | None, calling: Calling | None, rules: Rules
) -> str | None:
    answer = rules.answer(options)
    channel = rules.layout(thinking.answer_channel) if thinking else ""
    if answer:
        answer = f"{channel} {answer}"
    if calling:
        answer = _with_calls(answer, channel, calling, options, rules)
    if answer is None:
        return None
    if not thinking:
        return rules.source(answer)
    after = rules.layout(thinking.next_channel) or r"/\n{1,2}/?"
    thought = f"{rules.through(thinking.closer)} {after}"
    if not thinking.is_open:
        thought = rf'("\n"? {rules.layout(thinking.opener)} {thought})?'
    return rules.source(f"{thought} ({answer})")


def _with_calls(
    answer: str | None, channel: str, calling: Calling, options: Options, rules: Rules
) -> str | None:
    mode, allowed, _ = options.tool_rule
    is_strict = any(function.get("strict") for function in options.functions)
    if not (mode == "required" or allowed or answer or is_strict):
        return None
    form = calling.format
    calls, after_trigger = tool_calls(form, rules, options.functions, calling.several)
    if mode == "required":
        return calls
    if answer:
        return f"{calls} | {answer}"
    if channel:
        return f"{calls} | {channel} {ANY_TEXT}?"
    if form.bare:
        return rf"{calls} | /\s*[^{{\s](?s:.*)/"
    return f"{ANY_TEXT}? | {rules.through(form.trigger)} {after_trigger}"
