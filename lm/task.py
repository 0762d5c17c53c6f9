"""Language modelling, as the trainer sees it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from transept.core.attention import attention_backend
from transept.core.attention.adaptive import span_metrics
from transept.core.data.cache import digest
from transept.core.data.config import DataConfig
from transept.core.data.datasets import IN_PYTHON, locate_data
from transept.core.data.tokenizers import Tokenizer
from transept.core.errors import UserError
from transept.core.runtime.log import log
from transept.core.runtime.ranks import Ranks, share_of
from transept.core.settings import Settings
from transept.core.training.task import Batch, Task, Work
from transept.lm.corpus import open_corpus, split_text
from transept.lm.language_model import LanguageModel
from transept.lm.model import Decoder, Memory, build_model
from transept.lm.recipes import with_model_type, with_task_defaults
from transept.lm.scoring import score_stream
from transept.lm.streams import decode_text, text_tokenizer, tokenize
from transept.lm.windows import WindowPlan, window_batch


class LanguageTask(Task):
    def __init__(
        self, settings: Settings, tokenizers: list[Tokenizer] | None, ranks: Ranks, text: str | None = None
    ) -> None:
        """The corpus is `text` if it is given, and otherwise the one that the settings name."""
        s, self.ranks = with_task_defaults(settings), ranks
        data = s.select(DataConfig)
        path = locate_data(data, bool(s.resume)) if text is None else None
        if text is None and path is None:
            log.info("No data was given and there is no data/ folder: training on the built-in synthetic sample.")
        self.label, splits = (
            open_corpus(path, data) if text is None else ("a text given in Python", split_text(text, data))
        )
        if "train" not in splits:
            raise UserError(f"{path} has no train.txt. Add one, or give -datapath one file, which is then split.")
        if path and not s.dataset:
            s = replace(s, datapath=str(path.resolve()))
        elif text is not None:
            s = replace(s, datapath=IN_PYTHON, dataset="")
        self.tokenizers = tokenizers or [text_tokenizer(splits["train"], data)]
        self.train, self.valid = (tokenize(splits[name], self.tokenizers[0]) for name in ("train", "valid"))
        counts = f"{len(self.train):,} training and {len(self.valid):,} validation tokens"
        log.info(f"{self.label}: {counts}, and a vocabulary of {len(self.tokenizers[0]):,}.")
        self.fingerprint = digest(self.train.key, self.valid.key)
        self.settings = s = with_model_type(s, len(self.train), ranks.device)
        with torch.device("meta"):
            remembers = attention_backend(s)(s, causal=True).memory_length() > 0
        self.plan = WindowPlan(self.train, s, lanes=remembers or s.ext_len > 0)
        if self.plan.rows < ranks.size:
            raise UserError(
                f"A batch has {self.plan.rows} sequences, too few for {ranks.size} ranks. Raise -batchSize."
            )
        self.steps_per_epoch, self.largest_batch = len(self.plan), (self.plan.rows, s.context + s.ext_len)
        self.rows = share_of(self.plan.rows, ranks.rank, ranks.size)
        self.memory: Memory = []  # of this rank's rows
        self._next: list[Memory] = []  # of each micro-batch of the step under way
        self._row = 0

    def build_model(self) -> Decoder:
        return build_model(self.settings, self.tokenizers)

    def load(self, epoch: int, index: int, split: int) -> Work:
        s, starts = self.settings, self.plan.starts(epoch, index)[self.rows]
        extra = min(s.ext_len, index * s.context)
        batches = [
            window_batch(self.train, part, s.context, extra) for part in np.array_split(starts, min(split, len(starts)))
        ]
        return Work(batches, self.plan.rows * s.context)

    def start_step(self, index: int) -> None:
        self._next, self._row = [], 0
        if index == 0:
            self.memory = []

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        (tokens,) = batch.inputs
        assert tokens is not None
        hidden, memory = model(
            tokens, [layer[self._row : self._row + len(tokens)] for layer in self.memory], self.settings.ext_len
        )
        self._next.append(memory)
        self._row += len(tokens)
        return hidden

    def finish_step(self) -> None:
        self.memory.clear()  # first, as it can be gigabytes
        self.memory += [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*self._next)]
        self._next = []

    def validate(self, model: Decoder, max_batches: int) -> dict[str, Any]:
        return score_stream(model, self.valid, self.settings, self.ranks, max_batches) | span_metrics(model)

    def samples(self, model: Decoder) -> list[dict[str, str]]:
        prompt = decode_text(self.tokenizers[0], self.valid.tokens[1:17].tolist())
        continuation = LanguageModel(model, self.tokenizers[0], self.settings).generate(prompt, 64)
        return [{"prompt": prompt, "continuation": continuation}]

    def state_dict(self) -> dict[str, Any]:
        shares = self.ranks.gather([layer.cpu() for layer in self.memory])
        return {"memory": [torch.cat(parts) for parts in zip(*shares)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.memory = [layer[self.rows].to(self.ranks.device) for layer in state["memory"]]
