"""Where the tests find their samples, and the project's other files."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
