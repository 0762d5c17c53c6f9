"""The way of a line through translation: the memory, its segments, their search, and the joining of the results."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from transept.core.engine.jobs import Job, together
from transept.core.errors import UserError
from transept.core.runtime.log import log
from transept.mt.pipeline.calls import CallOptions, Hypothesis
from transept.mt.pipeline.lines import LineError, checked_lines, margins
from transept.mt.pipeline.messages import Message, read_message
from transept.mt.pipeline.placing.placement import Draft, place_rest
from transept.mt.pipeline.placing.restore import copy, restore
from transept.mt.pipeline.prefixes import with_prefix
from transept.mt.pipeline.reviewing import Part, reviewed, reviewed_message
from transept.mt.pipeline.searching import Searcher
from transept.mt.pipeline.segments import Segment
from transept.mt.pipeline.sentences import joiner
from transept.mt.pipeline.spans import Kind

if TYPE_CHECKING:
    from transept.mt.formats.segments import Source
    from transept.mt.pipeline.memory.recalling import Recall

LINES_AT_ONCE = 32  # they are tokenized together, while the engine works on those before them


class Input(NamedTuple):
    number: int
    given: str  # the line as it came
    margins: tuple[str, str, str]  # the checked line: its indentation, its text and the spaces after that
    prefix: str = ""
    source: "Source | None" = None  # what its document knows of it
    neighbours: tuple[str, str] = ("", "")

    @property
    def max_width(self) -> int | None:
        return self.source.max_width if self.source else None


@dataclass
class Pipeline:
    """One call to a Translator. Call it with the lines; or take their `jobs`, to run them on a shared queue."""

    searcher: Searcher
    options: CallOptions
    _searched: int = 0  # segments
    _cut: list[tuple[int, int]] = field(default_factory=list)  # the line and the limit of each that was cut short

    def __call__(
        self, lines: Iterable[str], prefixes: Sequence[str] | None = None, sources: Sequence["Source"] = ()
    ) -> list[list[Hypothesis]]:
        """Each line's hypotheses, best first."""
        found = self.searcher.model.run(self.jobs(lines, prefixes, sources), self.options.batch_size)
        if self._cut and self.options.warns:
            self._warn_of_limits()
        return found

    def jobs(
        self, lines: Iterable[str], prefixes: Sequence[str] | None = None, sources: Sequence["Source"] = ()
    ) -> Iterator[Job[list[Hypothesis]]]:
        """One for each line. The lines are checked now, and prepared as their jobs are taken."""
        given, first = lines if isinstance(lines, str) else list(lines), self.options.first_line  # a string is refused
        texts = checked_lines(given, first)
        starts = [""] * len(texts) if prefixes is None else checked_lines(prefixes, first)
        if len(starts) != len(texts):
            raise UserError(f"There are {len(texts)} lines but {len(starts)} prefixes.")
        neighbours = zip(["", *texts], [*texts[1:], ""])
        fields = itertools.count(first), given, map(margins, texts), starts, sources or itertools.repeat(None)
        return self._jobs(map(Input, *fields, neighbours))

    def _jobs(self, inputs: Iterator[Input]) -> Iterator[Job[list[Hypothesis]]]:
        while some := list(itertools.islice(inputs, LINES_AT_ONCE)):
            yield from map(self._job, some, self._segments([line.margins[1] for line in some]))

    def _segments(self, texts: list[str]) -> list[list[Segment]]:
        return self.searcher.segmenter(texts, self.options.split, self.options.glossary)

    def _job(self, line: Input, segments: list[Segment]) -> Job[list[Hypothesis]]:
        segmenter, (left, text, right), recall = self.searcher.segmenter, line.margins, None
        if text and not line.prefix and (self.options.memory or (line.source and line.source.suggestions)):
            from transept.mt.pipeline.memory.recalling import Recall

            recall = Recall(self.searcher, self.options.memory, line.margins, line.source, line.neighbours)
            if recall.approved is not None:
                return [(yield from recall.hypothesis(line.given, self.options.detailed))]
        if line.prefix and text:
            segments = self._with_prefix(line, segments)
        elif message := read_message(text, (segmenter.language, segmenter.target.language), segmenter.is_word):
            own = yield from self._message(line, message)
            return [replace(one, match=recall.similarity if recall else None) for one in own]
        parts = yield from together([self._parts(own, (line.number, i), recall) for i, own in enumerate(segments)])
        if len(parts) == 1 and not (left or right or recall or self.options.detailed):
            return [Hypothesis(part.text, part.score) for part in parts[0]]
        ranks = range(min((len(own) for own in parts if own[0].draft), default=1))
        return [self._joined(line, [own[min(rank, len(own) - 1)] for own in parts], recall) for rank in ranks]

    def _with_prefix(self, line: Input, segments: list[Segment]) -> list[Segment]:
        model, language = self.searcher.model, self.searcher.segmenter.target.language
        segments = with_prefix(segments, line.prefix, model.target_tokenizer, language)
        if len(segments[0].prefix_tokens) >= model.max_length:
            raise LineError(line.number, f"has a prefix that fills the model's {model.max_length} tokens. Shorten it.")
        return segments

    def _message(self, line: Input, message: Message) -> Job[list[Hypothesis]]:
        """A message's plain lines are translated as lines of their own. It has no alignment, as they are rewritten."""
        inner = (Input(line.number, text, ("", text, "")) for text in message.lines)
        found = yield from together(list(map(self._job, inner, self._segments(message.lines))))
        (left, _, right), hypotheses = line.margins, []
        for own in zip(*found):
            text = left + message.written([one.text for one in own]) + right
            whole = Hypothesis(text, sum(one.score for one in own) / len(own))
            hypotheses.append(reviewed_message(whole, own, line.max_width) if self.options.detailed else whole)
        return hypotheses

    def _parts(self, segment: Segment, key: tuple[int, int], recall: "Recall | None") -> Job[list[Part]]:
        """A segment's translations, the best first."""
        if not segment.tokens:
            return [Part(segment, copy(segment))]
        match = recall and recall.match_for(segment)
        if match and match.approved is not None:
            return [Part(segment, match.approved, approved=len(match.approved))]
        guide = (yield from match.guide(segment)) if match else ()
        drafts = yield from self.searcher.drafts(segment, self.options, key, guide)
        self._searched += 1
        if drafts[0].is_cut:
            self._cut.append((key[0], drafts[0].limit))
        parts = [Part(segment, self._written(draft), draft) for draft in drafts]
        return [match.in_its_wording(part) for part in parts] if match and guide else parts

    def _written(self, draft: Draft) -> str:
        """The draft with its spans."""
        segment, segmenter = draft.segment, self.searcher.segmenter
        if segment.spans:
            place_rest(draft)
        has_markup = bool(self.options.document) or any(span.kind is not Kind.TERM for span in segment.line.spans)
        return restore(draft, (segmenter.language.spaced, segmenter.target.language.spaced), has_markup)

    def _joined(self, line: Input, parts: list[Part], recall: "Recall | None") -> Hypothesis:
        """A line's hypothesis, between its margins. A prefix comes out as given, so it takes the left one's place."""
        (left, source, right), language = line.margins, self.searcher.segmenter.target.language
        pieces, starts = ["" if parts[0].segment.prefix else left], []
        length = len(pieces[0])
        for previous, part in zip([None, *parts], parts):
            gap = previous and joiner(
                source[previous.segment.end : part.segment.start], pieces[-1], part.text, language
            )
            pieces += gap or "", part.text
            starts.append(length + len(pieces[-2]))
            length = starts[-1] + len(part.text)
        scores = [part.score for part in parts if part.draft]
        joined = Hypothesis(
            "".join(pieces) + right, sum(scores) / max(1, len(scores)), recall.similarity if recall else None
        )
        if not self.options.detailed:
            return joined
        return reviewed(joined, parts, starts, line.given, line.margins, line.max_width)

    def _warn_of_limits(self) -> None:
        (line, limit), options = min(self._cut), self.options
        where = f"in {options.document}" if options.document else f"first on line {line}"
        remedy = f"Raise -maxOutputRatio, now {options.max_output_ratio:g}."
        if limit == self.searcher.model.max_length:
            remedy = f"The model writes at most {limit} tokens: shorten the sentence."
        log.warning(f"The length limit cut short {len(self._cut):,} of {self._searched:,} sentences, {where}. {remedy}")
