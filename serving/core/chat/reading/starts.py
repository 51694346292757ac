"""The layouts with which a call may begin: whole, or with one tag missing."""

from functools import cache
from typing import NamedTuple

from serving.core.chat.formats import CallFormat
from serving.core.chat.layout import NAME, fixed_start, is_marked, lacking_a_tag


class Start(NamedTuple):
    layout: str
    is_sure: bool  # Nothing but a call begins so.
    is_damaged: bool = False

    @property
    def needs_name(self) -> bool:
        """Only an offered tool's name tells it from prose."""
        return not self.is_sure and NAME in self.layout and not is_marked(fixed_start(self.layout))


@cache
def starts_of(form: CallFormat) -> tuple[list[Start], list[Start]]:
    """Those of the first call, and of one that follows another. Whole ones come first."""
    layouts = [(form.opener + head).strip() for head in form.heads]
    firsts = [Start(layout, is_marked(fixed_start(layout))) for layout in layouts]
    firsts += [Start("", False)] * (form.bare and all(layouts))
    laters = [Start(head.strip(), firsts[0].is_sure) for head in form.heads]
    return _with_damaged(firsts), _with_damaged(laters)


def _with_damaged(whole: list[Start]) -> list[Start]:
    lacking = dict.fromkeys(one.strip() for start in whole for one in lacking_a_tag(start.layout))
    known = {start.layout for start in whole}
    return whole + [Start(one, False, is_damaged=True) for one in lacking if one not in known]
