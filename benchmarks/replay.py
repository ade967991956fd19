"""How often a seeded reply stays the same when its batch, its cache or its drafts change."""

import argparse

from benchmarks.harness import Body, post, tiller
from benchmarks.workloads import OPENINGS, SMALL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--seeds", type=int, default=4, help="eight replies each")
    parser.add_argument("--tokens", type=int, default=48)
    flags, server_flags = parser.parse_known_args()
    same = {"in a batch": 0, "with drafts": 0}
    with tiller("--model", flags.model, *server_flags) as port:

        def texts(body: Body) -> list[str]:
            return [choice["text"] for choice in post(port, "/v1/completions", body)["choices"]]

        for seed in range(flags.seeds):
            body = {
                "preset": "Balanced",
                "seed": seed,
                "max_tokens": flags.tokens,
                "ignore_eos": True,
                "speculate": "off",
            }
            for opening, batched in zip(OPENINGS, texts(body | {"prompt": OPENINGS}), strict=True):
                [alone] = texts(body | {"prompt": opening})
                same["in a batch"] += batched == alone
                same["with drafts"] += texts(body | {"prompt": opening, "speculate": "gs-jacobi"}) == [alone]
    for name, count in same.items():
        print(f"The same {flags.tokens} tokens {name} as alone: {count} of {flags.seeds * len(OPENINGS)}")


if __name__ == "__main__":
    main()
