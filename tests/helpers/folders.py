"""Where the checkout and the test data are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
HELPERS = ROOT / "tests" / "helpers"
DATA = ROOT / "tests" / "data"
CONFIGS = DATA / "configs"
