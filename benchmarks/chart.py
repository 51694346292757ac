"""Draw the figures of `benchmarks.speed`: `python -m benchmarks.chart`."""

import argparse
import json
from pathlib import Path
from statistics import median
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from benchmarks.speed_report import FIGURES, Figures, faster_peer, label, ratios

_INK, _FAINT, _BAR = "#1f2328", "#6e7781", "#9cc7f0"
_WIDTH, _MARGIN, _PITCH = 820, 16, 28
_LEFT, _RIGHT, _TOP = 230, 560, 60  # Of the bars.
_TIMES = "\N{MULTIPLICATION SIGN}"


def draw(figures: Figures) -> Element:
    """It has a white background, so that it reads the same on a light page and on a dark one."""
    rows = list(figures["rows"].values())
    bottom = _TOP + _PITCH * len(rows)
    scale = (_RIGHT - _LEFT) / max(1, *(x for row in rows for x in ratios(row)))
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {bottom + 44}")
    _set(svg, width=_WIDTH, font_family="sans-serif", font_size=13, fill=_INK, role="img")
    title = f"Speed against the faster peer, on {figures['cores']} cores"
    _add(svg, "title", title)
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _add(svg, "text", title, x=_MARGIN, y=26, font_size=15, font_weight="bold")
    _add(svg, "text", "Tokens a second", x=_WIDTH - _MARGIN, y=_TOP - 6, **_note("end"))

    for place, row in enumerate(rows):
        y, ratio = _TOP + _PITCH * (place + 0.5), median(ratios(row))
        _add(svg, "text", label(row), x=_LEFT - 10, y=y + 4, text_anchor="end")
        _add(svg, "rect", x=_LEFT, y=y - 11, width=scale * ratio, height=22, fill=_BAR)
        _add(svg, "text", f"{ratio:.2f}{_TIMES}", x=_LEFT + 8, y=y + 4, font_weight="bold")
        for one in ratios(row):
            _add(svg, "circle", cx=_LEFT + scale * one, cy=y, r=2.5)
        ours, theirs = (median(turns[key] for turns in row["rounds"]) for key in ("ours", "theirs"))
        rates = f"{ours:.1f} against {theirs:.1f} ({faster_peer(row)})"
        _add(svg, "text", rates, x=_WIDTH - _MARGIN, y=y + 4, **_note("end"))

    level = _LEFT + scale
    _add(svg, "line", x1=level, x2=level, y1=_TOP, y2=bottom, stroke=_FAINT, stroke_dasharray=3)
    _add(svg, "text", f"The peer, 1{_TIMES}", x=level, y=_TOP - 6, **_note("middle"))
    _legend(svg, bottom + 22)
    return svg


def _legend(svg: Element, y: float) -> None:
    median_x, round_x = _LEFT + 7, _LEFT + 107
    _add(svg, "rect", x=median_x - 7, y=y - 6, width=14, height=12, fill=_BAR)
    _add(svg, "circle", cx=round_x, cy=y, r=2.5)
    for x, words in ((median_x, "Median"), (round_x, "Each round")):
        _add(svg, "text", words, x=x + 12, y=y + 4, **_note("start"))


def _note(anchor: str) -> dict[str, str | float]:
    return {"text_anchor": anchor, "fill": _FAINT, "font_size": 12}


def _add(svg: Element, tag: str, text: str | None = None, **attributes: str | float) -> None:
    _set(element := SubElement(svg, tag), **attributes)
    element.text = text


def _set(element: Element, **attributes: str | float) -> None:
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), value if isinstance(value, str) else f"{value:.4g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=FIGURES)
    parser.add_argument("--output", type=Path, default=Path("docs/speed.svg"))
    given = parser.parse_args()
    indent(svg := draw(json.loads(given.json.read_text())))
    given.output.write_bytes(tostring(svg, "utf-8") + b"\n")


if __name__ == "__main__":
    main()
