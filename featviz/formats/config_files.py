"""Where `conf/` is: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_IS_WHEEL = (_PACKAGE / "conf" / "config.yaml").is_file()
CONF = (_PACKAGE if _IS_WHEEL else _PACKAGE.parent) / "conf"
