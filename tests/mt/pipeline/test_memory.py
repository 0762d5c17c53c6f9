"""Translating with a memory, and what a reviewer is told."""

import json
import random
from pathlib import Path

import html5lib
import polib
import pytest
from lxml import etree
from rapidfuzz.distance import Levenshtein

from transept import mt
from transept.core.errors import UserError
from transept.mt.corpus.mismatches import mismatched
from transept.mt.corpus.sample import sample_splits
from transept.mt.memories import open_memory
from transept.mt.pipeline.memory.matching import UNIT, adapted
from transept.mt.pipeline.memory.recalling import Recall

PAIRS = sample_splits()["train"]


@pytest.fixture(scope="module")
def translator(translation_run):
    return mt.Translator.load(translation_run.folder, device="cpu")


def memory_of(*pairs, name="memory.jsonl"):
    Path(name).write_text("".join(json.dumps({"en": source, "fr": target}) + "\n" for source, target in pairs))
    return name


@pytest.mark.parametrize(
    ("entry", "text", "expected"),
    [
        (("Copy {a} to {b}", "Vers {b}, copier {a}"), "Copy {b} to {c}", "Vers {c}, copier {b}"),
        (("2.5 of 12 MB", "2,5 sur 12\u00a0Mo"), "3.75 of 2 MB", "3,75 sur 2\u00a0Mo"),
        (("Needs 3.2.1 or 1/2", "Il faut 3.2.1 ou 1/2"), "Needs 4.0.7 or 3/4", "Il faut 4.0.7 ou 3/4"),
        (("Page 1 of 12", "Page 1 sur 12"), "Page 12 of 1", "Page 12 sur 1"),
        (("Wait 2 days", "Attendez deux jours"), "Wait 3 days", None),
        (("From 1 to 1", "De 1 à 1"), "From 2 to 3", None),
        (("Open {a}", "Ouvrir {a}"), "Close {a}", None),
        (("Open {a}", "Ouvrir {a}"), "Open 3", None),
    ],
)
def test_an_entry_fits_if_only_its_placeholders_and_numbers_differ(entry, text, expected):
    assert adapted(entry, text) == expected


@pytest.mark.parametrize(
    ("source", "text", "is_reused"),
    [
        ("The dog's 'e-mail', then", "the dog’s “email” then", True),
        ("The dog owes $5.", "The dog owes -$5.", False),
        ("We'll go.", "Well, go.", False),
        ("The dog is nowhere.", "The dog is now here.", False),
        ("No, more dogs.", "No more dogs.", False),
        ("A dog at 12:30 pm.", "A dog at 3:30 pm.", False),
    ],
)
def test_only_a_spelling_with_the_same_meaning_gets_the_approved_translation(translator, source, text, is_reused):
    memory = translator.memory(memory_of((source, "Le chien doit 5 $ à 12:30.")))
    assert (Recall(translator.searcher, memory, ("", text, ""), None, ("", "")).approved is not None) == is_reused


def test_the_index_finds_the_nearest_entry():
    rng, words = random.Random(0), [f"{a}{b}{c}" for a in "bcdfghjk" for b in "aeiou" for c in "lmnprst"]
    sources = [
        " ".join(rng.choices(words, [1 / rank for rank in range(1, 281)], k=rng.randint(4, 20))) for _ in range(3000)
    ]
    memory = open_memory([memory_of(*zip(sources, sources))], "en", "fr")
    for source in rng.sample(sources, 60):
        query = [rng.choice(words) if rng.random() < 0.15 else word for word in source.split()]
        nearest = max(Levenshtein.normalized_similarity(query, UNIT.findall(own)) for own in sources)
        assert max(match.similarity for match in memory.matches(" ".join(query))) == nearest


def test_exact_matches_come_back_and_the_context_and_then_the_date_decides(translator):
    entries = [("Month", "Mois"), ("May", "mai"), ("Verb", "Verbe"), ("May", "peut"), ("Sum: 12", "Somme\u00a0: 12")]
    lines, memory = ["Month", "May", "", " May ", "Sum: 7"], memory_of(*entries)
    assert translator.translate(lines, memory=memory) == ["Mois", "mai", "", " peut ", "Somme\u00a0: 7"]
    assert translator.translate(["May"], memory=[memory, memory_of(("May", "Mai"), name="new.jsonl")]) == ["Mai"]
    unit = '<tu changedate="{}0101T000000Z"><tuv lang="en"><seg>May</seg></tuv><tuv lang="fr"><seg>{}</seg></tuv></tu>'
    Path("m.tmx").write_text(f"<tmx><body>{unit.format(2024, 'neuf')}{unit.format(2001, 'vieux')}</body></tmx>")
    assert translator.translate(["May"], memory="m.tmx") == ["neuf"]


def test_a_near_match_gives_its_wording_and_the_model_what_has_changed(translator):
    memory = memory_of(("The dog sees a cat in the park.", "Le chien aperçoit un chat dans le parc."))
    lines = ["The horse sees a cat in the park.", "The dog sees a cat in the park. A man runs."]
    changed, longer = translator.translate(lines, memory=memory)
    assert changed == "Le cheval aperçoit un chat dans le parc."
    assert longer == f"Le chien aperçoit un chat dans le parc. {translator.translate(['A man runs.'])[0]}"


@pytest.mark.parametrize(
    ("old", "stale", "new"),
    [
        ("25 cats", "25 chats", "31 cats"),
        ("-25 cats", "-", "25 cats"),
        ("25% cats", "%", "25 cats"),
        ("Marie", "Marie", "Paul"),
        ("no cat", "aucun chat", "a cat"),
    ],
)
def test_a_changed_number_sign_name_or_negation_is_not_taken_over(translator, old, stale, new):
    approved = stale if stale[-1].isalpha() else old.replace("cats", "chats")
    entry = f"The dog sees {old} in the park.", f"Le chien voit {approved} dans le parc."
    line = f"The man sees {new} in the park."
    (result,) = translator.translate_in_detail([line], memory=memory_of(entry))
    assert stale not in result.text and 0.7 < result.match < 1


def test_a_correction_counts_at_once_for_every_reader_and_survives_half_a_line(translator):
    ours, theirs = (translator.memory(memory_of(("A dog.", "Un chien."))) for _ in range(2))
    ours.corrections.write_bytes(b'{"en": "A dog.", "fr": "Un')
    assert translator.translate(["A dog."], memory=theirs) == ["Un chien."]
    ours.add("A dog.", "Un toutou.")
    for memory in (ours, theirs, "memory.jsonl"):
        assert translator.translate(["A dog."], memory=memory) == ["Un toutou."]
    with pytest.raises(UserError, match="create an empty file"):
        translator.memory("missing.tmx")


def test_a_correction_within_one_language_keeps_both_sides():
    Path("empty.tsv").touch()
    (memory := open_memory(["empty.tsv"], "en", "en", "utf-8")).add("teh dog", "the dog")
    assert [match.entry[:2] for match in memory.matches("teh dog")] == [("teh dog", "the dog")]


def test_a_catalog_marks_what_is_approved_and_what_needs_a_review(translator):
    entry = 'msgctxt "{}"\nmsgid "May"\nmsgstr "{}"\n\n'
    Path("m.po").write_text(
        'msgid ""\nmsgstr "Language: fr\\n"\n\n' + entry.format("month", "mai") + entry.format("verb", "peut")
    )
    content = entry.format("month", "") + '#. A note\nmsgid "The dog sees a cat."\nmsgstr ""\n'
    exact, new = polib.pofile(translator.translate_document(content.encode(), "po", memory="m.po").decode())
    assert (exact.msgstr, exact.fuzzy, exact.tcomment) == (
        "mai",
        False,
        "Transept: exact match in the translation memory",
    )
    assert new.fuzzy and new.comment == "A note" and new.tcomment.startswith("Transept: confidence 0.")


def test_xliff_takes_its_own_suggestions_and_notes_what_is_too_long(translator):
    units = [
        '<trans-unit id="1"><source>A dog.</source><alt-trans><target>Un toutou.</target></alt-trans></trans-unit>',
        '<trans-unit id="2"><source>A cat.</source><alt-trans origin="MT"><target>No</target></alt-trans></trans-unit>',
        '<trans-unit id="3" maxwidth="4" size-unit="char"><source>The dog sees a cat.</source></trans-unit>',
        '<trans-unit id="4" maxwidth="4" size-unit="char"><source>The &amp;dog runs</source></trans-unit>',
    ]
    content = f'<xliff version="1.2"><file><body>{"".join(units)}</body></file></xliff>'
    translated = etree.fromstring(translator.translate_document(content.encode(), "xliff"))
    exact, machine, long, label = translated.iter("trans-unit")
    assert "too long" in label.findtext("note")
    assert (exact.findtext("target"), exact.find("target").get("state-qualifier")) == ("Un toutou.", "exact-match")
    assert machine.findtext("target") != "No" and machine.find("target").get("state") == "needs-review-translation"
    assert [child.tag for child in long] == ["source", "target", "note"] and "too long" in long.findtext("note")


def test_the_json_and_the_report(translation_run, translator, command):
    long = " ".join(source.rstrip(".").lower() for source, _ in PAIRS[:6])
    lines = ["The dog sees a cat.", "A dog.", long, "A <script>cat</script>."]
    Path("in.txt").write_text("\n".join(lines))
    flags = "-trainedModel", translation_run.folder, "-input", "in.txt", "-memory", memory_of(("A dog.", "Un toutou."))
    easy, exact, hard, _ = map(json.loads, command("translate", *flags, "-json", "-report", "r.html")[1].splitlines())
    assert list(easy) == ["text", "confidence", "flags", "match", "alignment"] and not easy["flags"]
    assert (exact["text"], exact["match"], exact["confidence"]) == ("Un toutou.", 1, 1)
    assert hard["confidence"] < easy["confidence"] < 1 and any(own.startswith("unaligned: ") for own in hard["flags"])
    assert {("dog", "chien"), ("cat", "chat")} <= {
        (lines[0][a:b], easy["text"][c:d]) for a, b, c, d in easy["alignment"]
    }
    page = html5lib.parse(Path("r.html").read_text(), namespaceHTMLElements=False)
    sources = [div.text for div in page.iter("div")][::2]
    assert sorted(sources) == sorted(lines) and sources[-1] == "A dog." and page.find(".//script") is None
    assert [cell.text.strip() for cell in page.find(".//tbody/tr")][:3] == ["Exact", "1", "2"]


def test_a_number_that_the_source_lacks_is_flagged(translator):
    sources = ["The dog sees a cat.", "The dog sees 12 cats."]
    added, kept = translator.translate_in_detail(sources, prefixes=["12", "12"])
    assert "number added: 12" in added.flags and "number added: 12" not in kept.flags


def test_mismatched_pairs_are_found_by_the_corpus_itself():
    pairs = list(PAIRS[:1500])
    assert mismatched(pairs).mean() < 0.02
    pairs[:300] = [(pairs[i][0], pairs[(i + 7) % 300][1]) for i in range(300)]
    found = mismatched(pairs)
    assert found[:300].mean() > 0.9 and found[300:].mean() < 0.02
