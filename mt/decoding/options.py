"""How to search, as the user asks for it."""

import math
from dataclasses import dataclass

from transept.core.errors import UserError


@dataclass(frozen=True)
class SearchOptions:
    beam: int = 1
    length_penalty: float = 1.0
    batch_size: int = 0  # in source tokens; 0 suits the device
    max_output_ratio: float = 2.0
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 samples from all tokens
    seed: int = 1
    scored: bool = False  # whether even a beam of 1 must give its hypotheses' scores

    def __post_init__(self) -> None:
        if not 1 <= self.beam <= 1000 or not abs(self.length_penalty) <= 10:
            raise UserError(
                f"-beam is from 1 to 1000 and -lengthPenalty from -10 to 10, not {self.beam} and {self.length_penalty}."
            )
        if self.batch_size < 0:
            raise UserError(f"-batchSize takes 0 or more, not {self.batch_size}.")
        if not 0 < self.max_output_ratio <= 1000:
            raise UserError(f"-maxOutputRatio is above 0 and at most 1000, not {self.max_output_ratio}.")
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and self.seed >= 0):
            raise UserError(
                f"-temperature, -topK and -seed take 0 or more, not {self.temperature}, {self.top_k} and {self.seed}."
            )
        if self.top_k and not self.temperature:
            raise UserError("-topK has no effect at -temperature 0. Leave one out.")
        if self.temperature and (self.beam > 1 or self.scored):
            raise UserError("Sampling draws one translation. Leave out -beam and -nBest, or -temperature and -topK.")
