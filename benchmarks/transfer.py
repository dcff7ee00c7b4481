"""How fast a long prompt's pages move from a prefill engine to a decode engine, on one machine.

The time is that of a whole transfer, with its lease. Exits with an error if one fails.
"""

import argparse
import random
import sys

from benchmarks.mixes import random_prompt
from benchmarks.shapes import SHAPES, model_folder
from tests.services.pods import start_split

_TOTALS = "transfer_bytes_total", "transfer_seconds_sum"


def main() -> None:
    epilog = "Other flags go to the engines."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--tokens", type=int, default=30_000, help="in each prompt")
    parser.add_argument("--repeats", type=int, default=4, help="the first also connects the two")
    options, flags = parser.parse_known_args()
    flags = ["--load-format=dummy", "--num-gpu-blocks-override=1024", *flags]
    flags = ["--kv-transfer-timeout=30", *flags]  # A slow transfer has a rate too.

    with model_folder(options.shape) as folder, start_split(folder, *flags) as (pod, metric):
        for repeat in range(options.repeats):
            prompt = random_prompt(random.Random(repeat), options.tokens)
            before = {name: metric(name) for name in _TOTALS}
            list(pod.client.generate(prompt, max_tokens=2, ignore_eos=True))
            size, seconds = (metric(name) - before[name] for name in _TOTALS)
            if not size:
                sys.exit("No page has moved.")
            print(f"{size / 1e9:.2f} GB in {seconds * 1e3:.1f} ms: {size / seconds / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
