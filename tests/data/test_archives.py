import io
import shutil
import stat
import tarfile
import zipfile

import pytest
from data.originals import original, prepared, refusal, write_folder

from crosstrain.data.sources import archives

ORIGINAL = original()


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "source/photos", ORIGINAL)


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_an_archive_gives_the_dataset_of_its_folder(tmp_path, root, format, wrapped):
    archive = shutil.make_archive(tmp_path / "photos", format, root.parent if wrapped else root)
    prepared(tmp_path, folder=archive).assert_holds(ORIGINAL)


def test_a_zip_from_a_mac_or_from_windows_gives_the_same_dataset(tmp_path):
    root = write_folder(tmp_path / "photos", ORIGINAL, ("cat", "xx"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in root.rglob("*.png"):
            name = str(path.relative_to(tmp_path))
            archive.writestr(name.replace("/", "\\"), path.read_bytes())
            archive.writestr(f"__MACOSX/{name}", b"\0\5\26\7")
    # UTF-8 without the flag that says so, which zipfile cannot be asked to write.
    content = (tmp_path / "a.zip").read_bytes().replace(b"\\xx\\", "\\é\\".encode())
    (tmp_path / "a.zip").write_bytes(content)
    prepared(tmp_path, folder=tmp_path / "a.zip").assert_holds(ORIGINAL, ("cat", "é"))


def test_links_within_a_tar_are_followed(tmp_path, root):
    (root / ".store").mkdir()
    (root / "train/cat/000.png").rename(root / ".store/a")
    (root / "train/cat/000.png").symlink_to("../../.store/a")
    (root / ".store/b").hardlink_to(root / "train/cat/001.png")
    archive = shutil.make_archive(tmp_path / "photos", "tar", root)
    prepared(tmp_path, folder=archive).assert_holds(ORIGINAL)


def write_tar(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member, io.BytesIO())
    return path


FILE, LINK, HARD = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


@pytest.mark.parametrize(
    "members",
    [
        [("../../../../outside/a.png", FILE, "")],
        [("..\\..\\..\\..\\outside\\a.png", FILE, "")],
        [("{outside}/a.png", FILE, "")],
        [("cat", LINK, "{outside}")],
        [("cat", LINK, "{outside}"), ("cat/a.png", FILE, "")],
        [("cat", LINK, "{outside}"), ("cat/deep/a.png", LINK, "b")],
        [("cat/a.png", HARD, "{outside}/a.png")],
        [("here", LINK, "."), ("cat", LINK, "here/..")],
    ],
)
def test_no_member_of_a_tar_lands_or_leads_outside(tmp_path, members):
    outside = tmp_path / "outside"
    outside.mkdir()
    filled = [(n.format(outside=outside), k, t.format(outside=outside)) for n, k, t in members]
    message = refusal(tmp_path, folder=write_tar(tmp_path / "a.tar", *filled))
    assert "leads outside the archive" in message or "clash at cat" in message
    assert not list(outside.iterdir())


@pytest.mark.parametrize(("name", "mode"), [("../../../../a.png", 0), ("cat", stat.S_IFLNK)])
def test_no_member_of_a_zip_lands_or_leads_outside(tmp_path, name, mode):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        member = zipfile.ZipInfo(name)
        member.external_attr = mode << 16
        archive.writestr(member, str(tmp_path))
    assert "leads outside the archive" in refusal(tmp_path, folder=tmp_path / "a.zip")
    assert not (tmp_path / "a.png").exists()


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_half_an_archive_is_refused(tmp_path, root, format):
    archive = tmp_path / shutil.make_archive(tmp_path / "photos", format, root)
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    assert f"{archive}: truncated" in refusal(tmp_path, folder=archive)


def test_a_tar_cut_between_two_members_is_refused(tmp_path, root):
    archive = tmp_path / shutil.make_archive(tmp_path / "photos", "tar", root)
    with tarfile.open(archive) as packed:
        last = packed.getmembers()[-1].offset
    archive.write_bytes(archive.read_bytes()[:last])
    assert "truncated" in refusal(tmp_path, folder=archive)


def test_a_member_over_the_limit_is_refused_from_its_header(tmp_path):
    member = tarfile.TarInfo("cat/a.png")
    member.size = 10**12
    (tmp_path / "a.tar").write_bytes(member.tobuf(tarfile.GNU_FORMAT))
    assert "1,000 GB; the limit is 500 GB" in refusal(tmp_path, folder=tmp_path / "a.tar")


@pytest.mark.parametrize("format", ["zip", "tar"])
@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [("MAX_UNPACKED_BYTES", 1000, "the limit is"), ("MAX_MEMBERS", 9, "at most 9 members")],
)
def test_limits_count_all_members(tmp_path, root, monkeypatch, format, limit, value, words):
    monkeypatch.setattr(archives, limit, value)
    assert words in refusal(tmp_path, folder=shutil.make_archive(tmp_path / "a", format, root))


def test_a_broken_image_is_named_by_its_place_in_the_archive(tmp_path, root):
    (root / "train/cat/empty.png").touch()
    archive = shutil.make_archive(tmp_path / "photos", "zip", root)
    expected = f"{archive}/train/cat/empty.png: the file is empty"
    assert refusal(tmp_path, folder=archive).splitlines()[0] == expected
    assert prepared(tmp_path, folder=archive, skip_broken=True).manifest.skipped == (expected,)
