"""All that the release offered is still there. More may be added."""

from harness.support import REPOSITORY, TOOLS
from release import surface
from release.projects import HERE, read_json, unpack

RELEASE = read_json(HERE / "surface.json")


def test_every_study_key_is_still_there_with_its_default():
    keys, old = surface.study_keys(REPOSITORY), RELEASE["study_keys"]
    assert {path: keys.get(path) for path in old} == old


def test_every_command_still_has_its_flags(tmp_path):
    def spelled(flags):
        return {f"{command} {flag}" for command in flags for flag in flags[command]}

    flags = surface.flags(TOOLS / "crosstrain", tmp_path, unlisted=["stage"])
    assert spelled(RELEASE["flags"]) - spelled(flags) == set()


def test_every_make_target_is_still_there():
    assert set(RELEASE["make_targets"]) - set(surface.make_targets(REPOSITORY)) == set()


def test_every_rule_is_still_there(tmp_path):
    rules = surface.rules(TOOLS / "crosstrain", unpack("interrupted", tmp_path))
    assert set(RELEASE["rules"]) - set(rules) == set()


def test_every_profile_is_still_there():
    assert set(RELEASE["profiles"]) - set(surface.profiles(REPOSITORY)) == set()
