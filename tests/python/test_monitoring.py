"""Metrics, alerts, the dashboard and the live page, watching a real run."""

import json
import math
import re
import subprocess
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

import gradwire
from support import cli, fit, get, job_status, join, loss_of, new_model, on_ranks, wait_until
from tools.processes import ROOT, new_token, reaped, servers, spawn

JOB = '<img src=x onerror="document.title=1"> {a}\\ & é'
SCALAR = "</select><b>'x'"
SLOW_RANK = 1


def others_have_pushed(shards):
    return all(job_status(shard, JOB)["waiting_for"] == [SLOW_RANK] for shard in shards)


class Run:
    """Three workers that train until `finish`. One of them is the last in every round."""

    def __init__(self, shards, pool, **options):
        self.optimizers = {}
        self.stopping = threading.Event()
        self.until = math.inf
        self.done = pool.submit(on_ranks, 3, lambda rank: self.work(shards, rank, options))

    def work(self, shards, rank, options):
        optimizer, model = join(shards, new_model(rank, 512), rank, 3, job=JOB, **options)
        self.optimizers[rank] = optimizer
        with optimizer:
            while not self.stopping.is_set():
                if optimizer.round >= self.until:
                    time.sleep(0.01)
                    continue
                optimizer.zero_grad()
                loss = loss_of(model, optimizer.round, rank)
                loss.backward()
                optimizer.report({SCALAR: rank}, loss=loss)
                if rank == SLOW_RANK:
                    wait_until(lambda: self.stopping.is_set() or others_have_pushed(shards))
                    time.sleep(0.02)
                optimizer.step()

    def counted(self):
        """The dense and the real bytes so far, by the workers' own count."""
        stats = [optimizer.stats() for optimizer in self.optimizers.values()]
        return [
            sum(each[f"{kind}bytes_{way}"] for each in stats for way in ("pushed", "pulled"))
            for kind in ("dense_", "")
        ]

    def hold_after(self, rounds):
        """Trains that many rounds more, and then waits for the next call."""
        self.until = rounds + max(each.round for each in self.optimizers.values())
        wait_until(lambda: all(each.round >= self.until for each in self.optimizers.values()))

    def ratio_over(self, rounds):
        dense_before, real_before = self.counted()
        self.hold_after(rounds)
        dense, real = self.counted()
        return (dense - dense_before) / (real - real_before)

    def finish(self):
        self.stopping.set()
        self.done.result()


@pytest.fixture
def watched(start):
    token = new_token()
    shards = start(2, env={"GRADWIRE_TOKEN": token})
    with ThreadPoolExecutor(1) as pool:
        run = Run(shards, pool, token=token)
        try:
            wait_until(lambda: (job := job_status(shards[1], JOB)) and job["round"] > 5)
            yield shards, run
        finally:
            run.finish()


@contextmanager
def prometheus(folder, port, shards):
    """Yields a function from a query to its series."""
    targets = [{"targets": [shard.http for shard in shards]}]
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
        "rule_files": [str(ROOT / "monitoring/alerts.yaml")],
        "scrape_configs": [{"job_name": "gradwire", "static_configs": targets}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{port}"
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"]

    def query(text, at=None):
        fields = urllib.parse.urlencode({"query": text, "time": at or time.time()})
        try:
            answer = get(address, f"/api/v1/query?{fields}")
        except OSError:
            return []
        series = json.loads(answer)["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in series]

    with reaped(
        [spawn(["prometheus", *flags, f"--web.listen-address={address}", "--log.level=error"])]
    ):
        yield query


def dashboard_queries(seconds):
    """For each panel's title, its queries as Grafana sends them with everything selected."""
    dashboard = json.loads((ROOT / "monitoring/dashboard.json").read_text())
    values = {each["name"]: each.get("allValue") for each in dashboard["templating"]["list"]}
    values["__rate_interval"] = f"{seconds * 1000:.0f}ms"
    return {
        panel["title"]: [
            re.sub(r"\$(\w+)", lambda name: values[name[1]], target["expr"])
            for target in panel["targets"]
        ]
        for panel in dashboard["panels"]
    }


def test_every_dashboard_query_shows_a_real_run(watched, tmp_path, port):
    shards, run = watched
    with prometheus(tmp_path, port, shards) as query:

        def after_a_scrape():
            scraped = f"timestamp(gradwire_rounds_total) > {time.time()}"
            wait_until(lambda: len(query(scraped)) == 2)
            return time.time()

        # The run is held at both ends of the window, so that both sides count the same rounds.
        # More rounds come before it than in it, or rate() would extrapolate some counters to zero.
        run.hold_after(80)
        began = after_a_scrape()
        after_a_scrape()
        counted = run.ratio_over(40)
        ended = after_a_scrape()
        panels = dashboard_queries(ended - began)
        assert next(iter(panels)) == "Compression ratio"

        def panel(title):
            return query(panels[title][0], ended)

        ((labels, shown),) = panel("Compression ratio")
        assert labels == {"training_job": JOB}
        assert shown == pytest.approx(counted, rel=0.02)

        for title, queries in panels.items():
            for text in queries:
                values = [value for _, value in query(text, ended)]
                assert values, (title, text)
                assert all(value >= 0 for value in values), (title, text, values)
        lag = {labels["rank"]: value for labels, value in panel("Slowest workers")}
        assert max(lag, key=lag.get) == str(SLOW_RANK)
        assert all(value > 0 for _, value in panel("Time in a round"))
        density = {each["direction"]: value for each, value in panel("Density")}
        assert density == pytest.approx({"push": 0.05, "pull": 0.2}, rel=0.05)
        scalars = {each["name"]: value for each, value in query("gradwire_trainer_scalar")}
        assert scalars[SCALAR] == (0 + 1 + 2) / 3
        assert query('ALERTS{alertname!="GradwireStraggler"}') == []

        metrics = get(shards[0].http, "/metrics")
        subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
        exported = set(re.findall(r"^# TYPE (\S+)", metrics, re.MULTILINE))
        documented = re.findall(
            r"^\| `(gradwire_\w+)", (ROOT / "docs/reference/metrics.md").read_text(), re.MULTILINE
        )
        assert exported == set(documented)
        alerts = (ROOT / "monitoring/alerts.yaml").read_text()
        assert set(re.findall(r"gradwire_\w+", alerts)) <= exported

        run.finish()
        wait_until(lambda: len(query('gradwire_job_state{state="finished"} == 1')) == 2)
        dense, real = run.counted()
        ((_, so_far),) = query(panels["Ratio so far"][0])
        assert so_far == pytest.approx(dense / real, rel=0.02)
        assert query("gradwire_worker_lag_rounds") == []
        print(f"shown {shown:.3f}, counted {counted:.3f}; in all {so_far:.3f}, {dense / real:.3f}")


def test_each_alert_fires():
    cases = ROOT / "tests/monitoring/alerts_test.yaml"
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    alerts = re.findall(r"- alert: (\w+)", (ROOT / "monitoring/alerts.yaml").read_text())
    assert len(alerts) == 8
    assert all(alert in cases.read_text() for alert in alerts)


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "no-proxy-server", "disable-dev-shm-usage"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as driver:
        yield driver


def test_the_live_page_follows_a_run(watched, browser):
    shards, run = watched
    browser.get(f"http://{shards[1].http}/")

    def texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return browser.execute_script(script, selector)

    def points(chart):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.getAttribute('d'))"
        return [path.count("L") for path in browser.execute_script(script, f"#{chart} path")]

    wait_until(lambda: points("scalar-chart") > [2] and "%" in texts("#workers td")[1])
    assert browser.title == "gradwire: shard 1 of 2"
    assert texts("#shard") == ["shard 1 of 2"]
    assert [n > 1 for n in points("ratio-chart") + points("traffic-chart")] == [True] * 3
    # The page's window may at first still include the download of the weights.
    wait_until(
        lambda: pytest.approx(run.ratio_over(30), rel=0.15) == float(texts("#ratio")[0][:-1])
    )
    assert texts("#workers td")[0] == str(SLOW_RANK)
    assert texts("#job option") == [JOB]
    assert texts("#scalar option:checked") == ["loss"]
    Select(browser.find_element(By.ID, "scalar")).select_by_index(0)
    assert texts("#scalar option:checked, #scalar-note") == [SCALAR, "mean of the workers, now 1"]
    assert texts("img, select ~ b") == []

    run.finish()
    wait_until(lambda: texts("#state") == ["finished"])
    assert texts("#round") == [f"{job_status(shards[1], JOB)['round']:,}"]
    assert browser.get_log("browser") == []
    shards[1].kill()
    wait_until(lambda: "does not answer" in texts("#notice")[0])
    shards[1].start()
    wait_until(lambda: texts("#notice") == [""])


def test_workers_report_through_their_pushes(start):
    shards = start(2)
    optimizer, model = join(shards)
    with optimizer:
        fit(optimizer, model, 1)
        state = optimizer.state_dict()["gradwire"]["tensors"]
        norm = torch.cat([each["residual"].flatten() for each in state.values()]).norm()
        assert optimizer.stats()["residual_norm"] == pytest.approx(float(norm), rel=1e-5)
        for value in (1, torch.tensor(2.0, requires_grad=True), 6.0):
            optimizer.report({"eval/loss": value}, broken=float("nan"))
    for shard in shards:
        job = job_status(shard)
        assert job["scalars"] == {"broken": None, "eval/loss": 3}
        assert job["residual_norm"] > 0
        assert job["workers"][0]["report"]["residual_norm"] == optimizer.stats()["residual_norm"]
    status, output = cli("status", "--servers", servers(shards), "--job", "j")
    assert status == 0
    assert re.search(r"\n0 +gone .* ms .* broken=nan, eval/loss=3\n", output)


def test_scalars_are_bounded(start):
    (shard,) = start()

    def work(rank):
        optimizer, _ = join([shard], rank=rank, world_size=2)
        with optimizer:
            optimizer.report({f"{rank}-{n}": n for n in range(32)})
            with pytest.raises(gradwire.LimitError, match="32 names"):
                optimizer.report(more=1)
            for name in ("", "a\nb", "x" * 65):
                with pytest.raises(gradwire.Error, match="a scalar's name"):
                    optimizer.report({name: 1})
            optimizer.step()

    on_ranks(2, work)
    assert len(job_status(shard)["scalars"]) == 32
    assert shard.log().count("more than 32 names") == 1


def test_a_restart_shows_as_a_resend(start):
    (shard,) = start()
    optimizer, model = join([shard], rank=0, world_size=2)
    other, other_model = join([shard], rank=1, world_size=2)
    with ThreadPoolExecutor(1) as pool, optimizer, other:
        waiting = pool.submit(fit, optimizer, model, 1)
        wait_until(lambda: job_status(shard)["waiting_for"] == [1])
        shard.kill()
        shard.start()
        wait_until(lambda: optimizer.stats()["resends"] > 0)
        fit(other, other_model, 1)
        waiting.result()
    assert job_status(shard)["workers"][0]["report"]["resends"] > 0


def test_a_json_log_has_the_last_error_too(tmp_path):
    def serve(*flags):
        (tmp_path / "foreign").write_text("")
        return cli("serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path, *flags)

    status, output = serve("--log-format", "JSON")
    assert (status, json.loads(output)["level"]) == (1, "error")
    assert serve("--log-level", "loud")[0] == 2


@pytest.mark.parametrize(("level", "levels"), [("Debug", {"debug", "info"}), ("warning", set())])
def test_a_log_holds_what_its_level_asks_for(start, level, levels):
    (shard,) = start()
    shard.stop()
    shard.env = {"GRADWIRE_LOG_LEVEL": level, "GRADWIRE_LOG_FORMAT": "json"}
    shard.launch()
    optimizer, model = join([shard], job=JOB)
    with optimizer:
        fit(optimizer, model, 2)
    assert shard.stop() == 0
    lines = [json.loads(line) for line in shard.log().splitlines()]
    assert {line["level"] for line in lines} == levels
    assert all(re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", line["time"]) for line in lines)
    named = [line for line in lines if json.dumps(JOB, ensure_ascii=False) in line["message"]]
    assert bool(named) == bool(levels)
