"""Figures whose text the usual font can't show."""

import pytest

from brittle.report import rendering

RARE = "\N{MATHEMATICAL BOLD SCRIPT CAPITAL A}"  # in Matplotlib's STIXGeneral, and not in DejaVu


def titled(text):
    def draw(axes):
        axes.set_title(text)

    return rendering.render(draw)


@pytest.fixture(autouse=True)
def _nothing_warned_of_yet():
    rendering._warn_once.cache_clear()


def test_a_fallback_font_is_used_only_for_what_the_usual_one_lacks(monkeypatch, caplog):
    monkeypatch.setattr(rendering, "FALLBACKS", ("No Such Font", "STIXGeneral"))
    usual, rare = titled("L∞ ε")["pdf"], titled(RARE)["pdf"]
    assert b"STIXGeneral" in rare and b"/Type3" in rare
    assert b"STIXGeneral" not in usual and b"/Type3" not in usual
    assert not caplog.records


def test_a_character_that_no_font_has_is_named_once(monkeypatch, caplog):
    monkeypatch.setattr(rendering, "FALLBACKS", ())
    assert RARE in titled(f"model {RARE}")["svg"].decode()
    titled(RARE)
    (record,) = caplog.records
    assert f"lack {RARE}, so" in record.getMessage()
