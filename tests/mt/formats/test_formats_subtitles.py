import re

import pysubs2
import pytest
from format_stand_ins import hostile, identity, saying, segments, shuffling, translated, upper

from transept.core.errors import UserError

SRT = "1\n00:00:01,000 --> 00:00:02,000\n"
VTT = "WEBVTT\n\n00:01.000 --> 00:02.000 line:0\n"


def cues(content, format):
    """The times and the tags that another parser finds."""
    events = pysubs2.SSAFile.from_string(content.decode("utf-8-sig"), format, keep_html_tags=True)
    return [
        (event.start, event.end, sorted(re.findall(r"</?[a-zA-Z][^<>]*>|\{\\[^{}]*\}", event.text))) for event in events
    ]


def test_a_cue_is_one_text_and_is_wrapped_evenly():
    cue = SRT + "{\\an8}<i>One sentence\non <b>two</b> lines.</i>\n"
    assert segments(cue, "srt") == ["One sentence on <g1>two</g1> lines."]
    result = translated(cue, "srt", saying("Une phrase bien plus longue, qui tient sur <g1>deux</g1> lignes !"))
    assert result == SRT + "{\\an8}<i>Une phrase bien plus longue,\nqui tient sur <b>deux</b> lignes !</i>\n"


def test_a_dash_on_a_line_of_its_own_takes_no_letters_with_it():
    assert segments(SRT + "-   \nHello there.", "srt") == ["Hello there."]


def test_speakers_stay_apart():
    cue = SRT + "- Who is\nthere?\n<i>-Me.</i>\n"
    assert segments(cue, "srt") == ["Who is there?", "Me."]
    assert translated(cue, "srt", upper) == SRT + "- WHO IS THERE?\n<i>-ME.</i>\n"
    assert translated(VTT + "<v Al>a\n<v.loud Bo>b", "vtt", upper) == VTT + "<v Al>A\n<v.loud Bo>B"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("-5 degrees is cold.", ["-5 degrees is cold."]),
        ("It fell to\n<i>-5</i> degrees.", ["It fell to <g1>-5</g1> degrees."]),
        ("-5 dogs?\n-6 dogs.", ["5 dogs?", "6 dogs."]),
        ("How many?\n-5 dogs.", ["How many?", "5 dogs."]),
    ],
)
def test_a_minus_sign_is_no_speakers_dash(lines, expected):
    assert segments(SRT + lines, "srt") == expected


@pytest.mark.parametrize(
    "lines",
    ["♪ a man ♪\n♪ a dog ♪", "<i>♪ a man</i>\n<i>♪ a dog</i>", "# a man\n# a dog", "[a man]\na dog", "a man\n(a dog)"],
)
def test_verses_and_sounds_keep_their_lines(lines):
    def wordy(texts):
        return [text.replace("a ", "a very " * 8) for text in texts]

    assert [text.strip("[]()") for text in segments(SRT + lines, "srt")] == ["a man", "a dog"]
    assert translated(SRT + lines, "srt", wordy) == SRT + wordy([lines])[0]


def test_a_verse_may_have_two_lines():
    assert translated(SRT + "♪ a man\nis dancing ♪", "srt", upper) == SRT + "♪ A MAN IS DANCING ♪"


def test_japanese_is_joined_and_wrapped_without_spaces():
    assert segments(VTT + "猫が\n寝る", "vtt") == ["猫が寝る"]
    assert translated(VTT + "a", "vtt", saying("あ" * 12 + "。" + "い" * 11)) == VTT + "あ" * 12 + "。\n" + "い" * 11


def test_the_translation_cannot_become_markup():
    model = saying("<b>a\n\n--> {\\an8} \\N & 1 < 2")
    assert translated(SRT + "a", "srt", model) == SRT + "‹b>a → (\\an8} ∖N & 1 < 2"
    assert translated(VTT + "a", "vtt", model) == VTT + "&lt;b&gt;a --&gt; &#123;\\an8} \\N &amp; 1 &lt; 2"


def test_only_the_cues_and_the_language_of_webvtt_change():
    def document(language, text):
        head = f"WEBVTT title\nLanguage: {language}\n\nSTYLE\n::cue {{}}\n\nNOTE a\nb\n\n"
        return f"{head}name\n00:01.000 --> 00:02.000\n \n{text}\n"

    assert translated(document("en", "a &amp; b"), "vtt", upper) == document("fr", "A &amp; B")


def test_timestamps_within_a_cue_keep_their_order():
    result = translated(VTT + "a <00:01.200>b <00:01.500>c", "vtt", saying("x <x2/>y <x1/>z"))
    assert result == VTT + "x <00:01.200>y <00:01.500>z"


def test_subrip_may_lack_blank_lines_or_have_too_many():
    document = "1\n0:00:01.0 --> 0:00:02.0\n{}\n2\n00:00:03,000 --> 00:00:04,000\n{}\n\n{}\n\n\n"
    document += "3\n00:00:05,000 --> 00:00:06,000\n42"
    assert translated(document.format(*"abc"), "srt", upper) == document.format(*"ABC")


def test_a_line_that_starts_with_a_time_of_day_is_text():
    assert translated(SRT + "10:30 -> <i>late</i>", "srt", upper) == SRT + "10:30 -> <i>LATE</i>"


@pytest.mark.parametrize(
    "name", ["capability-tester.srt", "internets-own-boy.en.srt", "elephants-dream.en.vtt", "elephants-dream.ja.vtt"]
)
def test_real_files(real_data, name):
    content, format = (real_data / "formats" / name).read_bytes(), name[-3:]
    assert translated(content, format, identity) == content
    for translate in (shuffling(0), hostile(0)):
        result = translated(content, format, translate)
        assert result != content
        assert cues(result, format) == cues(content, format)


@pytest.mark.parametrize(
    ("format", "document", "line"),
    [
        ("srt", "Just text", 1),
        ("srt", SRT + "a\n\n2\n00:00:03,000 -> 00:00:04,000\nb", 6),
        ("srt", SRT + "a\n\n2\nb", 6),
        ("vtt", SRT + "a", 1),
        ("vtt", VTT + "a\n\n00:03,000 --> 00:04,000\nb", 6),
        ("vtt", VTT + "a\n\nb", 6),
    ],
)
def test_a_broken_file_is_refused_with_its_line(format, document, line):
    with pytest.raises(UserError, match=f"file, line {line}: "):
        translated(document, format, identity)
