import os
import re
import shutil

import yaml
from playwright.sync_api import expect

from tests.support.mock_hub import content_of, mock_hub
from tests.support.scripted import script, write_folder
from tests.support.servers import MODEL, REAL, Server, wait_until


def test_the_chart_follows_the_settings_without_the_model(tab, site):
    tab.open("Sampler")
    tab.field("max_tokens").fill("6")
    tab.field("number input for top_k").fill("1")
    tab.open("Chat")
    tab.say(script(rows=[{"a": 1}, {"b": 1}, {"c": 0.7, "1": 0.3}], loop=True))
    tab.press("Tokens")
    tab.page.locator(".token").last.click()
    stages = tab.page.locator("#chart figure")
    expect(stages.last.locator("li")).to_have_text(["c100.0%", "1removed"])
    requests = site.metric('requests_total{ending="length"}')
    tab.open("Sampler", "DRY")
    tab.field("number input for dry_multiplier").fill("3")
    expect(tab.page.locator("#chart .passage")).to_have_text("Would repeat: abc")
    expect(stages.last.locator("li")).to_have_text(["1100.0%", "cremoved"])
    tab.field("range slider for dry_multiplier").press("Home")
    expect(tab.page.locator("#chart .passage")).to_have_count(0)
    assert site.metric('requests_total{ending="length"}') == requests
    tab.field("do_sample").uncheck()
    expect(tab.page.locator("#setting-top_k")).to_have_attribute("data-note", re.compile("overridden by greedy"))
    tab.field("seed").fill("lucky")
    expect(tab.page.locator("#setting-seed")).to_have_attribute("data-note", re.compile("integer"))


def test_order_and_presets(tab):
    tab.open("Sampler", "Order", "Extensions")
    expect(tab.field("avoid_letter")).to_be_visible()
    stages = tab.page.locator("#order li span")
    stages.nth(2).drag_to(stages.first)
    tab.press("Move dry up")
    priority = re.compile("^frequency_penalty, repetition_penalty, dry, presence_penalty")
    expect(tab.field("sampler_priority")).to_have_value(priority)
    tab.field("number input for temperature").fill("1.3")
    tab.field("Save as").fill("Mine")
    tab.press("Save preset")
    expect(tab.field("Preset")).to_have_value("Mine")
    exported = yaml.safe_load(tab.download("Export preset"))
    assert (exported["temperature"], exported["sampler_priority"][2]) == (1.3, "dry")
    tab.upload("Import presets", ("package.json", b'{"version": "1.0"}'))
    tab.expect_notice("package.json holds no setting")
    tab.upload("Import presets", ("Theirs.json", b'{"temp": 7, "top_pp": 1, "stop": ["\\nUser:"]}'))
    tab.expect_notice("did you mean top_p")
    expect(tab.field("number input for temperature")).to_have_value("7")
    with tab.page.expect_response(lambda r: "sampler/check" in r.url and '"temperature":1.3' in r.request.post_data):
        tab.choose("Preset", "Mine")
    expect(tab.field("number input for temperature")).to_have_value("1.3")
    tab.reload()
    tab.open("Sampler")
    expect(tab.field("number input for temperature")).to_have_value("1.3")


def test_comparison_graph_and_an_extensions_panel(tab):
    tab.open("Sampler", "Blind comparison")
    tab.choose("First preset", "Balanced")
    tab.choose("Second preset", "Creative")
    tab.field("Prompt to compare on").fill(script("red"))
    tab.press("Compare")
    expect(tab.field("Reply B")).to_have_value("red")
    tab.page.wait_for_timeout(500)
    tab.press("A is better")
    expect(tab.field("Score")).to_have_value(
        re.compile("A was Balanced.*\nBalanced 1 : 0|A was Creative.*\nBalanced 0 : 1")
    )
    tab.open("Sampler", "Blind comparison", "Dependency graph")
    tab.field("Prompt for the graph").fill(script("<think>", " fox"))
    tab.press("Draw graph")
    expect(tab.page.locator("#graph svg")).to_contain_text("<think>")
    tab.open("Sampler", "Dependency graph", "cliche_finder")
    tab.field("More text to search").fill("Her voice barely a whisper. " * 3)
    tab.press("Find overused phrases")
    tab.field("her voice barely a whisper").check()
    tab.press("Ban the ticked phrases")
    tab.open("Sampler", "Rules")
    expect(tab.field("banned_strings")).to_have_value("her voice barely a whisper")


def test_every_control_has_a_label_and_fits_a_phone(tab):
    tab.page.set_viewport_size({"width": 390, "height": 800})
    for name in ("Chat", "Notebook", "Sampler", "Model"):
        tab.page.evaluate("async name => (await import('/ui/static/page.js')).openTab(name)", name)
        tab.page.wait_for_timeout(500)
        for section in tab.page.locator("button.label-wrap:not(.open):visible").element_handles():
            section.click()
        unnamed = re.findall(
            r"- (?:textbox|button|slider|checkbox|combobox|searchbox|spinbutton)(?::.*)?$",
            tab.page.locator("body").aria_snapshot(),
            re.M,
        )
        assert unnamed == [] and tab.page.evaluate("document.documentElement.scrollWidth") <= 390


def test_gradio_is_given_no_url_to_fetch(site):
    file = {"path": f"{site.url}/health", "meta": {"_type": "gradio.FileData"}}
    assert site.http.post("/gradio_api/queue/join", json={"data": [file], "fn_index": 0}).status_code == 403
    assert site.http.get(f"/gradio_api/file={site.url}/health").status_code == 403
    assert "default-src 'self'" in site.http.get("/").headers["content-security-policy"]


def test_downloading_loading_and_failing(new_tab, tmp_path):
    write_folder(tmp_path / "models/broken")
    with mock_hub(lists_only_names=True) as hub, Server(tmp_path, page=True, env=hub.environment) as server:
        tab = new_tab(server)
        tab.open("Model")
        tab.field("Name on Hugging Face").fill("a/model")
        tab.press("Download")
        tab.choose("File to download", "q8.gguf")
        tab.press("Download")
        expect(tab.page.locator("#download")).to_contain_text("of 4 MB")
        wait_until(lambda: (tmp_path / "models/a/model/q8.gguf.part").stat().st_size)
        tab.press("Cancel download")
        expect(tab.page.locator("#download")).to_contain_text("Cancelled")
        tab.press("Download")
        expect(tab.field("Model to load")).to_have_value("a/model/q8.gguf")
        assert (tmp_path / "models/a/model/q8.gguf").read_bytes() == content_of("/a") and hub.starts[
            0
        ] == 0 < hub.starts[1]
        expect(tab.field("Memory estimate")).to_have_value(re.compile("Needs about"))
        tab.field("Context size").fill("777")
        tab.press("Load")
        expect(tab.page.locator("#status")).to_contain_text("context of 777")
        tab.choose("Model to load", "broken")
        expect(tab.field("Context size")).to_have_value("")
        tab.press("Load")
        expect(tab.page.get_by_text("broken on purpose").first).to_be_visible()
        tab.choose("Model to load", "a/model/q8.gguf")
        expect(tab.field("Context size")).to_have_value("777")
        tab.field("Context size").fill("778")
        tab.press("Load")
        expect(tab.page.locator("#status")).to_contain_text("context of 778")
        server.complete(script("a", "b", loop=True, delay=0.01), max_tokens=40, speculate="lookup")
        expect(tab.page.locator("#status dd").last).to_have_text("100.0%")
        tab.press("Unload")
        expect(tab.page.locator("#model-summary")).to_have_text("No model is loaded.")
        expect(tab.page.locator("#status dd").last).to_have_text("–")


def test_a_draft_model_is_offered_until_one_is_there(new_tab, tmp_path, gguf_file):
    (tmp_path / "models").mkdir()
    os.truncate(shutil.copy(gguf_file, tmp_path / "models/large.gguf"), 1 << 30)
    with mock_hub() as hub:
        flags, environment = ("--model", "large.gguf", "--device", "cpu"), {"HF_HUB_CACHE": str(tmp_path / "hub")}
        with Server(tmp_path, *flags, command=REAL, page=True, env=hub.environment | environment) as server:
            tab, offer = new_tab(server), f"Write the same text faster: download the draft model {MODEL} and load again"
            tab.open("Model")
            tab.press(offer)
            expect(tab.page.locator(".toast-body")).to_contain_text(
                f"no folder, file or Hugging Face model named {MODEL}"
            )
            expect(tab.page.get_by_text(offer)).to_be_enabled()
            shutil.copy(gguf_file, tmp_path / "models/small.gguf")
            tab.press("Load")
            expect(tab.page.locator("#status")).to_contain_text("draft model small.gguf", timeout=60_000)
            expect(tab.page.get_by_text(offer)).to_be_hidden()


def test_untouched_settings_follow_the_model(new_tab, tmp_path):
    write_folder(tmp_path / "models/opinionated")
    with Server(tmp_path, page=True) as server:
        tab = new_tab(server)
        tab.say(script("a"))
        tab.open("Model")
        tab.choose("Model to load", "opinionated")
        tab.press("Load")
        tab.open("Sampler")
        expect(tab.field("number input for temperature")).to_have_value("0.25")
