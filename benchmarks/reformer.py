"""A Reformer's training step beside reformer-pytorch: 12 layers, d=512, length 4,096, fp32, no dropout, Adafactor."""

import json
import tempfile
from pathlib import Path

from common import parser, peer_python, run, table, transept

PEER = """
import json, resource, sys, time, torch
from reformer_pytorch import ReformerLM

model = ReformerLM(259, 512, 12, 4096, heads=8, bucket_size=64, n_hashes=int(sys.argv[1]), causal=True,
                   ff_chunks=1, weight_tie_embedding=True, absolute_position_emb=True)
optimizer, tokens, times = torch.optim.Adafactor(model.parameters()), torch.randint(259, (1, 4097)), []
for _ in range(1 + int(sys.argv[2])):
    start = time.perf_counter()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:]).backward()
    optimizer.step()
    times.append(time.perf_counter() - start)
print(json.dumps([sum(times[1:]) / len(times[1:]), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))
"""


def main() -> None:
    flags = parser(__doc__, "any text of a megabyte or more")
    flags.add_argument("--steps", type=int, default=2, help="timed steps, after one that warms up")
    args = flags.parse_args()
    python, rows = peer_python("reformer", ["reformer-pytorch==1.4.4", "numpy"]), []
    for rounds in (2, 8):
        with tempfile.TemporaryDirectory() as scratch:
            summary = transept(
                *(
                    "train",
                    "-config",
                    f"reformer-{rounds}-rounds",
                    "-datapath",
                    args.data,
                    "-trainMode",
                    "none",
                    "-dropout",
                    0,
                ),
                *(
                    "-maxSteps",
                    1 + args.steps,
                    "-logEvery",
                    1,
                    "-validBatches",
                    1,
                    "-devices",
                    "cpu",
                    "-outDir",
                    scratch,
                ),
            )
            records = [json.loads(line) for line in (Path(scratch) / "metrics.jsonl").read_text().splitlines()]
        ours = sum(4096 / record["tokensPerSecond"] for record in records[1:-1]) / args.steps
        theirs, peak = json.loads(run(python, "-c", PEER, rounds, args.steps).stdout)
        rows.append(
            [
                rounds,
                f"{ours:.1f}",
                f"{theirs:.1f}",
                f"{theirs / ours:.2f}",
                f"{summary['peakMemoryBytes'] / 2**20:,.0f}",
                f"{peak / 2**20:,.0f}",
            ]
        )
    table(["rounds", "our seconds", "its seconds", "times its speed", "our peak MiB", "its peak MiB"], rows)


if __name__ == "__main__":
    main()
