"""The compiler's data: expressions, graphs and loops, with their builders, printers and reference meaning."""

from tilewright.ir import expr  # noqa: F401  (first, as its operators tie the package together)
