"""Unpack a zip or a tar so that nothing lands outside its folder or fills the disk."""

import gzip
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import IO, Self

from crosstrain.errors import CrosstrainError

MAX_UNPACKED_BYTES = 500 * 10**9
MAX_MEMBERS = 20_000_000
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError),
    *(EOFError, NotImplementedError),
)


def check_room(origin: Path, size: int, folder: Path) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise CrosstrainError(
            f"{origin}: unpacks to {size / 1e9:,.0f} GB; the limit is "
            f"{MAX_UNPACKED_BYTES / 1e9:,.0f} GB"
        )
    if size > (free := shutil.disk_usage(folder).free):
        raise CrosstrainError(
            f"{origin}: unpacks to {size / 1e9:,.1f} GB, but the disk has {free / 1e9:,.1f} GB free"
        )


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(262)
    packed = (b"PK\x03\x04", b"PK\x05\x06", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
    return start.startswith(packed) or start[257:] == b"ustar"


def unpack(archive: Path, folder: Path, encoding: str | None = None) -> list[str]:
    """Unpack, and return any warnings. `encoding` is for names that do not state theirs."""
    if not is_archive(archive):
        raise CrosstrainError(f"{archive}: expected a folder, or a zip or a tar of one")
    folder.mkdir()
    writer = _Writer(archive, folder)
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    try:
        (_unzip if is_zip else _untar)(archive, writer, encoding)
        writer.make_links()
    except UnicodeDecodeError:
        raise CrosstrainError(
            f"{archive}: its names are not {encoding or 'UTF-8'}; name their `encoding`"
        ) from None
    except _DAMAGE as error:
        cause = str(error).splitlines()[0].rstrip(":") if str(error) else "it ends early"
        raise CrosstrainError(
            f"{archive}: truncated, damaged or not a zip or tar ({cause})"
        ) from None
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        name = os.path.relpath(error.filename2 or error.filename, folder)
        raise CrosstrainError(f"{archive}: two of its members clash at {name}") from None
    if not (name := writer.doubtful_name):
        return []
    return [
        f'{archive} does not say how its names are encoded; if "{name}" is garbled, name their '
        "`encoding`, such as gbk or shift_jis"
    ]


class _Writer:
    def __init__(self, archive: Path, folder: Path) -> None:
        self._archive, self._folder = archive, folder.resolve()
        self.doubtful_name = ""
        self.links: list[tuple[str, str]] = []
        self._bytes = self._members = 0

    def expect(self, members: int, size: int) -> None:
        self._members += members
        self._bytes += size
        if self._members > MAX_MEMBERS:
            raise CrosstrainError(
                f"{self._archive}: an archive has at most {MAX_MEMBERS:,} members"
            )
        # What is already unpacked counts against the limit, but no longer needs free space.
        is_over = self._bytes > MAX_UNPACKED_BYTES
        check_room(self._archive, self._bytes if is_over else size, self._folder)

    def place(self, name: str) -> Path:
        name = name.replace("\\", "/")
        if re.match(r"/|[A-Za-z]:/", name) or ".." in name.split("/"):
            raise self._escape(name)
        return self._folder / name

    def add_file(self, name: str, content: IO[bytes]) -> None:
        path = self.place(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with content, path.open("wb") as file:
            shutil.copyfileobj(content, file)

    def make_links(self) -> None:
        """Links come last, so that no file is ever written through one."""
        for name, target in self.links:
            path = self.place(name)
            self._check_inside(path.parent, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(target)
        for name, target in self.links:
            self._check_inside(self.place(name), f"{name} -> {target}")

    def _check_inside(self, path: Path, name: str) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(self._folder):
            raise self._escape(name)

    def _escape(self, name: str) -> CrosstrainError:
        return CrosstrainError(
            f'{self._archive}: the member "{name}" leads outside the archive; pack the folder '
            "again, with relative paths and with files in place of links"
        )


def _unzip(archive: Path, writer: _Writer, encoding: str | None) -> None:
    with zipfile.ZipFile(archive, metadata_encoding=encoding) as packed:
        members = packed.infolist()
        writer.expect(len(members), sum(member.file_size for member in members))
        for member in members:
            name = member.filename
            if not (member.flag_bits & 0x800 or encoding):
                try:
                    # macOS writes UTF-8 names without setting the flag that says so.
                    name = name.encode("cp437").decode()
                except UnicodeError:
                    writer.doubtful_name = writer.doubtful_name or name
            if member.flag_bits & 1:
                raise CrosstrainError(f"{archive}: needs a password; unpack it yourself")
            if name.endswith(("/", "\\")):
                writer.place(name).mkdir(parents=True, exist_ok=True)
            elif stat.S_ISLNK(member.external_attr >> 16):
                with packed.open(member) as link:
                    writer.links.append((name, os.fsdecode(link.read(4096))))
            else:
                writer.add_file(name, packed.open(member))


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end, and loses the rest."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def _untar(archive: Path, writer: _Writer, encoding: str | None) -> None:
    with tarfile.open(archive, tarinfo=_StrictHeader, encoding=encoding or "utf-8") as packed:
        while member := packed.next():
            packed.members.clear()  # type: ignore[attr-defined]
            writer.expect(1, member.size)
            if member.isdir():
                writer.place(member.name).mkdir(parents=True, exist_ok=True)
            elif member.issym():
                writer.links.append((member.name, member.linkname))
            elif member.islnk():
                writer.links.append((member.name, str(writer.place(member.linkname))))
            elif member.isfile() and (content := packed.extractfile(member)):
                writer.add_file(member.name, content)
        # The compressor's checksum is only compared at the very end.
        while packed.fileobj and packed.fileobj.read(1 << 20):
            pass
