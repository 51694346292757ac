"""The grammar of a whole answer: unconstrained reasoning, then tool calls or structured text."""

from serving.core.chat.reader import Calling, Thinking
from serving.core.grammar.calls import tool_calls
from serving.core.grammar.rules import ANY_TEXT, Rules
from serving.core.options import Options


def grammar_of(
    options: Options, thinking: Thinking | None, calling: Calling | None, rules: Rules
) -> str | None:
    answer = rules.answer(options)
    if calling:
        answer = _with_calls(answer, calling, options, rules)
    if answer is None:
        return None
    if not thinking:
        return rules.source(answer)
    thought = rf"{rules.through(thinking.closer)} /\n{{1,2}}/?"
    if not thinking.is_open:
        thought = f"({rules.marker(thinking.opener)} {thought})?"
    return rules.source(f"{thought} ({answer})")


def _with_calls(answer: str | None, calling: Calling, options: Options, rules: Rules) -> str | None:
    must_call = options.tool_choice != "auto"
    if not (must_call or answer or any(function.get("strict") for function in options.functions)):
        return None
    calls = tool_calls(calling.format, rules, options.functions, calling.several)
    if must_call:
        return calls
    if answer:
        return f"{calls} | {answer}"
    if calling.format.bare:
        return rf"{calls} | /\s*[^{{\s](?s:.*)/"
    return f"{ANY_TEXT}? | {rules.through(calling.format.opener)} body"
