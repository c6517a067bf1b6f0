"""A folder of images, flat or with one subfolder a class."""

from pathlib import Path

from autotune.errors import InputError
from autotune.workload.data.rows import IMAGE_SUFFIXES, Rows, Wanted


def read_image_folder(folder: Path, wanted: Wanted) -> Rows:
    if wanted.group_required:
        raise InputError(f"{folder} is a folder, which has no `group`. List its images in a table.")
    paths = sorted(
        path.relative_to(folder)
        for entry in folder.iterdir()  # so that a class folder may be a link
        for path in (entry.rglob("*") if entry.is_dir() else [entry])
        if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()
    )
    paths = [path for path in paths if not any(p.startswith((".", "__MACOSX")) for p in path.parts)]
    loose = [path for path in paths if len(path.parts) == 1]
    if loose and len(loose) < len(paths):
        raise InputError(f"{folder} has class folders, but {loose[0]} is in none of them.")
    classes = [path.parts[0] for path in paths]
    labelled = not loose and len(set(classes)) > 1
    if wanted.label_required and not labelled:
        raise InputError(f"`label` is set, but {folder} has no class folders.")
    return Rows(
        str(folder), images=[folder / path for path in paths], labels=classes if labelled else None
    )
