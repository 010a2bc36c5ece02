import json
import sys
from pathlib import Path

from edgessm.targets.messages import ask
from edgessm.targets.remote import PACKAGE, agent
from edgessm.targets.remote.releases import KEPT, LOCK, Releases, previous_of


def add(folder, version):
    inbox = folder / "inbox"
    for part in ("bundle", "runtime"):
        (inbox / part).mkdir(parents=True)
    (inbox / "bundle/manifest.json").write_text(version)
    with Releases(folder).adding(inbox, Path(sys.executable)) as release:
        return release


def history(folder):
    release = Releases(folder).live
    while release:
        yield (release / "bundle/manifest.json").read_text()
        release = previous_of(release)


def test_old_releases_go_and_other_files_stay(tmp_path):
    (notes := tmp_path / "releases/notes").mkdir(parents=True)
    for version in "abcde":
        add(tmp_path, version)
    assert list(history(tmp_path)) == ["e", "d", "c"]
    assert len(list(tmp_path.glob("releases/*/bundle"))) == KEPT
    assert notes.exists()


def test_the_same_release_again_costs_no_step_of_rollback(tmp_path):
    releases = [add(tmp_path, version) for version in "abbb"]
    assert list(history(tmp_path)) == ["b", "a"]
    assert releases[-2].exists()  # it was live a moment ago, and may be in use


def test_a_release_that_was_rolled_back_is_not_returned_to(tmp_path):
    good, _ = add(tmp_path, "good"), add(tmp_path, "bad")
    Releases(tmp_path).switch_to(good)
    add(tmp_path, "mended")
    assert list(history(tmp_path)) == ["mended", "good"]


def test_a_rollback_needs_only_the_command_line_of_the_earlier_release(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / LOCK).touch()
    earlier, _ = add(folder, "earlier"), add(folder, "later")
    verification = {"passed": {"native": [1, 0.0, True]}, "unavailable": {}}
    (earlier / "runtime/edgessm.py").write_text(
        "import sys\n"
        f"assert sys.argv[1:] == ['verify', {str(earlier / 'bundle')!r}, '--json']\n"
        f"print({json.dumps(verification)!r})"
    )
    job = {"job": "rollback", "folder": str(folder), "backends": []}
    (tmp_path / "job.json").write_text(json.dumps(job))
    work = f"import pathlib, {agent.__name__} as agent; agent.work(pathlib.Path())"
    # With -S, the agent has only the standard library, as on a new device.
    only_edgessm = {"PYTHONPATH": str(PACKAGE.parent)}
    result = ask(
        [sys.executable, "-S", "-c", work], lambda _: None, print, cwd=tmp_path, env=only_edgessm
    )
    assert result["verification"] == verification
    assert list(history(folder)) == ["earlier"]
