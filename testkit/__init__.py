"""What tests/ and scripts/ share. It is not in the wheel: an editable install puts the checkout on the path."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
