import csv
import io
import json
import re

import msgspec
import pytest
from rich.console import Console

from lab.analysis.predictions import finalize_results
from lab.analysis.result_table import result_tables
from lab.errors import UsageError
from lab.formats.results import read_results
from lab.formats.results_csv import csv_text
from lab.model.counts import Counts
from lab.model.experiment import Experiment, Goal, Published, Ratio
from lab.model.grades import Grade
from lab.model.hazards import Hazard
from lab.model.results import Case, TuningCase
from lab.report import compose, terminal
from lab.report.bottleneck import describe_bottleneck
from lab.report.check_summary import check_summary
from lab.report.document import Answer, Table, Verdict, Verdicts, markdown
from lab.report.experiment_tables import count_table
from lab.report.formatting import speedup_range, speedup_text
from lab.report.write import write_report
from lab.runner.listener import CheckResult
from tests.lab.report.stored_rows import captured_run, predicted_case, several_experiments, sweep, tuning_results
from tests.support import lab, results_of, timed_case


def test_targets_and_published_findings_stand_beside_the_measurement():
    goals = [
        Goal("new", "cuda", 0.5, against=["old"]),
        Goal("new", "cuda", 0.5, against=["old"], where={"n": 1}),
        Goal("new", "cpu", 1, against=["old"]),
    ]
    theirs = Published(
        "Their paper",
        "it halves the time.",
        [Ratio("new", "old", 0.5, crossover="n", per_multiprocessor=128)],
        "theirs is of a whole program",
    )
    experiment = Experiment("toy", name="sweep", baseline="old", goals=goals, published=[theirs])
    report = markdown(compose.full_report(results_of(sweep({1: (10, 4), 2: (10, 16)}, "cuda"), experiment)))
    assert "| 0.40× to 1.6× | missed | n=2 |" in report and "| 0.40× | met |" in report and "| unmeasured |" in report
    assert "new is faster than old at n = 1. The published rule gives a threshold of 16896 for an H100" in report
    lines = [line for line in report.splitlines() if "2.0× faster" in line]
    assert len(lines) == 2 and all("1.2× faster" in line and theirs.scope in line for line in lines)
    on_host = markdown(compose.full_report(results_of(sweep({1: (10, 4), 2: (10, 16)}), experiment)))
    assert "| time | 2.0× faster | theirs is of a whole program |" in on_host and "We find" not in on_host


def test_drift_between_timings_decides_neither_a_target_nor_a_rule():
    cases = sweep({1: (10, 4), 2: (10, 4)})
    cases[3].timing.median_us = 12  # Resumed on a machine three times as slow, beside a baseline that took 30.
    experiment = Experiment("toy", name="sweep", baseline="old", goals=[Goal("new", "cpu", 0.5, against=["old"])])
    report = markdown(compose.full_report(results_of(cases, experiment)))
    assert "| 0.40× | met |" in report and "use new**: 2.5× faster" in report


def test_a_gpu_time_stands_against_its_floor(tmp_path):
    results = results_of(sweep({1: (10, 5)}, "cuda"))
    results.devices["cuda"].copy_gb_per_s, results.devices["cuda"].empty_launch_us = 2000, 1
    results.cases[1].floor_bytes = 4_000_000
    write_report(results, tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "time / bandwidth floor" in page and ">2.5×<" in page and "Nothing ran on a GPU" not in page


def test_users_text_stays_text(tmp_path):
    nasty = "=1+1 <script>x</script> | *b* [l](u) $\\frac{$ @someone ../up"
    cases = [timed_case("old", 2, model=nasty), timed_case(nasty, 1, 2, model=nasty)]
    write_report(results_of(cases, Experiment("toy", name="sweep", question=nasty, baseline="old")), tmp_path)
    page, text = (tmp_path / "report.html").read_text(), (tmp_path / "report.md").read_text()
    assert "<script>x" not in page + text and "&lt;script&gt;" in page and "@someone" not in text
    assert r"\| \*b\* \[l\](u)" in text
    assert 'src="data:image/png' in page and "http" not in page.replace("base64", "").partition("data:")[0]
    assert list(csv.DictReader(io.StringIO(csv_text(cases))))[1]["variant"] == f"'{nasty}"


def test_two_thousand_cases_stay_short_enough_to_paste(tmp_path):
    cases = [
        timed_case(f"v{v}", n + 50 * v + m, n + m if v else None, n=n, m=m)
        for n in range(1, 51)
        for m in range(10)
        for v in range(4)
    ]
    write_report(results_of(cases), tmp_path)
    assert len((tmp_path / "report.md").read_text()) < 6000
    assert (tmp_path / "report.html").read_text().count("<tr>") > 2000 and len(list(tmp_path.glob("*.png"))) == 1


def test_folders_from_several_gpus_stand_side_by_side(tmp_path):
    for name, scale in (("First GPU", 1), ("Second GPU", 3)):
        (tmp_path / name).mkdir()
        results = results_of(sweep({1: (10.0 * scale, 5.0)}, "cuda"), hardware=name)
        (tmp_path / name / "results.json").write_bytes(msgspec.json.encode(results))
    done = lab(tmp_path, "report", "First GPU", "Second GPU", "--out", "out")
    assert "| new | 5.00 µs, 2.0× faster | 5.00 µs, 6.0× faster |" in done.report and len(done.rows) == 4


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 99}', "Upgrade"), ('{"format": 1, "cas', "damaged"), ("[]", "not a result")]
)
def test_unreadable_results_are_named(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_results(tmp_path)


def test_merged_tuning_folders_keep_their_searches(tmp_path):
    for name, winner in (("a", 64), ("b", 128)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "results.json").write_bytes(msgspec.json.encode(tuning_results(winner)))
    done = lab(tmp_path, "report", "a", "b", "--out", "out")
    for text in (done.text, (done.folder / "comment.md").read_text()):
        assert re.search(r"(?s)on predict:h100:a.*dict\(block=64\).*on predict:h100:b.*dict\(block=128\)", text)
    best = json.loads((done.folder / "best.json").read_text())
    assert [(entry["device"], entry["parameters"]["block"]) for entry in best] == [
        ("predict:h100:a", 64),
        ("predict:h100:b", 128),
    ]


@pytest.mark.parametrize("name", ["red\x1b[31m\x00\x07\x9b\u202e", "lone\udcff"])
def test_control_characters_and_lone_surrogates_reach_no_report(tmp_path, name):
    cases = [timed_case("old", 2, model=name), timed_case(name, 1, 2, model=name), captured_run(name)]
    cases[1].timing.steps_us = {name: 0.5, "other": 0.5}
    results = results_of(cases, Experiment("toy", name="sweep", question=name, baseline="old"))
    write_report(results, tmp_path)
    console = Console(file=io.StringIO(), color_system=None)
    terminal.show([*compose.summary(results), Table([name], [[name]], fold=name)], console)
    texts = [(tmp_path / file).read_text() for file in ("comment.md", "report.md", "report.html")]
    for text in (*texts, console.file.getvalue(), markdown([Table([name], [[name]], fold=name)])):
        assert name[:3] in text and text.replace("\n", "").isprintable()
    assert name[:3] in (tmp_path / "kernels.csv").read_text() and csv_text(cases).encode()
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_a_control_character_cannot_hide_markup():
    assert markdown([Table(["\x1b# title"], [["a"]])]).startswith(r"| \# title |")


@pytest.mark.parametrize(("us", "verdict"), [(5.0, "faster"), (9.5, "inconclusive"), (20.0, "slower")])
def test_a_predicted_verdict_follows_from_the_interval(us, verdict):
    results = results_of([predicted_case("old", 10.0), predicted_case("new", us)])
    finalize_results(results)
    assert [case.predicted_verdict for case in results.cases] == ["baseline", verdict]
    assert "90% interval" in markdown(compose.summary(results))


def test_a_report_needs_only_the_grade_of_a_device_that_it_does_not_know():
    cases = sweep({1: (10, 5)}, "cuda")
    for case in cases:
        case.device = "future:0"
    assert "measured on Some GPU" in markdown(compose.full_report(results_of(cases, hardware="Some GPU")))


def test_ratios_are_written_as_people_say_them():
    said = [speedup_text(ratio) for ratio in (0.546, 1.07, 1.001, 9.97, 431.2)]
    assert said == ["1.8× slower", "1.07× faster", "as fast", "10× faster", "431× faster"]
    assert speedup_range(0.4, 0.8) == "1.2 to 2.5× slower" and speedup_range(0.5, 3) == "2.0× slower to 3.0× faster"
    assert describe_bottleneck(predicted_case("v", 2.0).prediction) == "launch overhead dominates (2 short launches)"


@pytest.mark.parametrize(
    "cases", [[timed_case(f"v{n}", 10, 10 if n else None) for n in range(20)], [captured_run(kernels=20)]]
)
def test_each_kind_of_summary_shrinks_until_it_fits(cases):
    def rows(blocks):
        return next((len(block.rows) for block in blocks if isinstance(block, Table)), 0)

    results = results_of(cases)
    assert rows(compose.summary(results)) >= 14
    assert rows(compose.summary(results, fits=lambda blocks: rows(blocks) <= 7)) in (6, 7)
    assert [type(block) for block in compose.summary(results, fits=lambda blocks: False)] == [Answer]


def printed(results, capsys):
    terminal.show(compose.summary(results, terminal.fits_a_screen), terminal.make_console())
    return capsys.readouterr().out


def test_many_experiments_fit_a_screen_and_a_comment_with_their_reasons(capsys):
    results = several_experiments()
    text = printed(results, capsys)
    assert len(text.splitlines()) <= 58 and max(map(len, text.splitlines())) <= 100 and "\x1b" not in text
    comment = compose.comment(results)
    assert len(comment) <= 6000 and comment.startswith("**1 fault found.")
    for each in (" ".join(text.split()), comment):
        assert each.count("4.0× faster than old") == each.count("by 75%: L2 at old.cu:7") == 11
        assert each.count("partly checked (3.2% of blocks)") == 2 and "race on buffer 'y' at racy.cu:1" in each


def test_no_fault_is_cut_to_make_room(capsys):
    results = several_experiments(faulty=70)
    text = " ".join(printed(results, capsys).split())
    comment = compose.comment(results)
    assert all(f"at racy.cu:{n + 1}." in text and f"racy_{n} " in comment for n in range(70))
    assert len(comment) <= 6000 and "partly checked (3.2% of blocks)" in text and "partly checked (3.2%" in comment


def test_a_search_names_the_settings_that_have_each_fault_and_keeps_its_code(capsys):
    results = tuning_results(64)
    for block, hazards in {1: [], 2: [Hazard("race", "k", "y", [], "A race.")]}.items():
        trial = predicted_case("v", 1.0, row_type=TuningCase, stage="search", parameters={"block": block})
        results.cases.append(msgspec.structs.replace(trial, status="wrong", reason=f"Fault {block}.", hazards=hazards))
    text = printed(results, capsys)
    assert "(block=1) on predict:h100: Fault 1." in text and "(block=2) on predict:h100: Fault 2." in text
    assert "V = dict(block=64)" in text


def test_a_long_path_is_not_broken(capsys):
    path = "/" + "folder/" * 20 + "inputs.npz"
    terminal.show([Verdicts([Verdict("wrong", "bad", "v", f"Replay it with {path} again.")])], terminal.make_console())
    assert path in capsys.readouterr().out.split()


def test_two_captures_have_distinct_headings(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "results.json").write_bytes(msgspec.json.encode(results_of([captured_run("app")])))
    headings = re.findall("^#+ .*", lab(tmp_path, "report", "a", "b", "--out", "out").report, re.MULTILINE)
    assert headings == ["# Kernel lab report", "## app on ptx:a", "## app on ptx:b"]


def test_check_prints_a_row_for_variants_with_the_same_outcome_and_its_faults_last(capsys):
    passing = [CheckResult("toy", f"v{n}", device, "ok", "25 examples.", "") for n in range(20) for device in "ab"]
    wrong = CheckResult("toy", "short", "a", "wrong", "y[3] is 0.\n  Failing input: n=4", "")
    terminal.show(check_summary([wrong, *passing]), terminal.make_console())
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 8 and lines[-3].endswith("Failing input: n=4") and lines[-1] == "40 ok, 1 wrong"
    assert "v18, v19 on a and b: 25 examples." in " ".join(" ".join(lines).split())


def test_counts_show_the_speedup_at_another_size_but_not_of_another_model():
    timed = [
        timed_case("old", 10, None, "cuda", model="large", n=8192),
        timed_case("new", 2, 10, "cuda", model="large", n=8192),
    ]
    counted = [
        Case("sweep", "toy", "new", "ptx", {"model": model, "n": 32}, "ok", Grade.COUNTED, counts={"k": Counts(1)})
        for model in ("small", "large")
    ]
    sizes = {"cuda": {"model": "large", "n": 8192}, "ptx": {"n": 32}}
    experiment = Experiment("toy", name="sweep", baseline="old", device=sizes)
    measured, counts = result_tables(results_of(timed + counted, experiment), experiment)
    small, large = count_table(counts, measured, counted).rows
    assert ("5.0× faster" in small, "5.0× faster" in large) == (False, True)


def test_workers_draw_the_same_report_as_one_process(tmp_path, monkeypatch):
    results = results_of(sweep({1: (10, 4)}))
    first = results.experiments.popitem()[1]
    goals = [Goal("new", "cpu", 0.5, against=["old"])]  # Their table has coloured cells.
    results.experiments = {name: msgspec.structs.replace(first, name=name, goals=goals) for name in ("one", "two")}
    results.cases = [
        msgspec.structs.replace(case, experiment=name) for name in ("one", "two") for case in results.cases
    ]
    monkeypatch.setattr("lab.report.write._SECTIONS_PER_WORKER", 1)
    pages = []
    for cores in (1, 2):
        monkeypatch.setattr("lab.support.environment.cores", lambda cores=cores: cores)
        write_report(results, tmp_path)
        pages.append((tmp_path / "report.html").read_text())
    assert pages[0] == pages[1] and pages[0].count("data:image/png") >= 3
