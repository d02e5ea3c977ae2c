"""The hidden tests. The agent's sandbox never has them."""

import sys

sys.path.insert(0, "/work")

from slug import slug  # type: ignore[import-not-found]

CASES = {"Hello, World": "hello-world", "  two  gaps ": "two-gaps", "Crème brûlée": "creme-brulee"}

print(sum(slug(title) == wanted for title, wanted in CASES.items()) / len(CASES))
