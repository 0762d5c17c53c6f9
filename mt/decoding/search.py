"""Greedy and beam search. No sentence's result depends on the others of its batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from transept.core.data.tokenizers import BLANK, BOS, EOS
from transept.mt.model import Transformer
from transept.profiling.ranges import span


@dataclass(frozen=True)
class Rules:
    """What each sentence of a batch may say."""

    limits: Tensor  # [sentences]: the most tokens before the end marker
    prefixes: Tensor  # [sentences, longest prefix]: tokens that must come first, then blanks
    silent: Tensor  # [vocabulary]: tokens that print as nothing, the end marker among them
    banned: Tensor  # tokens never to be said

    def apply(self, scores: Tensor, step: int, last: Tensor, sentences: Tensor) -> None:
        """Rule out, in scores [hypotheses, vocabulary], what may not follow each hypothesis's `last` token."""
        wanted = self.prefixes[sentences, step] if step < self.prefixes.shape[1] else torch.full_like(last, BLANK)
        wanted.masked_fill_(self.limits[sentences] <= step, EOS)
        forced = (wanted != BLANK).nonzero()[:, 0]
        kept = scores[forced, wanted[forced]]
        scores.index_fill_(1, self.banned, -math.inf)
        # No translation is empty: it cannot end at once, and a silent first token needs a visible second.
        if step == 0:
            scores[:, EOS] = -math.inf
        elif step == 1:
            scores.masked_fill_(self.silent[last, None] & self.silent, -math.inf)
        if len(forced):
            scores.index_fill_(0, forced, -math.inf)
            scores[forced, wanted[forced]] = kept


def greedy(model: Transformer, source: Tensor, keep: Tensor | None, rules: Rules) -> list[list[int]]:
    with span("Encode"):
        decoding = model.start_decoding(source, keep)
    sentences = torch.arange(len(source), device=source.device)
    last = torch.full_like(sentences, BOS)
    done = torch.zeros_like(sentences, dtype=torch.bool)
    said = source.new_full((len(source), int(rules.limits.max()) + 1), EOS)
    for step in range(said.shape[1] - 1):  # the last column can only be the end marker
        with span(f"Decode step: {step}"):
            logits = model.decode_step(last, decoding)
            rules.apply(logits, step, last, sentences)
            last = _argmax(logits)
            said[sentences, step] = last
            done |= last == EOS
            finished = int(done.sum())
            if finished == len(done):
                break
            if 6 * finished >= len(done):  # dropping rows copies the caches, so it waits for several
                rows = (~done).nonzero()[:, 0]
                decoding.select(rows, rows)
                sentences, last, done = sentences[rows], last[rows], done[rows]
    return [tokens[: tokens.index(EOS)] for tokens in said.tolist()]


def _argmax(logits: Tensor) -> Tensor:
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)  # NumPy's is vectorised


def beam_search(
    model: Transformer, source: Tensor, keep: Tensor | None, rules: Rules, beam: int, length_penalty: float
) -> list[list[tuple[float, list[int]]]]:
    """Each sentence's hypotheses, best first, scored by log-probability / length^length_penalty."""
    with span("Encode"):
        decoding = model.start_decoding(source, keep)
    found: list[list[tuple[float, list[int]]]] = [[] for _ in source]
    sentences = torch.arange(len(source), device=source.device)
    said = source.new_full((len(source), 1), BOS)  # one hypothesis a sentence at first, then `beam`
    scores = torch.zeros(len(source), 1, device=source.device)
    for step in range(int(rules.limits.max()) + 1):
        with span(f"Decode step: {step}"):
            width = scores.shape[1]
            log_probs = model.decode_step(said[:, -1], decoding).log_softmax(-1)
            rules.apply(log_probs, step, said[:, -1], sentences.repeat_interleave(width))
            vocabulary = log_probs.shape[1]
            totals = log_probs.add_(scores.view(-1, 1)).view(len(sentences), -1)
            # At most `beam` candidates end here, so twice as many always leave enough that go on.
            scores, choices = totals.topk(min(2 * beam, totals.shape[1]))
            tokens = choices % vocabulary
            parents = choices // vocabulary + width * torch.arange(len(sentences), device=source.device)[:, None]
            ending = ((tokens == EOS) & scores.isfinite())[:, :beam].nonzero(as_tuple=True)
            for sentence, score, text in zip(
                sentences[ending[0]].tolist(), scores[ending].tolist(), said[parents[ending], 1:].tolist()
            ):
                found[sentence].append((score / (step + 1) ** length_penalty, text))
            scores, going_on = scores.masked_fill(tokens == EOS, -math.inf).topk(min(beam, scores.shape[1]))
            leaders = (scores[:, 0] / (step + 1) ** length_penalty).tolist()
            open_rows = [row for row, s in enumerate(sentences.tolist()) if not _settled(found[s], leaders[row], beam)]
            if not open_rows:
                break
            rows = torch.tensor(open_rows, device=source.device)
            parents, tokens = (x.gather(1, going_on)[rows].flatten() for x in (parents, tokens))
            decoding.select(parents, rows if len(rows) < len(sentences) else None)
            said, scores, sentences = (torch.cat([said[parents], tokens[:, None]], 1), scores[rows], sentences[rows])
    return [sorted(hypotheses, reverse=True)[:beam] for hypotheses in found]


def _settled(found: list[tuple[float, list[int]]], leader: float, beam: int) -> bool:
    """Whether enough hypotheses have ended, and the best that goes on is not ahead of them all."""
    return not leader > -math.inf or (len(found) >= beam and leader <= max(found)[0])
