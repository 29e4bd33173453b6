"""Write the gallery's files, and never over one of the user's."""

from pathlib import Path

from featviz.errors import FeatvizError
from featviz.gallery.templating import SIGNATURE, assets
from featviz.store.files import write_all
from featviz.store.run import ASSETS, run_files


def check_free(folder: Path) -> None:
    """Refuse a folder in which the gallery would replace something that it didn't write."""
    page = folder / "index.html"
    content = page.read_bytes() if page.is_file() else b""
    taken = [page] if content and SIGNATURE not in content else []
    copies = [folder / ASSETS / name for name in assets()]
    if not content and any(path.exists() for path in copies) and not any(run_files(folder)):
        taken += [path for path in copies if path.exists()]
    if taken:
        raise FeatvizError(
            f"the gallery would replace '{taken[0]}', which featviz didn't write.",
            f"Choose a folder of its own, such as out={folder / 'featviz'}",
        )


def write_index(folder: Path, page: str) -> None:
    # Each level has its own copy, so that any folder can be sent on alone.
    for name, content in assets().items():
        put(folder / ASSETS / name, content)
    put(folder / "index.html", page.encode())


def put(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        write_all({path: content}, path.parent, durable=False)
