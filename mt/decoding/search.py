"""Greedy and beam search. No sentence's result depends on the others of its batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from transept.mt.decoding.engine import Engine
from transept.profiling.ranges import span


@dataclass(frozen=True)
class Constraints:
    """The constraints on the hypotheses of a batch."""

    limits: Tensor  # [sentences]: the most tokens before the end marker
    prefixes: Tensor  # [sentences, longest prefix]: tokens that must come first, then -1
    silent: Tensor  # [vocabulary]: tokens that print as nothing, the end marker among them
    banned: Tensor  # tokens that are never generated
    bos_id: int
    eos_id: int

    def apply(self, scores: Tensor, step: int, last: Tensor, sentences: Tensor) -> None:
        """Rule out, in scores [hypotheses, vocabulary], what may not follow each hypothesis's `last` token."""
        wanted = self.prefixes[sentences, step] if step < self.prefixes.shape[1] else torch.full_like(last, -1)
        wanted.masked_fill_(self.limits[sentences] <= step, self.eos_id)
        forced = (wanted >= 0).nonzero()[:, 0]
        kept = scores[forced, wanted[forced]]
        scores.index_fill_(1, self.banned, -math.inf)
        # No translation is empty: it cannot end at once, and a silent first token needs a visible second.
        if step == 0:
            scores[:, self.eos_id] = -math.inf
        elif step == 1:
            scores.masked_fill_(self.silent[last, None] & self.silent, -math.inf)
        if len(forced):
            scores.index_fill_(0, forced, -math.inf)
            scores[forced, wanted[forced]] = kept


def greedy(engine: Engine, source: Tensor, source_mask: Tensor | None, constraints: Constraints) -> list[list[int]]:
    max_steps = int(constraints.limits.max()) + 1
    with span("Encode"):
        decoder = engine(source, source_mask, max_steps)
    sentences = torch.arange(len(source), device=source.device)
    last = torch.full_like(sentences, constraints.bos_id)
    done = torch.zeros_like(sentences, dtype=torch.bool)
    hypotheses = source.new_full((len(source), max_steps), constraints.eos_id)
    for step in range(max_steps - 1):  # the last column can only be the end marker
        with span(f"Decode step: {step}"):
            logits = decoder.step(last, torch.full_like(last, step))
            constraints.apply(logits, step, last, sentences)
            last = _argmax(logits)
            hypotheses[sentences, step] = last
            done |= last == constraints.eos_id
            finished = int(done.sum())
            if finished == len(done):
                break
            if 6 * finished >= len(done):  # dropping rows copies the caches, so it waits for several
                rows = (~done).nonzero()[:, 0]
                decoder.select(rows, rows)
                sentences, last, done = sentences[rows], last[rows], done[rows]
    return [tokens[: tokens.index(constraints.eos_id)] for tokens in hypotheses.tolist()]


def _argmax(logits: Tensor) -> Tensor:
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)  # NumPy's is vectorised


def beam_search(
    engine: Engine,
    source: Tensor,
    source_mask: Tensor | None,
    constraints: Constraints,
    beam: int,
    length_penalty: float,
) -> list[list[tuple[float, list[int]]]]:
    """Each sentence's hypotheses, best first, scored by log-probability / length^length_penalty."""
    max_steps = int(constraints.limits.max()) + 1
    with span("Encode"):
        decoder = engine(source, source_mask, max_steps)
    ended: list[list[tuple[float, list[int]]]] = [[] for _ in source]
    sentences = torch.arange(len(source), device=source.device)
    hypotheses = source.new_full(
        (len(source), 1), constraints.bos_id
    )  # one hypothesis a sentence at first, then `beam`
    scores = torch.zeros(len(source), 1, device=source.device)
    for step in range(max_steps):
        with span(f"Decode step: {step}"):
            width, last = scores.shape[1], hypotheses[:, -1]
            log_probs = decoder.step(last, torch.full_like(last, step)).log_softmax(-1)
            constraints.apply(log_probs, step, last, sentences.repeat_interleave(width))
            vocabulary = log_probs.shape[1]
            totals = log_probs.add_(scores.view(-1, 1)).view(len(sentences), -1)
            # At most `beam` candidates end here, so twice as many always leave enough that go on.
            scores, choices = totals.topk(min(2 * beam, totals.shape[1]))
            tokens = choices % vocabulary
            parents = choices // vocabulary + width * torch.arange(len(sentences), device=source.device)[:, None]
            ending = ((tokens == constraints.eos_id) & scores.isfinite())[:, :beam].nonzero(as_tuple=True)
            for sentence, score, text in zip(
                sentences[ending[0]].tolist(), scores[ending].tolist(), hypotheses[parents[ending], 1:].tolist()
            ):
                ended[sentence].append((score / (step + 1) ** length_penalty, text))
            scores, going_on = scores.masked_fill(tokens == constraints.eos_id, -math.inf).topk(
                min(beam, scores.shape[1])
            )
            leaders = (scores[:, 0] / (step + 1) ** length_penalty).tolist()
            open_rows = [row for row, s in enumerate(sentences.tolist()) if not _settled(ended[s], leaders[row], beam)]
            if not open_rows:
                break
            rows = torch.tensor(open_rows, device=source.device)
            parents, tokens = (x.gather(1, going_on)[rows].flatten() for x in (parents, tokens))
            decoder.select(parents, rows if len(rows) < len(sentences) else None)
            hypotheses, scores, sentences = (
                torch.cat([hypotheses[parents], tokens[:, None]], 1),
                scores[rows],
                sentences[rows],
            )
    return [sorted(own, reverse=True)[:beam] for own in ended]


def _settled(ended: list[tuple[float, list[int]]], leader: float, beam: int) -> bool:
    """Whether enough hypotheses have ended, and the best that goes on is not ahead of them all."""
    return not leader > -math.inf or (len(ended) >= beam and leader <= max(ended)[0])
