"""Compare hard problems with dense float64 solutions: python bench/search [KIND ...]

A result is right if it is within a tolerance of the dense one. It is flagged if it did not
converge, is too loose, or is a derivative of NaN. Otherwise it is silently wrong, and the exit
status is 1.
"""

import argparse
import sys

import jax
from kinds import KINDS, search
from problems import settings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kinds", nargs="*", help=", ".join(KINDS))
parser.add_argument("--count", type=int, default=10, help="problems for each setting")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--only", nargs="*", default=[], help="words of a setting, such as cg")
parser.add_argument("--verbose", action="store_true", help="print every problem")
given = parser.parse_args()
if unknown := set(given.kinds) - set(KINDS):
    parser.error(f"unknown kinds: {sorted(unknown)}")
jax.config.update("jax_enable_x64", True)
chosen, wrong = [one for one in settings() if set(given.only) <= set(map(str, one))], False
for kind in given.kinds or KINDS:
    for key, count in sorted(search(kind, chosen, given.count, given.seed, given.verbose).items()):
        print(kind, *key, count, sep="\t", flush=True)
        wrong |= key[1] == "silently wrong"
sys.exit(wrong)
