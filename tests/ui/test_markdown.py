import pytest

from modules.ui.markdown import GrowingMarkdown, Markdown


def test_markdown_never_holds_the_models_own_markup():
    sources = [
        r"$\text{<img src=x onerror=a()>}$",
        r"$\href{javascript:a()}{x}$",
        "[x](javascript:a())",
        "<script>",
        "```<b>\n<b>",
        r"\[\style{a}{x}\]",
    ]
    for source in sources:
        html = Markdown().render(source)
        assert not [part for part in ("<img", "<script", "<b>", "href=", "style=") if part in html]


def test_markdown_grows_into_what_it_would_be_at_once():
    text = "# T\n\nOne **two**\n\n1. a\n\n2. b\n\n```py\nx\n\ny\n```\n\n| a |\n|---|\n| é |\n\n"
    text += "So:\n$$\nx\n=\n1\n$$\nEnd \\(x^2\\)"
    growing, finished, tail = GrowingMarkdown(Markdown()), "", ""
    for character in text:
        patch = growing.add(character)
        finished, tail = finished + patch.finished, tail[: patch.keep] + patch.rest
    assert (growing.whole().finished, growing.whole().rest) == (finished, tail)
    assert finished + tail == Markdown().render(text) and "<math" in tail and "One" in finished


@pytest.mark.parametrize(
    ("text", "present", "absent"),
    [
        (r"Then \[ a^2 \] holds", '<math display="block"><mrow><msup>', "["),
        ("So\n\\[\n\\begin{aligned} a &= 1 \\\\\n- b &= 2 \\end{aligned}\n\\]\nend", 'columnalign="right"', "&amp;"),
        ("\\begin{align}a &= 1\\\\ b &= 2\\end{align}", "</mtr><mtr>", "(1)"),
        (r"$\boxed{4}$", 'class="boxed"', "menclose"),
        ("the $n$th, $$x$$ and - $a_1 * b_2 * c$.", "</math>th", "<em>"),
        ("> $$\n> x\n> $$", "<blockquote>\n<span", "&gt;"),
        ("Set $HOME/$USER or ${A}_${B}; $5 to $6; `$x$`; \\$x\\$", "$HOME/$USER", "<math"),
        ("| a |\n|---|\n| 1<br>2<BR/><b>`<br>` |\n\n<br>", "1<br>2<br>&lt;b&gt;<code>&lt;br&gt;", "<p><br>"),
        ("It is HK$20, or NZ$ five", "HK$20, or NZ$ five", "<math"),
        ("It is R$20, or S$ five, or $5 (US$).", "R$20, or S$ five, or $5 (US$)", "<math"),
        ("5 km$^2$ and $2 \\pi R$", "km<math", "$"),
        ("| $|x|$ | b |\n|-|-|\n| $P(A|B)$ | last |", "</math></td>\n<td>last</td>", "$"),
        ("> a | b\n> -|-\n> \\(a|b\\) | last", "</math></td>\n<td>last</td>", "\\"),
        ("| Price ($) | Tax ($) |\n|-|-|\n| $$ | $$$ |\n|5$|6$|", "<td>5$</td>\n<td>6$</td>", "<math"),
        ("```\n| a |\n|-|\n| $a|b$ |\n```", "| $a|b$ |", "\0"),
        ("**「灯」**が見える", "<strong>", "*"),
        ("彼は**「灯」**を、*海。*と", "</strong>&#12434;&#12289;<em>", "*"),
    ],
)
def test_what_models_write(text, present, absent):
    html = Markdown().render(text)
    assert present in html and absent not in html
