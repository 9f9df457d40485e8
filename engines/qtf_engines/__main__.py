"""`python -m qtf_engines build | verify | bench`, in a deploy folder on the vehicle."""

import argparse
import json
import logging
import signal
import sys
from pathlib import Path

from qtf_engines.backends import BACKENDS
from qtf_engines.bench import Timings, bench
from qtf_engines.build import build, describe_build
from qtf_engines.deployment import MANIFEST_FILE, Deployment
from qtf_engines.errors import QtfError
from qtf_engines.verify import Verdict, verify_stages

_COMMANDS = {
    "build": "Build the TensorRT engine for this machine, unless the one that is there fits.",
    "verify": "Run the stored frames through every backend that works here, and compare.",
    "bench": "Time each part of a frame, in int8, fp16 and fp32.",
}


def _arguments() -> argparse.Namespace:
    home = Path(__file__).parent.parent
    parser = argparse.ArgumentParser(prog="python -m qtf_engines")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        default = home if (home / MANIFEST_FILE).exists() else Path()
        command.add_argument("folder", nargs="?", type=Path, default=default, help="the deploy folder")
        command.add_argument("--json", action="store_true", help="print one JSON object in place of the summary")
        if name == "bench":
            command.add_argument("--backend", choices=BACKENDS, help="default: the first that works here")
            command.add_argument("--frames", type=int, help="default: 200, or as many as take ten seconds")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))  # so that temporary files are removed
    logging.basicConfig(format="%(message)s")
    logging.getLogger("qtf_engines").setLevel(logging.INFO)
    result: Verdict | Timings
    try:
        deployment = Deployment(arguments.folder)
        if arguments.command == "build":
            build(deployment)
            built = {key: deployment.manifest[key] for key in ("engine", "host_check")}
            print(json.dumps(built) if arguments.json else "\n".join(describe_build(deployment.manifest)))
            return
        if arguments.command == "verify":
            result = Verdict(list(verify_stages(deployment)))
        else:
            result = bench(deployment, arguments.backend, arguments.frames)
    except (QtfError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(json.dumps(result.summary()) if arguments.json else result)
    if isinstance(result, Verdict) and result.failure:
        sys.exit(1)


if __name__ == "__main__":
    main()
