"""Words, quotes, decision points and labels in scripts other than plain Latin."""

import warnings
from pathlib import Path

import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

import dialoc
from dialoc import Contrast, patching
from dialoc.causal.alignment import decision_points
from dialoc.contrasts import audit, normalise
from dialoc.contrasts.sharing import sentence_key
from dialoc.contrasts.text import normalise_text, pieces, words
from dialoc.files import digest
from dialoc.models.encoders import Encoder
from dialoc.results import fonts, load_run
from dialoc.steering.measures import _opening
from tests.support import command, data, need, tokenizer

FILES = Path(__file__).parent / "files"


@pytest.mark.parametrize(
    "expected",
    [
        "我们|的|老师|喜欢|读书",
        "私|は|学生|です",
        "ฉัน|ไม่|กิน|ข้าว",
        "ខ្ញុំ|ទៅ|ផ្សារ",
        "كَمْ |الساعة",
        "मैं |नहीं |जानता",
        "i |don't |know |if |he |gon' |call",
        "get |'em |l'homme |𝒜b",
    ],
)
def test_words_in_every_script(expected):
    assert words(expected.replace("|", "") + ".") == [word.strip() for word in expected.split("|")]


def test_an_apostrophe_is_part_of_its_word_and_a_quote_is_not():
    assert words("He gon’ say ‘don’t go’ or 'no'") == ["he", "gon'", "say", "don't", "go", "or", "no"]
    assert normalise_text("'cause he gon' say ‘don’t go’") == "'cause he gon' say don't go"
    for elided in ["I told 'em we was goin'.", "Get ‘em, we goin’ home", "'s Wetter isch guet, gäll'?"]:
        assert normalise_text(elided).count("'") == 2
    assert pieces("a \ud800 b") == [(0, 1), (2, 3), (4, 5)]


def test_quotes_go_from_both_sides_in_any_script():
    chinese = dialoc.load_contrast(FILES / "zh_quotes.tsv")
    assert normalise(chinese).texts_b[0] == "他說：他今天沒有時間來學校。"
    nested = [
        ("他说：“她说‘好’了。”", "他說：「她說『好』了。」"),
        ('She said "no".', "She said 'no'."),
        ("〝はい〟", "｢はい｣"),
    ]
    plain = [(pair.text_a, pair.text_b) for pair in normalise(nested)]
    assert plain == [("他说：她说好了。", "他說：她說好了。"), ("She said no.", "She said no."), ("はい", "はい")]
    one_sided = [(a, f"「{b}」") for a, b in zip(chinese.texts_a, chinese.texts_b, strict=True)]
    assert "curly or angled quotes" in " ".join(
        audit([(a.replace("“", "").replace("”", ""), b) for a, b in one_sided] * 3).findings()
    )


def test_stored_keys_of_sentences_still_match():
    assert sentence_key("他說：「好」 ‘Ja’") == digest("他說：「好」 'ja'")[:12]


def test_ntrex_chinese_gets_real_marker_words_and_no_one_sided_quotes():
    contrast = dialoc.load_corpus("ntrex", ["zho-CN", "zho-TW"], path=data("ntrex")).contrast("zho-CN", "zho-TW")
    result = audit(normalise(contrast))
    assert {"我们", "我們"} < set(result.markers["word"]) and result.markers["word"].str.len().max() <= 3
    assert 15 < result.sizes["words_a"] < 35
    assert not result.typography[result.typography["feature"].str.contains("quotes")][["a", "b"]].any(axis=None)


@pytest.mark.parametrize(
    ("a", "b", "choice"),
    [
        ("他今天没有时间来学校。", "他今天沒有時間來學校。", ("时间", "時間")),
        ("เขาไม่กินข้าวที่บ้าน", "เธอไม่ทานข้าวที่บ้าน", ("กิน", "ทาน")),
        ("She is sure we going home.", "He is sure we goin' home.", ("going", "goin'")),
    ],
)
def test_decision_points_need_no_spaces(a, b, choice):
    points, _ = decision_points(Encoder(tokenizer()), Contrast("x", [(a, b)]))
    assert choice in [(point.word_a, point.word_b) for point in points]


def test_a_steering_prompt_is_three_words():
    assert _opening("我们的老师喜欢读书。") == "我们的老师"
    assert _opening("«Jeg  vet, ikke-noe» om det.") == "«Jeg vet, ikke-noe»"


@pytest.mark.parametrize(
    "pair", [("他没有时间。", "他沒有時間。"), ("لا أعرف أين", "مش عارف فين"), ("मैं नहीं जानता", "हम नइखे जानत")]
)
def test_a_position_map_shows_whole_characters_in_a_font_that_has_them(pair, tiny, caplog):
    need(any("NotoSansCJK" in path for path in font_manager.findSystemFonts()), "Noto's fonts")
    result = patching.position_map(dialoc.load_model(tiny), pair)
    tokens = "".join(result.tokens["token"]) + "".join(result.tokens["source_token"])
    assert "\ufffd" not in tokens and pair[0][-2] in tokens
    axes = result.plot(Figure().subplots())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        axes.figure.savefig("x.png")
        axes.figure.savefig("x.pdf")
    for label in axes.get_xticklabels():
        faces = [
            FT2Font(font_manager.findfont(font_manager.FontProperties(family=[name])))
            for name in label.get_fontfamily()
        ]
        assert all(any(face.get_char_index(ord(character)) for face in faces) for character in label.get_text())
    assert "No installed font" not in caplog.text


def test_a_missing_font_gets_one_message(tiny, monkeypatch, capsys):
    monkeypatch.setattr(fonts, "_installed", list)
    monkeypatch.setattr(fonts, "_families_for", fonts.cache(fonts._families_for.__wrapped__))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        command("patching", "--model", tiny, "--contrast", FILES / "zh_pairs.tsv", "--at", "positions", "--out", "run")
    assert capsys.readouterr().err.count("fonts-noto-cjk") == 1 and "patching" in load_run("run").figures


def test_each_byte_of_a_character_is_labelled_with_its_place():
    # The tokenizer has learnt no merge in these scripts, so each character is three tokens, and a marked letter six.
    expected = [f"{character} ({part}/3)" for character in "时间" for part in (1, 2, 3)]
    expected += [f"जा ({part}/6)" for part in range(1, 7)]
    assert Encoder(tokenizer()).labels("时间जा.") == [*expected, "."]


def test_a_bold_title_in_a_further_font_gets_no_raw_warning(caplog):
    need(any("NotoSansCJK" in path for path in font_manager.findSystemFonts()), "Noto's fonts")
    figure = Figure()
    title = figure.suptitle("简体", fontweight="bold")
    fonts.cover(figure)
    figure.savefig("x.png")
    assert len(title.get_fontfamily()) > 1 and "findfont" not in caplog.text
