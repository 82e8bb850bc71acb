"""python -m trtfuse.models [NAME -o FILE]"""

import argparse
import shutil
import sys
from pathlib import Path

from trtfuse.errors import Error, one_line
from trtfuse.files import replacing
from trtfuse.onnx_model.read import locate, read_model

from . import MODELS, Reference


def fetch(model: Reference, path: Path) -> None:
    if model.loader is None:
        with replacing(path) as temporary:
            shutil.copyfile(locate(model.repository), temporary)
        return
    try:
        import transformers

        from .export import export
    except ImportError as error:
        raise Error(f"exporting needs {error.name}; install trtfuse's `export` extra") from None
    try:
        loaded = getattr(transformers, model.loader).from_pretrained(
            model.repository, attn_implementation=model.attention, dtype="float32"
        )
    except OSError as error:
        raise Error(f"cannot download {model.repository} from Hugging Face: {one_line(error, 200)}") from None
    loaded.config.use_cache = False
    read_model(export(loaded, model.inputs)).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m trtfuse.models", description="List or fetch the reference models.")
    parser.add_argument("name", nargs="?", choices=MODELS)
    parser.add_argument("-o", "--output", type=Path, help="default: NAME.onnx")
    args = parser.parse_args()
    if args.name is None:
        for model in MODELS.values():
            print(f"{model.name:14} {model.repository:42} {'exported here' if model.loader else 'downloaded as ONNX'}")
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
