"""The drift report, as a real browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import edgessm
from edgessm.report.tables import percent
from tests.drifting import drift_with_fault

AWKWARD_NAME = '<img src=x> <b>$a_{$ & "ü".edgessm'
QUIET_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
)
# The report allows no script, so this page looks at it from outside, at two widths.
VIEWER = """<meta charset="utf-8">
<iframe src="report.html" width="1300"></iframe><iframe src="report.html" width="400"></iframe>
<pre></pre>
<script>
const look = ({contentDocument: page}) => ({
  rows: [...page.querySelector("table").rows].map(r => [...r.cells].map(c => c.innerText.trim())),
  images: [...page.images].map(image => [image.alt, image.naturalWidth, image.src.slice(0, 5)]),
  tops: [...page.querySelectorAll("section")].map(section => section.offsetTop),
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  fetched: page.querySelectorAll("script, link, [href]").length,
});
onload = () => document.querySelector("pre").textContent =
  JSON.stringify([...document.querySelectorAll("iframe")].map(look));
</script>"""


@pytest.fixture(scope="module")
def results(int8_bundle, tmp_path_factory):
    awkward = shutil.copytree(int8_bundle, tmp_path_factory.mktemp("names") / AWKWARD_NAME)
    broken = drift_with_fault(int8_bundle, lambda at: np.where(at >= 1234, np.nan, 0), events=3000)
    return [edgessm.drift(awkward, events=3000, budget=0.5), broken]


@pytest.fixture(scope="module")
def seen(results, tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    folder = tmp_path_factory.mktemp("browser")
    edgessm.drift_report(results, folder / "report.html")
    (folder / "viewer.html").write_text(VIEWER)
    flags = [*QUIET_FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # without it, Chromium does not start as root
    command = [chromium, *flags, (folder / "viewer.html").as_uri()]
    page = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()
    wide, narrow = json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", page, re.S)[1]))
    return {"wide": wide, "narrow": narrow}


def test_the_summary_gives_the_figures_and_names_stay_text(seen, results):
    header, *rows = seen["wide"]["rows"]
    good, broken = (dict(zip(header, row, strict=True)) for row in rows)
    assert (good["bundle"], good["verdict"]) == (AWKWARD_NAME, "NO VERDICT")
    assert good["error"] == percent(results[0].error)
    assert (broken["error"], broken["breaks at event"]) == ("not finite", "1,234")
    assert broken["verdict"] == "FAIL"


def test_every_plot_is_drawn_from_the_file_itself(seen):
    titles, widths, schemes = zip(*seen["wide"]["images"], strict=True)
    assert titles.count("State error") == titles.count("State norm") == 2
    assert "Output error, late" in titles
    assert min(widths) > 0
    assert set(schemes) == {"data:"}
    assert seen["wide"]["fetched"] == 0


def test_bundles_stand_side_by_side_and_stack_on_a_phone(seen):
    assert [len(set(seen[width]["tops"])) for width in ("wide", "narrow")] == [1, 2]
    assert seen["wide"]["overflow"] == seen["narrow"]["overflow"] == 0
