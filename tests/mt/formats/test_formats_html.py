import random

import html5lib
import pytest
from format_stand_ins import hostile, identity, left, saying, segments, shuffling, translated, upper

from transept.core.errors import UserError


def elements(page):
    """What a browser makes of a page, apart from its prose."""
    tree = html5lib.parse(page, namespaceHTMLElements=False)
    return [
        (str(element.tag), sorted(element.attrib), element.text if element.tag in ("code", "script") else None)
        for element in tree.iter()
    ]


def random_page(rng):
    def inline(depth):
        atoms = [
            "one ",
            "two",
            " &amp; ",
            "&nbsp;",
            "\n  ",
            "<br>",
            "<img src=a alt='a b'>",
            "<code>c</code>",
            "<!--c-->",
        ]
        parts = rng.choices(atoms, k=rng.randint(1, 4))
        for name in rng.sample(["b", "span", "EM"], rng.randint(0, 2) if depth else 0):
            parts.insert(rng.randint(0, len(parts)), f"<{name} title=tip>{inline(depth - 1)}</{name}>")
        return "".join(parts)

    blocks = [
        "<p>{}",
        "<h1>{}</h1>",
        "<ul><li>{}<li>x</ul>",
        "<table><tr><td>{}<td>y</table>",
        "<script>a<b</script>{}",
    ]
    return "<!DOCTYPE html><title>A title</title>" + "".join(
        block.format(inline(2)) for block in rng.choices(blocks, k=4)
    )


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<P CLASS=a>\n  One <A HREF='x?a&b'>two</A>.\n</P>", "<P CLASS=a>\n  ONE <A HREF='x?a&b'>TWO</A>.\n</P>"),
        ("<p>a&nbsp;b &copy; c &lt; d<br>\n  e", "<p>A&nbsp;B &copy; C &lt; D<br>\n  E"),
        ("<script>a('<p>b')</script><style>c{}</style><pre>d</pre><textarea>e</textarea>", None),
        ("<p>Run <code>ls</code> or <kbd>q</kbd>", "<p>RUN <code>ls</code> OR <kbd>q</kbd>"),
        ("<p translate=no>a <i translate=yes>b</i><p>c", "<p translate=no>a <i translate=yes>B</i><p>C"),
        ('<div class="x notranslate"><img alt=a><p>b</div>c', '<div class="x notranslate"><img alt=a><p>b</div>C'),
        ("<img src=a alt=dog title='a cat' data-title=b>", "<img src=a alt=\"DOG\" title='A CAT' data-title=b>"),
        ('<a href="x title=y" id=z>a</a>', '<a href="x title=y" id=z>A</a>'),
        (
            '<meta name=description content="a"><meta name=b content="c">',
            '<meta name=description content="A"><meta name=b content="c">',
        ),
        ('<input type=submit value="go"><input value="a">', '<input type=submit value="GO"><input value="a">'),
        ("<html lang=en-GB><p lang='en'>a <i lang=de>b</i>", "<html lang=fr><p lang='fr'>A <i lang=de>b</i>"),
        ("<title>a <b> c</title>", "<title>A &lt;B&gt; C</title>"),
        ("<p>a {% if b > c %}d{% endif %}", "<p>A {% if b > c %}D{% endif %}"),
        ("<b><i>a</b>b</i></u>c &", "<b><i>A</b>B</i></u>C &amp;"),
    ],
)
def test_only_prose_changes(page, expected):
    assert translated(page, "html", upper) == (expected or page)


def test_a_sentence_is_one_segment_and_a_menu_is_not():
    page = "<p><b>Press <a href=x>this\n link</a> <img> now.</b><nav><a>Home</a> | <a>About</a></nav>"
    assert segments(page, "html") == ["Press <g1>this link</g1> <x2/> now.", "Home", "About"]


def test_a_slash_that_ends_an_unquoted_value_closes_no_tag():
    page = '<p>See <a href=/docs/>the manual</a> and <span id="a"/> this.<script src=/a/>b()</script>'
    assert segments(page, "html") == ["See <g1>the manual</g1> and <x2/> this."]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<p><b>A black</b> <i>dog</i> <b>is running.</b>", ["<g1>A black</g1> <g2>dog</g2> <g3>is running.</g3>"]),
        ("<p><span>A black </span><span>dog</span>", ["<g1>A black </g1><g2>dog</g2>"]),
        ("<li><code>ls</code> <em>lists files</em>.", ["<x1/> <g2>lists files</g2>."]),
        ("<div><span>red</span> <span>blue</span></div>", ["red", "blue"]),
        ("<p><b>Red</b> | <b>Blue</b><p><a>Home</a> <a>About</a>", ["Red", "Blue", "Home", "About"]),
        ("<a><span>Title</span><span>Its text.</span></a>", ["Title", "Its text."]),
        ("<p>A wo<wbr>man plays the gui<wbr/>tar.", ["A woman plays the guitar."]),
        ("<p>Press <button>Save</button> to go on.", ["Press <g1>Save</g1> to go on."]),
        ("<p>Show <select><option>ten</select> rows", ["ten", "Show <x1/> rows"]),
        ("<p>Sure? <button>Yes</button> <button>No</button>", ["Sure?", "Yes", "No"]),
        ("<a><i class=icon></i> Home</a><p><label><input type=checkbox> Keep me</label>", ["Home", "Keep me"]),
        ("<p>A " + "<b><i>" * 80 + "man" + "</i></b>" * 80 + " runs.", ["A <g1>man</g1> runs."]),
        ("<p>" + "<b>dog " * 160, ["dog"]),
        ("<p>A <font>man runs.<p>Next", ["A <g1>man runs.</g1>", "Next"]),
    ],
)
def test_what_is_one_sentence(page, expected):
    assert segments(page, "html") == expected


def test_a_word_that_is_unchanged_keeps_its_places_to_break():
    page = "<p>A wo<wbr>man calls get<wbr>Item()."
    assert translated(page, "html", saying("Une femme appelle getItem().")) == "<p>Une femme appelle get<wbr>Item()."


def test_a_form_sends_what_it_sent():
    page = '<select><option>\n a "b"  &amp; c<option value=d>e<option>42</select><input type=submit name=f value=Go>'
    options = html5lib.parse(translated(page, "html", upper), namespaceHTMLElements=False).iter("option")
    assert [(x.get("value"), x.text.strip()) for x in options] == [('a "b" & c', 'A "B" & C'), ("d", "E"), (None, "42")]
    assert left(page, "html", upper) == [(2, "Go", "a form sends this button's text as its value")]


def test_the_direction_is_the_targets():
    page = '<html lang="{}" dir="{}"><div dir={}>a <span dir=ltr>+1</span></div><p dir=auto><pre dir=ltr></pre>'
    from_persian, to_arabic = page.format("fa", "rtl", "rtl"), page.format("en", "ltr", "ltr")
    assert translated(from_persian, "html", identity, "en", "fa") == page.format("en", "ltr", "ltr")
    assert translated(to_arabic, "html", identity, "ar") == page.format("ar", "rtl", "rtl")
    assert translated('<html lang="en">', "html", identity, "he") == '<html lang="he" dir="rtl">'


@pytest.mark.parametrize(
    "page", ["<b>" * 200 + "a" + "</b>" * 200, "<b>a " * 200, "<p><font>a" * 300, "<li><b>a" * 300, "<li><div>a" * 300]
)
def test_deep_and_unclosed_tags_are_translated(page):
    assert translated(page, "html", upper) == page.replace("a", "A")


def test_tags_move_with_their_words():
    result = translated("<p>A <b>red</b> <a href=x>car</a>", "html", saying("Une <g2>voiture</g2> <g1>rouge</g1>"))
    assert result == "<p>Une <a href=x>voiture</a> <b>rouge</b>"


@pytest.mark.parametrize(("language", "tag"), [("pt_BR", "pt-BR"), ("zho_Hant", "zh-Hant"), ("French", "fr")])
def test_the_language_is_written_as_a_tag(language, tag):
    assert translated('<html lang="en">', "html", identity, language) == f'<html lang="{tag}">'


def test_a_browser_reads_the_translation_as_text():
    text = """<b>"a" 'b' &amp; </title>--> c"""
    tree = html5lib.parse(translated("<title>a</title><p title=a>a", "html", saying(text)), namespaceHTMLElements=False)
    assert [tree.findtext(".//title"), tree.findtext(".//p"), tree.find(".//p").get("title")] == [text] * 3


def test_random_pages_keep_their_structure():
    for seed in range(60):
        page = random_page(random.Random(seed))
        assert translated(page, "html", identity) == page
        assert elements(translated(page, "html", hostile(seed))) == elements(page)
        assert sorted(elements(translated(page, "html", shuffling(seed))), key=str) == sorted(elements(page), key=str)


@pytest.mark.parametrize(
    ("rest", "problem"),
    [("<a href='x>b", "never ends"), ("<!-- b", "never ends"), ("<script>b", "never ends"), ("<i>" * 300, "nested")],
)
def test_a_broken_page_is_refused_with_its_line(rest, problem):
    with pytest.raises(UserError, match=f"file, line 2: .*{problem}"):
        translated(f"<p>a\n{rest}", "html", identity)


def test_the_name_of_an_icon_is_not_translated():
    page = '<p><span class="material-icons-outlined">home</span> Go home</p><a><mat-icon>menu</mat-icon>Open</a>'
    assert segments(page, "html") == ["Go home", "Open"]
    assert translated(page, "html", upper) == page.replace("Go home", "GO HOME").replace("Open", "OPEN")


def test_the_elements_that_word_writes_do_not_divide_a_sentence():
    page = "<p>We met in <st1:place>Paris</st1:place> <span lang=EN-US>last year.<o:p></o:p></span></p>"
    assert segments(page, "html") == ["We met in <g1>Paris</g1> <g2>last year.<x3/></g2>"]
