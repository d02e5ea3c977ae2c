"""The alert rules and the dashboard, against promtool and against what a real stack exports."""

import json
import re
import shutil
import subprocess
from collections import defaultdict

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from aenv_broker import errors
from aenv_client import Fleet
from tests.rigs import head_start
from tests.rigs.paths import CHECKOUT

RULES = CHECKOUT / "deploy/prometheus/alerts.yml"
CASES = CHECKOUT / "deploy/prometheus/alerts_test.yml"
DASHBOARD = CHECKOUT / "deploy/grafana/aenv.json"

_FROM_PROMETHEUS = {"job", "instance"}
_GROUPING = re.compile(r"\b(by|without|on|ignoring|group_left|group_right)\s*\(([^)]*)\)")
_SELECTOR = re.compile(r"\b([A-Za-z_][\w:]*)\b(?!\s*\()\s*(?:\{([^}]*)\})?")
_OPERATORS = {"and", "or", "unless", "bool", "offset"}


@pytest.fixture(scope="module")
def promtool():
    unpacked = CHECKOUT / ".venv/promtool/bin"
    if not (program := shutil.which("promtool", path=unpacked) or shutil.which("promtool")):
        pytest.skip("promtool is not installed: see scripts/setup.sh")

    def run(*arguments):
        done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Each metric's labels, as Prometheus would store them."""
    with (
        head_start.stack_with_gateway(tmp_path_factory.mktemp("monitoring")) as stack,
        Fleet.connect(stack.redis_url) as fleet,
        httpx.Client(base_url=stack.api_url, timeout=60, trust_env=False) as api,
    ):
        # A metric with labels has no samples until it has counted something.
        with pytest.raises(errors.AenvError):
            fleet.create("missing").get()
        api.get("/health").raise_for_status()
        page = api.get("/metrics", headers={"Authorization": f"Bearer {stack.api_key}"})
    labels = defaultdict(_FROM_PROMETHEUS.copy)
    for family in text_string_to_metric_families(page.raise_for_status().text):
        for sample in family.samples:
            labels[sample.name] |= {label for label, value in sample.labels.items() if value}
    return {"up": _FROM_PROMETHEUS, **labels}


def rules_in(text):
    return [rule for group in yaml.safe_load(text)["groups"] for rule in group["rules"]]


def queries_in(file, text):
    """Each with the labels that are shown of its result."""
    if file == RULES:
        for rule in rules_in(text):
            yield rule["expr"], re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
        return
    dashboard = json.loads(text)
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            query, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            yield query, [label]
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$__rate_interval", "5m").replace('"$node"', '".*"')
            yield query, re.findall(r"\{\{\s*(\w+)", target.get("legendFormat", ""))


def unknown_names(file, text, exported):
    unknown = set()
    for query, shown in queries_in(file, text):
        bare = re.sub(r'"[^"]*"|\[[^]]*\]', "", query)
        groupings = [(word, re.findall(r"\w+", names)) for word, names in _GROUPING.findall(bare)]
        selectors = _SELECTOR.findall(_GROUPING.sub("()", bare))
        selectors = [each for each in selectors if each[0] not in _OPERATORS]
        assert selectors, query
        for number, (metric, matchers) in enumerate(selectors):
            used = set(re.findall(r"\w+", matchers))
            if number == 0:  # a result has the labels of its left side
                used.update(shown)
            used.update(label for word, labels in groupings if word == "by" for label in labels)
            unknown |= used - exported[metric] if metric in exported else {metric}
        of_any = {label for metric, _ in selectors for label in exported.get(metric, ())}
        for word, labels in groupings:
            unknown |= set(labels) - of_any
            if word == "by":
                unknown |= set(shown) - set(labels)
    return unknown


def test_promtool_accepts_the_rules(promtool):
    promtool("check", "rules", "--lint-fatal", RULES)


def test_alerts_fire_when_they_should_and_only_then(promtool):
    promtool("test", "rules", CASES)


def test_each_alert_is_explained_tested_and_documented():
    rules = rules_in(RULES.read_text())
    for rule in rules:
        assert rule["labels"]["severity"] in ("critical", "warning")
        assert rule["annotations"]["summary"] and rule["annotations"]["description"]
    names = {rule["alert"] for rule in rules}
    assert names == set(re.findall(r'alertname="(\w+)"', CASES.read_text()))
    assert names == set(re.findall(r"`(Aenv\w+)`", (CHECKOUT / "docs/monitoring.md").read_text()))


def test_promtool_parses_the_dashboards_queries(promtool, tmp_path):
    queries = [query for query, _ in queries_in(DASHBOARD, DASHBOARD.read_text())]
    assert not [query for query in queries if "$" in query], "an unknown variable"
    rules = [{"record": f"query_{n}", "expr": query} for n, query in enumerate(queries)]
    (file := tmp_path / "rules.yml").write_text(
        yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    assert f"{len(queries)} rules found" in promtool("check", "rules", file)


@pytest.mark.parametrize("file", [RULES, DASHBOARD], ids=["rules", "dashboard"])
def test_every_metric_and_label_is_exported(file, exported):
    assert unknown_names(file, file.read_text(), exported) == set()


@pytest.mark.parametrize("file", [RULES, DASHBOARD], ids=["rules", "dashboard"])
def test_every_blame_and_outcome_is_an_errors(file):
    """A healthy stack's scrape has none of these values."""
    kinds = [each for each in vars(errors).values() if isinstance(each, type)]
    kinds = [kind for kind in kinds if issubclass(kind, errors.AenvError)]
    known = {"blame": {kind.blame for kind in kinds}, "outcome": {kind.code for kind in kinds}}
    queries = " ".join(query for query, _ in queries_in(file, file.read_text()))
    matchers = re.findall(r'(blame|outcome)[=!~]+"([^"]*)"', queries)
    assert matchers
    for label, values in matchers:
        assert set(values.split("|")) <= known[label]


@pytest.mark.parametrize(
    ("file", "right", "wrong", "noticed"),
    [
        (RULES, "aenv_gc_age_seconds", "aenv_gc_age", "aenv_gc_age"),
        (RULES, "aenv_uploads_pending", "anev_uploads_pending", "anev_uploads_pending"),
        (RULES, "blame=", "fault=", "fault"),
        (RULES, "on (job, node)", "on (job, host)", "host"),
        (RULES, "$labels.lane", "$labels.queue", "queue"),
        (DASHBOARD, "stage_seconds_bucket", "stage_seconds", "aenv_operation_stage_seconds"),
        (DASHBOARD, "max(aenv_timed_out_bytes)", "max by (node) (aenv_timed_out_bytes)", "node"),
        (DASHBOARD, "{{status}}", "{{route}}", "route"),
        (DASHBOARD, "aenv_node_up, node", "aenv_node_up, nodes", "nodes"),
    ],
)
def test_a_wrong_name_is_noticed(file, right, wrong, noticed, exported):
    assert noticed in unknown_names(file, file.read_text().replace(right, wrong), exported)
