import re
import shutil
import subprocess
import tarfile

import polib
import pytest
from format_stand_ins import hostile, identity, opened, reported, saying, segments, translated, upper

from transept.core.errors import UserError

HEADER = 'msgid ""\nmsgstr ""\n"Language: fr\\n"\n"Content-Type: text/plain; charset=UTF-8\\n"\n\n'
FILES = '#, c-format\nmsgid "One file"\nmsgid_plural "%d files"\nmsgstr[0] ""\nmsgstr[1] ""\n'
needs_msgfmt = pytest.mark.skipif(not shutil.which("msgfmt"), reason="needs gettext")


def assert_gettext_accepts(catalog):
    """As it is, and with the fuzzy flags removed, without which gettext checks little."""
    for text in (catalog, re.sub(r"(?m)^#, fuzzy(?:,|$)", "#,", catalog)):
        check = subprocess.run(["msgfmt", "-c", "-o", "-", "-"], input=text.encode(), capture_output=True)
        assert check.returncode == 0, check.stderr.decode()


def emptied(catalog):
    entries = polib.pofile(catalog)
    for entry in entries:
        entry.msgstr, entry.msgstr_plural = "", dict.fromkeys(entry.msgstr_plural, "")
    return str(entries)


def test_only_empty_entries_change():
    kept = '#  odd comment\nmsgid   "a" "b"\nmsgstr "c"\n\n#, fuzzy\nmsgid "d"\nmsgstr "e"\n\n'
    kept += '#~ msgid "f"\n#~ msgstr ""\n\n'
    empty = '#: x.c:1\n#| msgid "old"\nmsgctxt "menu"\nmsgid "d"\nmsgstr ""\n\n#, no-wrap\nmsgid "g"\nmsgstr ""'
    filled = (
        '#: x.c:1\n#, fuzzy\n#| msgid "old"\nmsgctxt "menu"\nmsgid "d"\nmsgstr "D"\n\n'
        '#, fuzzy, no-wrap\nmsgid "g"\nmsgstr "G"'
    )
    assert translated(HEADER + kept + empty, "po", upper) == HEADER + kept + filled


def test_newlines_tabs_and_escapes_are_kept():
    catalog = HEADER + r'msgid "\n One that\ngoes on.\nTwo\t\"caf\303\251\" \\ \n\n"' + '\nmsgstr ""\n'
    assert segments(catalog, "po") == ["One that <x1/> goes on.", "Two", '"café" \\']
    assert polib.pofile(translated(catalog, "po", upper))[0].msgstr == '\n ONE THAT\nGOES ON.\nTWO\t"CAFÉ" \\ \n\n'


def test_a_hexadecimal_escape_may_have_one_digit():
    assert segments(HEADER + r'msgid "a\x9 b \xc3\xa9"' + '\nmsgstr ""\n', "po") == ["a", "b é"]


def test_a_segment_knows_its_context_and_a_choice_is_one_segment():
    message = r"{n, plural,\n  one {# file}\n  other {# files}\n}"
    (source,) = opened(f'msgctxt "menu"\nmsgid "{message}"\nmsgstr ""', "po").sources
    assert (source.context, source.text) == ("menu", "{n, plural, one {# file} other {# files} }")


def test_a_line_break_cannot_move_to_an_end():
    catalog = HEADER + 'msgid "a\\nb"\nmsgstr ""\n'
    assert polib.pofile(translated(catalog, "po", saying("c <x1/>")))[0].msgstr == "c"


@pytest.mark.parametrize(
    ("language", "forms"),
    [
        ("de", ["ONE FILE", "%d FILES"]),
        ("ja", ["%d FILES"]),
        ("rus_Cyrl", ["%d FILES"] * 3),  # whose first form serves 21 too
        ("ar", ["%d FILES", "ONE FILE", *["%d FILES"] * 4]),
    ],
)
def test_a_template_gets_the_target_languages_plural_forms(language, forms):
    template = 'msgid ""\nmsgstr "Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\\n"\n\n'
    for catalog in (FILES, template + FILES):
        result = polib.pofile(translated(catalog, "po", upper, language))
        assert list(result[0].msgstr_plural.values()) == forms
        assert result.metadata["Plural-Forms"].startswith(f"nplurals={len(forms)};")
        assert result.metadata["Language"] == language[:2]


def test_the_headers_plural_forms_win():
    header = HEADER[:-1] + '"Plural-Forms: nplurals=3; plural=n==1 ? 2 : n>1;\\n"\n\n'
    result = translated(header + FILES, "po", upper, "ja")
    assert result.startswith(header)
    assert list(polib.pofile(result)[0].msgstr_plural.values()) == ["%d FILES", "%d FILES", "ONE FILE"]
    assert reported(header + FILES, "po", upper, "ja")[1].warnings == ["it is meant for fr, but the model writes ja."]


@pytest.mark.parametrize(
    ("flag", "source", "translation", "expected"),
    [
        ("c-format", "%d%% of %s", "%d%% ou 5 % de %s %n", "%d%% ou 5 %% de %s %%n"),
        ("python-format", "a %(n)d", "%(n)d, 100%", "%(n)d, 100%%"),
        ("python-brace-format", "a {n:>{w}}", "{ {n:>{w}} {b}", "{{ {n:>{w}} {{b}}"),
        ("java-format", "a {0}", "l'{0}", "l''{0}"),
        ("no-c-format", "a", "5 % de", "5 % de"),
        ("c-format", "a %d %s", "%s %d", ""),
    ],
)
def test_only_the_sources_directives_are_directives(flag, source, translation, expected):
    catalog = f'{HEADER}#, {flag}\nmsgid "{source}"\nmsgstr ""\n'
    assert polib.pofile(translated(catalog, "po", saying(translation)))[0].msgstr == expected
    newer = translated(catalog.replace("#, ", "#= "), "po", saying(translation))
    assert polib.pofile(newer.replace("#= ", "#, "))[0].msgstr == expected


@needs_msgfmt
@pytest.mark.parametrize("language", ["fr", "ru", "ja", "ar", "pl"])
def test_gettext_accepts_whatever_the_model_says(language):
    kinds = {"c": "%d of %s", "python": "%d", "python-brace": "{n}", "java": "{0}", "csharp": "{0}", "php": "%1$s"}
    catalog = "".join(
        f'#, {kind}-format\nmsgctxt "{kind}{copy}"\nmsgid "\\nOne {copy}\\n"\n'
        f'msgid_plural "\\nMany {copy} {directives}\\n"\nmsgstr[0] ""\nmsgstr[1] ""\n\n'
        for kind, directives in kinds.items()
        for copy in range(20)
    )
    result = translated(catalog, "po", hostile(language), language)
    assert result.count("fuzzy") > 100
    assert_gettext_accepts(result)


@needs_msgfmt
@pytest.mark.parametrize("name", ["django-admin-ru.po", "django-core-de.po"])
def test_real_catalogs(real_data, name):
    catalog, language = (real_data / "formats" / name).read_text("utf-8"), name[-5:-3]
    before, after = polib.pofile(catalog), polib.pofile(translated(catalog, "po", identity, language))
    assert [str(entry) for entry in after.translated_entries()] == [str(entry) for entry in before.translated_entries()]
    assert len(after.fuzzy_entries()) == len(before.untranslated_entries())
    for translate in (upper, hostile(0)):
        assert_gettext_accepts(translated(emptied(catalog), "po", translate, language))


@needs_msgfmt
def test_real_restructured_text_is_copied_exactly(real_data):
    with tarfile.open(real_data / "python-docs-fr" / "po.tar.xz") as archive:
        member = next(member for member in archive if member.name.endswith(".po") and member.size > 20_000)
        catalog = emptied(archive.extractfile(member).read().decode())
    result = translated(catalog, "po", identity)
    assert [entry.msgstr for entry in polib.pofile(result) if not entry.obsolete] == [
        entry.msgid for entry in polib.pofile(catalog) if not entry.obsolete
    ]
    assert_gettext_accepts(translated(catalog, "po", hostile(0)))


@pytest.mark.parametrize(
    ("rest", "line"),
    [
        ('msgid "a\nmsgstr ""', 6),
        ('msgid "a"\nmsgstr "b"c"', 7),
        ('msgid "a\\q"\nmsgstr ""', 6),
        ('msgid "a"\n\nmsgid "b"\nmsgstr ""', 8),
        ('msgid "a"', 6),
        ('msgid "a"\nmsgstr[0] ""', 7),
        ('msgid "a"\nmsgstr ""\nmsgid "a"\nmsgstr ""', 8),
        ("<<<<<<< HEAD", 6),
    ],
)
def test_a_broken_catalog_is_refused_with_its_line(rest, line):
    with pytest.raises(UserError, match=f"file, line {line}: "):
        translated(HEADER + rest, "po", identity)


@pytest.mark.parametrize("rule", ["2; plural=n", "2; plural=exit()", "2; plural=1/n", "999999; plural=0"])
def test_a_wrong_plural_rule_is_refused(rule):
    with pytest.raises(UserError, match="file, line 5: Plural-Forms"):
        translated(f'{HEADER[:-1]}"Plural-Forms: nplurals={rule};\\n"\n\n{FILES}', "po", identity)
