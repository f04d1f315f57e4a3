"""The report, as a block and as an option of `run`."""

import re
import threading
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._report import tally
from tests.support import run_python

SCRIPT = """\
import os, sys, torch
os.chdir("/")
x = torch.ones(50, 50) + torch.eye(50)
for step in range(20):
    middle = x.median()  # </code><script>alert("é")</script> &amp;
for step in range(200):
    total = (x * step).sum().item()
for dtype in (torch.float32, torch.float64):
    print(torch.ones(9, dtype=dtype).erfc().frac().tolist()[0] > 0)
sys.exit(3)
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text.append(data)


def test_it_names_a_fallback_a_read_in_a_loop_and_a_recompile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "<b>job.py").write_text(SCRIPT, "utf-8-sig", newline="\r\n")
    arguments = "-m", "eagerbackend", "run", "--report-file", "page.html", "<b>job.py"
    done = run_python(*arguments, check=False, EAGERBACKEND_CACHE_DIR=tmp_path / "cache")
    assert (done.returncode, done.stdout) == (3, "True\nTrue\n"), done.stderr
    lines = SCRIPT.splitlines()
    for kind, number, count, why in (
        ("fallback", 5, 20, "there is no rule for it"),
        ("flush", 7, 200, "read"),
        ("recompile", 9, 1, "new dtypes"),
    ):
        entry = rf"^{kind} at \S*job.py:{number}: {count} x, .*\n +(.*)\n +why: {why}.*\n +try: \w"
        assert re.search(entry, done.stderr, re.MULTILINE)[1] == lines[number - 1].strip()
    page = Page(tmp_path / "page.html")
    assert lines[4].strip() in page.text and "rect" in page.tags
    assert not page.tags & {"script", "b", "link"} and not page.attributes & {"src", "href"}


def test_a_page_that_cannot_be_saved_is_refused_before_the_script_runs(tmp_path):
    arguments = "run", "--report-file", tmp_path / "absent" / "page.html", "-m", "this"
    done = run_python("-m", "eagerbackend", *arguments, check=False)
    assert (done.returncode, done.stdout) == (2, "") and "cannot be written" in done.stderr


@pytest.mark.parametrize("fast_path", [True, False])
def test_every_activity_is_timed_once(fast_path):
    def work():
        x = eb.Tensor(torch.ones(1, 1, 9, 9))
        return (x + 1).sort().values.median(0).values.tanh()

    with eb.configure(fast_path=fast_path):
        eb.synchronize(work())
        eb.reset_stats()
        with eb.report() as report:
            pending = work()
    stats, counts = eb.stats(), report._tally.counts
    assert (counts["kernels"], counts["library calls"], counts["fallbacks"]) == (2, 1, 1)
    assert (stats.launches, len(stats.library_calls), len(stats.fallback_ops)) == (2, 1, 1)
    assert all(report.seconds[name] > 0 for name in report.seconds.keys() - {"compiling"})
    assert sum(report.seconds.values()) < report._total
    assert pending.shape == (1, 9, 9)


def test_a_kernel_has_its_ops_and_its_traffic(device, monkeypatch):
    monkeypatch.setattr("eagerbackend._report.bandwidth.ELEMENTS", 1000)
    x, row = eb.Tensor(torch.ones(300, 200), device), eb.Tensor(torch.ones(200), device)
    with eb.report() as report:
        for _ in range(3):
            eb.synchronize((x * x + row).tanh())
        eb.synchronize(x @ x.t())
    fused, product = report._tally.kernels.values()
    assert (fused.launches, fused.nbytes) == (3, 3 * (2 * x.nbytes + row.nbytes))
    assert product.operations == 2 * 300 * 200 * 300
    before = vars(eb.stats())
    assert re.search(r"mul_add_tanh +300 x 200 .* 3 .* GB/s +\d+% of ", str(report))
    assert vars(eb.stats()) == before


def test_a_line_in_a_library_leads_back_to_the_users():
    library, hidden = {}, torch.__file__.replace("/torch/", "/some_library/")
    exec(compile("def sort(x):\n    return x.median()", hidden, "exec"), library)
    with eb.report() as report:
        library["sort"](eb.Tensor(torch.ones(3)))
    assert re.search(r"test_report.py:\d+, in __init__.py:2: 1 x.*\n +library\[", str(report))


def test_a_flush_for_a_fallback_names_no_line_but_the_users():
    with eb.configure(fast_path=False), eb.report() as report:
        (eb.Tensor(torch.ones(3)) + 1).median()
    assert re.search(r"flush at \S*test_report.py:\d+: 1 x", str(report))


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("median", torch.median),
        ("embedding", lambda x: F.embedding(torch.tensor([1]), x)),
        ("index", lambda x: x[torch.tensor([1, 0])]),
        ("linalg_inv_ex", torch.linalg.inv),
        ("uniform_", lambda x: x[0].uniform_()),
        ("nonzero", torch.nonzero),
    ],
)
def test_a_flush_for_a_fallback_names_the_op(fast_path, op, call):
    with eb.configure(fast_path=fast_path), eb.report() as report:
        for _ in range(3):
            call(eb.Tensor(torch.eye(2)) + 1)
    assert re.search(rf"flush at .*: 3 x.*\n.*\n +why: fallback \(aten.{op}\.\w+\)", str(report))


def test_a_flush_for_a_custom_op_names_it():
    @torch.library.custom_op("report_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    with eb.report() as report:
        double(eb.Tensor(torch.ones(3)) + 1)
    assert "why: read (report_test.double.default)" in str(report)


def test_another_lines_kernel_is_no_recompile(cold):
    x = eb.Tensor(torch.ones(3))
    with eb.report() as report:
        x.frac().erfc().neg().frac().tolist()
        x.double().frac().erfc().neg().frac().tolist()
        x.expand(2, 3).t().frac().erfc().neg().frac().tolist()
    assert len(re.findall("^compile at", str(report), re.MULTILINE)) == 3
    assert "recompile" not in str(report)


def test_reports_nest_see_threads_and_outlive_an_error():
    x = eb.Tensor(torch.ones(3))
    with pytest.raises(KeyError), eb.report() as outer:
        with eb.report() as inner:
            (thread := threading.Thread(target=lambda: x.median())).start()
            thread.join()
        with pytest.raises(RuntimeError, match="has ended"):
            outer.save("unwritten.html")
        raise KeyError(x.median())
    x.median()
    assert [one._tally.counts["fallbacks"] for one in (inner, outer)] == [1, 2]


def test_the_timeline_of_a_long_run_stays_small_and_loses_no_time():
    class Span:
        activity, name = "kernels", "add"

    long = tally.Tally()
    for second in range(10_000):
        long.passes(Span, long.started + second, long.started + second + 0.25)
    assert len(long.slices) <= 512
    assert sum(one["kernels", "add"] for one in long.slices) == pytest.approx(2500)
