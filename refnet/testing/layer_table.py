"""Update the table of layers: python -m refnet.testing.layer_table docs/layers.md"""

import inspect
import sys
from pathlib import Path

from refnet._util.files import write_atomically
from refnet.core.registry import LAYERS
from refnet.testing.operators import all_specs
from refnet.testing.spec import Spec

HEADINGS = ("registry name", "constructor", "PyTorch", "Caffe", "FLOPs")


def with_current_table(page: str) -> str:
    """The page with a fresh table in place of the one that starts with HEADINGS."""
    before, heading, rest = page.partition(_row(*HEADINGS))
    if not heading:
        raise ValueError(f"the page has no table that starts with {_row(*HEADINGS)}")
    _, blank_line, after = rest.partition("\n\n")
    lines = [heading, "|---" * len(HEADINGS) + "|", *map(_row_of, all_specs().values())]
    return before + "\n".join(lines) + blank_line + after


def _row_of(spec: Spec) -> str:
    pytorch, caffe, flops, remark = spec.docs
    constructor = f"`{_constructor(LAYERS[spec.name])}`{remark}"
    return _row(f"`{spec.name}`", constructor, pytorch, caffe, flops)


def _constructor(cls: type) -> str:
    """The call without its keyword-only options, which the page describes below the table."""
    arguments = [
        name if parameter.default is parameter.empty else f"{name}={parameter.default!r}"
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    ]
    return f"{cls.__name__}({', '.join(arguments)})".replace("'", '"')


def _row(*cells: str) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    path = Path(sys.argv[1])
    write_atomically(path, with_current_table(path.read_text("utf-8")).encode())
