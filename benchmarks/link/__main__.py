"""Training on a rate-limited link, against no link and against the peers: `make benchmark-link FLAGS=PART`."""

import os
import sys
from argparse import ArgumentParser

import network
import torch

from . import large, race, steps

PARTS = {"steps": steps, "large": large, "race": race}


def main():
    parser = ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part")
    for name, part in PARTS.items():
        part.add_flags(parts.add_parser(name, help=part.__doc__.partition("\n")[0]).add_argument)
    flags = sys.argv[1:]
    arguments = parser.parse_args(flags if {*flags[:1]} & {*PARTS, "-h", "--help"} else ["steps", *flags])
    os.environ["RUST_LOG"] = "error"  # torchft tells of every round
    network.isolate()
    torch.set_num_threads(1)
    PARTS[arguments.part].run(arguments)


if __name__ == "__main__":
    main()
