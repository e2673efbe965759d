"""Sphinx's settings. From the repository's root: sphinx-build -W -c docs . build/site

The site is laid out as the repository is, so that the same links work in both.
"""

import re
import sys
from itertools import groupby
from pathlib import Path

sys.path.append(str(Path(__file__).parent / "_ext"))

project = html_title = "refnet"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.viewcode", "mathml", "notebook_pages"]
root_doc = "docs/index"
include_patterns = [
    "*.md",
    "docs/*.md",
    "docs/reference/*.md",
    "tutorials/*.*",
    "tutorials/puzzles/*.*",
    "refnet/datasets/CREDITS.md",
]
smartquotes = False  # They would curl the quotes of options, such as approximate="tanh".

html_theme = "furo"
html_theme_options = {"top_of_page_buttons": []}
html_show_copyright = False
html_copy_source = False
html_math_renderer = "mathml"
html_static_path = ["_static"]
html_css_files = [("site.css", {"priority": 900})]  # after the theme's and MyST-NB's
html_extra_path = ["_extra"]  # The site's root leads to the landing page.

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # The stored outputs are shown. tutorials/run.py is what checks them.
nb_merge_streams = True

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
autodoc_typehints = "none"  # Python expands an alias such as ArrayLike to several lines.
toc_object_entries_show_parents = "hide"


def as_restructured_text(app, what, name, obj, options, lines):
    """Indented lines and columns are shown as they stand, and * and | belong to formulas."""
    converted = []
    for is_laid_out, group in groupby(lines, key=lambda line: bool(re.match(r" |\S+  ", line))):
        if is_laid_out:
            converted += ["", ".. code-block:: text", "", *(f"    {line}" for line in group), ""]
        else:
            converted += [re.sub(r"(`.*?`)|[*|]", lambda m: m[1] or f"\\{m[0]}", s) for s in group]
    lines[:] = converted


def setup(app):
    app.connect("autodoc-process-docstring", as_restructured_text)
