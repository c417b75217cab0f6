"""The examples in the README and the docs, run as they are printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from lab.formats.experiments import read_experiment
from lab.nsight import tools
from tests.support import ROOT, environment, lab

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_tutorial_goes_from_one_file_to_a_comment(tmp_path):
    (tmp_path / "norms.py").write_text(blocks("docs/tutorial.md", "python")[0])
    variables = environment()
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    for commands in blocks("docs/tutorial.md", "sh"):
        if "profile" not in commands or tools.find("nsys"):
            done = subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=variables, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    report, comment = (tmp_path / "before" / "report.md").read_text(), (tmp_path / "comment.md").read_text()
    assert "| old | yes | no |" in report and "| rival | yes | yes |" in report and "| 25,600 |" in report
    assert "no regression" in comment and "compiled code is identical" in comment


def test_the_readmes_family_runs(tmp_path):
    (tmp_path / "total.py").write_text(blocks("README.md", "python")[0])
    done = lab(tmp_path, "run", "total.py", "--set", "n=1000")
    assert [row["status"] for row in done.rows] == ["ok"] * 3 and done.row("atomic", "ptx")["atomics"] == "1000"


def test_the_example_experiment_is_valid(tmp_path):
    (tmp_path / "e.toml").write_text(blocks("docs/experiments.md", "toml")[0])
    assert read_experiment(tmp_path / "e.toml").goals
    assert "warp_vote" in lab(tmp_path, "list", "e.toml").text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
