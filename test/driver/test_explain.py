import json
import os
import re
import subprocess
from pathlib import Path

import onnx
import pytest
from models import tagger

ODD_NAME = "</script><img src=x onerror=alert(1)>"


@pytest.fixture
def page(anyshape):
    model = tagger()
    next(node for node in model.graph.node if node.op_type == "MatMul").name = ODD_NAME
    onnx.save(model, "odd.onnx")
    anyshape("explain odd.onnx --cpu --dim batch=4 --dim seq=8 -o page.html")
    return Path("page.html").absolute()


def test_the_page_holds_the_facts_and_needs_nothing_else(page):
    text = page.read_text()
    facts = json.loads(re.search(r'id="facts">(.*?)</script>', text)[1])
    lookup, product, softmax = facts["launches"]
    assert (
        ODD_NAME in product["nodes"] and "<img" not in text and not re.search(r"<(link|script)[^>]* (src|href)=", text)
    )
    assert not lookup["reads"] and "many times" in product["reads"][0][1] and "whole rows" in softmax["reads"][0][1]
    assert [(x["first"], x["last"], x["bytes"]) for x in facts["tenants"]] == [(0, 1, 4 * 8 * 48 * 4)]


@pytest.mark.needs("chromium")
def test_every_tab_shows_in_a_browser(page):
    tour = """<script>document.body.dataset.seen =
        ["graph/1", "kernels", `passes/${passes.findIndex((x) => x.name === "fuse_gemm_pointwise")}`,
         "fusion", "memory", "signature"].map((tab) => {
        location.hash = tab; show(); return document.querySelector("main").textContent; }).join("@@@");</script>"""
    page.write_text(page.read_text().replace("</body>", tour))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={page.parent}/profile"]
    dom = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, check=True, timeout=120).stdout
    seen = re.search(r'<body data-seen="(.*?)">', dom, re.DOTALL)[1]
    graph, kernels, passes, fusion, memory, signature = seen.split("@@@")
    assert "f32[32, 48], f32[48, 40]" in kernels and "GFLOP/s in f32" in kernels and "% of the" in kernels
    assert "Launch 1: dot_add_relu" in graph and "onerror=alert(1)" in graph and "define " in graph
    assert "fused[dot" in passes and "1 × a reduction needs whole rows" in fusion
    assert "The arena holds 6 KiB at batch=4 seq=8" in memory and "ids: int64[batch, seq]" in signature
