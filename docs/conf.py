"""Sphinx's settings. From the repository's root: sphinx-build -W -c docs . build/site

The site is laid out as the repository is, so that the same links work in both.
"""

import re
from itertools import groupby

project = html_title = "refnet"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.viewcode"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "tutorials/*.*", "refnet/datasets/CREDITS.md"]
html_theme = "furo"
html_show_copyright = False

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # The stored outputs are shown. tutorials/run.py is what checks them.

default_role = "code"  # Docstrings quote names as Markdown does.
autoclass_content = "both"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    # Inherited methods are shown, such as AdamW.step and GPT2.generate, but not these classes'.
    "inherited-members": "Layer, tuple, BaseException",
    # These tell load_pretrained and check_activations about a model, and are not for its user.
    "exclude-members": "architectures, base_name, config_type, embedding_name, ignored_tensors, "
    "model_type, without_counterpart",
}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True


def as_restructured_text(app, what, name, obj, options, lines):
    """In a docstring, indented lines are shown as they stand, and * and | belong to formulas."""
    converted = []
    for is_indented, group in groupby(lines, key=lambda line: line.startswith(" ")):
        if is_indented:
            converted += ["", ".. code-block:: text", "", *group, ""]
        else:
            converted += [re.sub(r"(`.*?`)|[*|]", lambda m: m[1] or f"\\{m[0]}", s) for s in group]
    lines[:] = converted


def setup(app):
    app.connect("autodoc-process-docstring", as_restructured_text)
