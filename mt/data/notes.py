"""What a reader passed over in a file. It is plain data, so that a run with a warm cache can report it too."""

from dataclasses import dataclass, field

from transept.core.runtime.log import log


@dataclass
class Notes:
    rows: dict[str, list[int]] = field(default_factory=dict)  # for each reason, the count and the first line
    warnings: list[str] = field(default_factory=list)

    def passed_over(self, reason: str, line: int) -> None:
        self.rows.setdefault(reason, [0, line])[0] += 1

    def report(self, name: str) -> None:
        counts = [
            f"{count:,} {reason}s (from line {line})" if count > 1 else f"1 {reason} (line {line})"
            for reason, (count, line) in sorted(self.rows.items(), key=lambda item: item[1][1])
        ]
        if counts:
            log.info(f"{name}: passed over {', '.join(counts)}.")
        for warning in self.warnings:
            log.warning(f"{name} {warning}")
