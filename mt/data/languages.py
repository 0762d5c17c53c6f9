"""The ways in which a table's header may name a language or a side."""

import re
import unicodedata

_NAMES = """
ar ara arabic العربية; bg bul bulgarian; ca cat catalan català; cs ces cze czech čeština; da dan danish dansk;
de deu ger german deutsch allemand alemán tedesco; el ell greek; en eng english anglais englisch inglés inglese;
es spa spanish español espagnol spanisch; et est estonian; fa fas pes persian; fi fin finnish suomi;
fr fra fre french français französisch francés francese; he heb hebrew; hi hin hindi; hu hun hungarian magyar;
id ind indonesian; it ita italian italiano italien italienisch; ja jpn japanese 日本語; ko kor korean 한국어;
nl nld dut dutch nederlands; no nor nob norwegian norsk; pl pol polish polski; pt por portuguese português;
ro ron romanian română; ru rus russian русский; sv swe swedish svenska; th tha thai; tr tur turkish türkçe;
uk ukr ukrainian; vi vie vietnamese; zh zho cmn chinese 中文
"""
SOURCE, TARGET = "<source>", "<target>"


def _fold(name: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFD", name.casefold()) if not unicodedata.combining(c)).strip()


_CODES = {_fold(name): names.split()[0] for names in _NAMES.split(";") for name in names.split()}
_CODES |= dict.fromkeys(("source", "src", "input", "original"), SOURCE)
_CODES |= dict.fromkeys(("target", "tgt", "trg", "output", "translation", "reference"), TARGET)


def meaning(label: str) -> str | None:
    """The language or side that `English`, `en-US` or `source_text` names; None for any other label."""
    label = re.sub(r"^(text|sentence)[ _-]|[ _-](text|sentence)$", "", _fold(label))
    return _CODES.get(re.sub(r"([_-][a-z]{2}|\s*\(\w+\))$", "", label))


def find_column(labels: list[str], language: str, side: str) -> int | None:
    """The one label that names the language, or else its side."""
    tests = (
        lambda label: _fold(label) == _fold(language),
        lambda label: meaning(label) == (meaning(language) or language),
        lambda label: meaning(label) == side,
    )
    for test in tests:
        if found := [index for index, label in enumerate(labels) if test(label)]:
            return found[0] if len(found) == 1 else None
    return None
