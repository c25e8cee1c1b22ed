"""Versioned file formats. A document of an older version goes through a chain of migrations before it is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypeAlias

from explorer.errors import ExplorerError
from explorer.version import __version__

Document: TypeAlias = dict[str, Any]
_DAMAGE = (ExplorerError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True, kw_only=True)
class Format:
    """One kind of file.

    Attributes:
        name: A document has it under "format".
        migrations: The first takes a document from version 1 to 2, and so on. They work on plain JSON, and never
            change once they are released.
        damaged: The error for a damaged file, with a `{path}` and a `{cause}` to fill in.
    """

    name: str
    migrations: tuple[Callable[[Document], Document], ...] = ()
    damaged: str

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def header(self) -> Document:
        return {"format": self.name, "version": self.version, "written_by": __version__}

    def matches(self, document: Any) -> bool:
        return isinstance(document, dict) and document.get("format") == self.name

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A block that encodes a document. A value that its schema would not read back is reported."""
        try:
            yield
        except ValueError as error:
            raise ExplorerError(
                f"this can't be saved: {error}. Check the sizes and rates that it came from."
            ) from error

    @contextmanager
    def reading(self, document: Document, path: str | PathLike[str]) -> Iterator[Document]:
        """Yields the document in the current version. What goes wrong in reading it is reported as damage."""
        version = document.get("version")
        if isinstance(version, int | float) and version > self.version:
            raise ExplorerError(
                f"{path} has format version {version}, newer than the {self.version} that this Explorer reads. "
                "Upgrade Explorer."
            )
        try:
            if version is None or version not in range(1, self.version + 1):
                raise ValueError("it has no format version")
            for migrate in self.migrations[int(version) - 1 :]:
                document = migrate(document)
            yield document
        except _DAMAGE as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
            raise ExplorerError(self.damaged.format(path=path, cause=cause[:200])) from error
