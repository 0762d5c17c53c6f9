"""A run of format 1 drew its held-out pairs by row number, so its corpus must be read as it was then."""

from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pytest

from transept.core.settings.loading import load_settings
from transept.mt.corpus import migration

PAIRS = [(f"source {number}", f"cible {number}") for number in range(3010)]
UNIT = "<trans-unit><source>{}</source><target{}>{}</target></trans-unit>"
FILES = {  # the first pair of each is counted differently today
    "a.tsv": 'en\tfr\n"two\nlines"\tdeux\n' + "".join(f"{source}\t{target}\n" for source, target in PAIRS),
    "errors.tsv": "en\tfr\nSave\t#N/A\n" + "".join(f"{source}\t{target}\n" for source, target in PAIRS),
    "errors.csv": "en,fr\nSave,#N/A\n" + "".join(f"{source},{target}\n" for source, target in PAIRS),
    "errors.xlsx": [("en", "fr"), ("Save", "#N/A"), *PAIRS],
    "a.xlf": '<xliff version="1.2"><file source-language="en" target-language="fr"><body>'
    + UNIT.format("Save", ' state="new"', "Save")
    + "".join(UNIT.format(source, "", target) for source, target in PAIRS)
    + "</body></file></xliff>",
}


@pytest.mark.parametrize("name", FILES)
def test_the_old_reading_wins_where_todays_draws_the_same_row_numbers(name):
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for row in FILES[name]:
            book.active.append(row)
        book.save(name)
    else:
        Path(name).write_text(FILES[name])
    settings = load_settings(datapath=name, seed=1)
    run = SimpleNamespace(settings=settings, by_source=False, tokenizers=[])
    then, today = ([*migration._parts(settings, False, None, as_then)] for as_then in (True, False))
    run.fingerprint = migration._fingerprint(then, settings, run)
    assert migration._fingerprint(today, settings, run) == run.fingerprint
    held_out = migration._rebuild(run, settings, None).test.tolist()
    assert held_out == migration._record(then).test.tolist() != migration._record(today).test.tolist()
