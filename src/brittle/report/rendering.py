"""Turns a drawing into PNG, PDF and SVG files, in fonts that have its characters."""

import io
import logging
import warnings
from functools import cache
from textwrap import fill
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from brittle.report.formats import Drawing

log = logging.getLogger(__name__)

FONT = "DejaVu Sans"  # which comes with Matplotlib
FALLBACKS = (
    *(f"Noto Sans CJK {region}" for region in ("JP", "SC", "TC", "KR")),
    *(f"Noto Sans {script}" for script in ("Arabic", "Bengali", "Devanagari", "Tamil", "Thai")),
    *("WenQuanYi Zen Hei", "Droid Sans Fallback"),  # Linux
    *("Hiragino Sans", "PingFang SC", "Arial Unicode MS"),  # macOS
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Nirmala UI", "Leelawadee UI"),  # Windows
)
STYLE: Any = {
    "text.parse_math": False,  # a $ in a model's name is text
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "brittle",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
}
UNDATED: Any = {"svg": {"Date": None}, "png": {}, "pdf": {"CreationDate": None}}


def render(draw: Drawing, withheld: str = "") -> dict[str, bytes]:
    """Draw the figure. `withheld` goes above the PNG and the PDF; the SVG is for the page."""
    # Matplotlib warns of each family in the list that isn't installed.
    installed = set(font_manager.get_font_names())
    families = [FONT, *(font for font in FALLBACKS if font in installed), "sans-serif"]
    with mpl.rc_context(STYLE | {"font.family": families}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = _drawn(draw)
        written = "".join([withheld, *(text.get_text() for text in figure.findobj(Text))])
        if _lacking(written, [FONT]):
            # Type 42 can't embed the OpenType outlines that most such fonts have.
            mpl.rcParams["pdf.fonttype"] = 3
        if missed := _lacking(written, families):
            _warn_once(missed)
        box = figure.get_tightbbox().padded(0.1)  # measured once, rather than for each format
        figure.set_layout_engine("none")
        files = {}
        for kind, metadata in UNDATED.items():
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=160, bbox_inches=box, metadata=metadata)
            files[kind] = content.getvalue()
            if withheld and kind == "svg":
                figure.suptitle(fill(withheld, 90), y=1, va="bottom", color="#B00020", size="small")
                box = figure.get_tightbbox().padded(0.1)
    return files


def _drawn(draw: Drawing) -> Figure:
    figure = Figure(figsize=(6.4, 3.4))
    axes = figure.subplots()
    if handles := draw(axes):
        across = max(1, min(4, 80 // (8 + max(map(len, handles)))))
        axes.legend(
            handles.values(), handles, frameon=False, loc="upper center", ncols=across,
            bbox_to_anchor=(0.5, -0.55 / figure.get_figheight()),
        )  # fmt: skip
    for axis in (axis for each in figure.axes for axis in (each.xaxis, each.yaxis)):
        if axis.get_scale() == "log":  # its own labels are mathematics, which is off
            axis.set_major_formatter("{x:g}")
            low, high = axis.get_view_interval()
            axis.set_minor_formatter("{x:g}" if high < 6 * low else "")
    figure.draw_without_rendering()
    return figure


def _lacking(text: str, families: list[str]) -> str:
    """The text's characters that none of these fonts has."""
    files = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in families)
    fonts = [font_manager.get_font(file) for file in files]
    shown = filter(str.isprintable, sorted(set(text)))
    return "".join(c for c in shown if not any(font.get_char_index(ord(c)) for font in fonts))


@cache
def _warn_once(missed: str) -> None:
    log.warning(
        "The figures' fonts lack %s, so the PNG and PDF files show boxes. Install Noto Sans for "
        "that script.",
        missed,
    )
