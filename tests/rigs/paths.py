"""Where things lie in the checkout."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
RELEASED = CHECKOUT / "tests/released"
"""What the first release stored. Never regenerate it."""
