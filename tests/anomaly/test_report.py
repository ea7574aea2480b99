"""The HTML report in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from test_findings import make_orders

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '"><img src=x onerror="document.title=`injected`">'
# DRIVER sets each filter of the report, and records one cell of each element that remains visible.
DRIVER = """<script>
const list = (selector) => [...document.querySelectorAll(selector)].filter((element) => element.checkVisibility());
const readColumns = () => ({
  summary: list("#summary tr[data-issues]").map((row) => row.cells[0].textContent),
  findings: list("#findings tr[data-issues]").map((row) => row.cells[1].textContent),
  rows: list("section").map((section) => section.querySelector("tbody th").textContent),
});
const results = {all: readColumns()};
for (const [name, value] of [["column", %s], ["issue", "mixed_format"], ["text", "MAIL ORDER`"]]) {
  const field = document.querySelector(`#filter [name=${name}]`);
  field.value = value;
  field.dispatchEvent(new Event("input", {bubbles: true}));
  results[name] = readColumns();
  field.value = "";
}
addEventListener("load", () => { document.body.textContent = JSON.stringify({...results, title: document.title}); });
</script>"""


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_report_filters_findings_and_escapes_html(detect, tmp_path):
    orders, report = make_orders(300), tmp_path / "report.html"
    orders.loc[::10, "channel"], orders.loc[7, "price"] = orders["channel"].str.upper(), "$" + orders["price"][7]
    orders.loc[9, "weight"] = MARKUP
    orders.rename(columns={"weight": MARKUP}).to_csv(tmp_path / "orders.csv", index=False)
    detect(tmp_path / "orders.csv", "--steps", 2, "--report", report)
    report.write_text(report.read_text("utf-8").replace("</body>", DRIVER % json.dumps(MARKUP) + "</body>"), "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom"
    # Chromium refuses to start its sandbox as root.
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", report.as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    results = json.loads(html.unescape(re.search("<body>(.*)</body>", page, re.DOTALL)[1]))
    assert results["title"] == "Anomalies in orders.csv"
    assert results["all"]["summary"][0] == "channel"
    assert results["all"]["findings"].count("channel") == 30
    assert results["column"] == {"summary": [MARKUP], "findings": [MARKUP], "rows": [MARKUP]}
    assert results["issue"] == {"summary": ["price"], "findings": ["price"], "rows": ["price"]}
    assert results["text"]["findings"] == ["channel"] * (orders["channel"] == "MAIL ORDER").sum()
