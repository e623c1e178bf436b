import json

from tests.support import in_process


def run(script, served, output, *flags):
    status = in_process.run(f"bench.{script}", f"--url={served.url}", f"--output={output}", *flags)
    return status, json.loads(output.read_text())


def test_load_without_a_tokenizer(serve, tmp_path):
    served, plot = serve(tokenizer=None), tmp_path / "load.png"
    flags = ["--concurrency=1,3", "--rounds=2", "--prompt_tokens=9", "--output_tokens=7", f"--plot={plot}"]
    code, result = run("load", served, tmp_path / "load.json", *flags)
    assert (code, [(row["completed"], row["failed"]) for row in result["rows"]]) == (0, [(2, 0), (6, 0)])
    assert (served.metric("prompt_tokens_total"), served.metric("generation_tokens_total")) == (8 * 9, 8 * 7)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_load_reports_failures(served, tmp_path):
    flags = ["--chat", "--concurrency=2", "--rounds=1", "--output_tokens=5000"]
    code, result = run("load", served, tmp_path / "load.json", *flags)
    (row,) = result["rows"]
    assert (code, row["failed"]) == (1, 2) and all("maximum context length" in error for error in row["errors"])


def test_a_short_soak(serve, tmp_path):
    served = serve(devices=2, slots=8, max_context=1024, pages=4)
    served.runner.delay_s = 0.001
    flags = ["--requests=200", "--concurrency=32", "--max_growth=10"]  # the fake runner keeps every step
    code, result = run("soak", served, tmp_path / "soak.json", *flags)
    assert (code, result["problems"], result["errors"]) == (0, [], {}) and result["preemptions"]
    assert result["completed"] + result["dropped"] == 200 and result["dropped"] and result["prefix_cache_hit_tokens"]


def test_a_soak_that_preempts_nothing_fails(serve, tmp_path):
    code, result = run("soak", serve(), tmp_path / "soak.json", "--requests=10", "--max_growth=10")
    (problem,) = result["problems"]
    assert code == 1 and "nothing was preempted" in problem
