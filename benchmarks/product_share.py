"""How near a training step comes to the machine's rate of matrix products, with the two timed in turns."""

import torch
from common import in_turns, parser, table
from steps import stepper

from transept.core.nn.linear import product
from transept.core.nn.native.library import plain_kernels
from transept.profiling.flops import flop_counter, product_rate

SIDE, STEPS = 2048, 2


def main() -> None:
    flags = parser(__doc__, "Multi30k's folder")
    flags.add_argument("--shape", choices=("tiny", "small"), default="small")
    flags.add_argument("--rounds", type=int, default=7)
    args = flags.parse_args()
    driven = stepper(datapath=args.data, model_type=args.shape, vocab_size=8000, batch_size=2048)

    def train() -> None:
        driven.loader.state = None  # the same batches every time
        for number in range(STEPS):
            driven.step(number, 0.1)

    with plain_kernels(), flop_counter() as counter:
        train()
    square, count = torch.randn(SIDE, SIDE), max(1, counter.get_total_flops() // (2 * SIDE**3))

    def multiply() -> None:
        for _ in range(count):
            product(square, square)

    seconds = in_turns({"steps": train, "products": multiply}, args.rounds)
    achieved = counter.get_total_flops() / seconds["steps"]
    rates = {
        "the products of a training step, over its whole time": achieved,
        f"products of side {SIDE}, for as many operations": count * 2 * SIDE**3 / seconds["products"],
        "the fastest single product, as `-profile` measures it": product_rate(square.device, square.dtype, product),
    }
    rows = ([name, f"{rate / 1e9:.0f}", f"{achieved / rate:.0%}"] for name, rate in rates.items())
    table([args.shape, "GFLOP/s", "the step's share of it"], rows)


if __name__ == "__main__":
    main()
