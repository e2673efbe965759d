"""Formulas become MathML as the site is built, so that a browser needs no script to show them."""

from docutils import nodes
from math_core import LatexError, LatexToMathML
from sphinx.util import logging

CONVERTER = LatexToMathML(annotation=True, fancy_error=False)


def write_formula(translator, node):
    is_display = isinstance(node, nodes.math_block)
    try:
        mathml = CONVERTER.convert_with_local_state(node.astext(), displaystyle=is_display)
    except LatexError as error:
        logging.getLogger(__name__).warning("%s, in %s", error, node.astext(), location=node)
    else:
        translator.body.append(mathml)
    raise nodes.SkipNode


def setup(app):
    app.add_html_math_renderer("mathml", (write_formula, None), (write_formula, None))
    return {"parallel_read_safe": True}
