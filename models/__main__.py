"""python -m trtfuse.models [NAME -o FILE]"""

import argparse
import sys
from pathlib import Path

from trtfuse.errors import Error
from trtfuse.onnx_model.read import read_model
from trtfuse.sources.read import locate

from . import MODELS, Reference


def fetch(model: Reference, path: Path) -> None:
    read_model(locate(model.repository, encoder_only=not model.keeps_head)).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m trtfuse.models", description="List or fetch the reference models.")
    parser.add_argument("name", nargs="?", choices=MODELS)
    parser.add_argument("-o", "--output", type=Path, help="default: NAME.onnx")
    args = parser.parse_args()
    if args.name is None:
        for model in MODELS.values():
            print(f"{model.name:14} {model.repository}")
        return
    path = args.output or Path(f"{args.name}.onnx")
    try:
        fetch(MODELS[args.name], path)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    print(f"Wrote {path}. Check it with: trtfuse check {path} --expect {MODELS[args.name].counts}")


if __name__ == "__main__":
    main()
