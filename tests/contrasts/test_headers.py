"""Headers and columns: a table gives exactly its pairs, or a question. The files in `files` are model-written."""

import csv
import logging
import random
import unicodedata
from pathlib import Path

import pytest

from dialoc import DialocError, load_contrast, load_corpus
from dialoc.contrasts import read_aligned, read_sentences
from tests.support import command, refused

FILES = Path(__file__).parent / "files"
# For each script: its full stop and question mark, pairs without either, and headers.
SCRIPTS = {
    "latin": (
        ".?",
        [
            ("Jeg vet ikke", "Eg veit ikkje"),
            ("God morgen", "God morgon"),
            ("Hun bor i en liten by ved sjøen", "Ho bur i ein liten by ved sjøen"),
            ("Hvem har tatt boken min", "Kven har teke boka mi"),
            ("Vi snakker norsk hjemme, sa han", "Vi snakkar norsk heime, sa han"),
            ("De kommer ikke før i morgen", "Dei kjem ikkje før i morgon"),
        ],
        [
            ("Bokmål", "Nynorsk"),
            ("nb", "nn"),
            ("Setningen slik den står på bokmål", "Setninga slik ho står på nynorsk"),
        ],
    ),
    "han": (
        "。？",
        [
            ("你在哪裏", "你喺邊度"),
            ("他沒有錢", "佢冇錢"),
            ("我們今天不去學校", "我哋今日唔返學"),
            ("這個問題很難回答", "呢個問題好難答"),
            ("她在門口買了一條魚", "佢喺門口買咗條魚"),
        ],
        [("普通話", "粵語"), ("简体中文", "繁體中文"), ("原文", "譯文")],
    ),
    "arabic": (
        ".؟",
        [
            ("لا أعرف أين هو", "مش عارف هو فين"),
            ("ماذا تريد", "عايز ايه"),
            ("سأذهب إلى السوق غدا", "هروح السوق بكرة"),
            ("هذا الكتاب جميل جدا", "الكتاب ده حلو قوي"),
        ],
        [("الفصحى", "المصرية"), ("MSA", "CAI"), ("العربية الفصحى", "اللهجة المصرية")],
    ),
    "thai": (
        "",
        [
            ("ฉันไม่รู้ว่าเขาอยู่ที่ไหน", "ข้อยบ่ฮู้ว่าเพิ่นอยู่ไส"),
            ("คุณจะไปไหน", "เจ้าสิไปไส"),
            ("อาหารนี้อร่อยมาก", "อาหารนี้แซบหลาย"),
            ("เขาไม่ได้กินข้าว", "เพิ่นบ่ได้กินเข่า"),
        ],
        [("ภาษากลาง", "ภาษาอีสาน"), ("th", "tts")],
    ),
    "devanagari": (
        "।?",
        [
            ("मैं घर जा रहा हूँ", "हम घरे जात बानी"),
            ("तुम क्या कर रहे हो", "तू का करत बाड़ऽ"),
            ("मुझे नहीं पता", "हमरा नइखे पता"),
            ("वह कल आएगा", "ऊ काल्ह आई"),
        ],
        [("हिन्दी", "भोजपुरी"), ("मानक वाक्य", "बोली")],
    ),
}
ANY_SCRIPT = [
    ("text_a", "text_b"),
    ("source", "translation"),
    ("id", "ms"),
    ("Original:", "Rewrite:"),
    ("Standard sentence", "Local dialect"),
    ("The sentence as it is usually written", "The sentence as the speaker said it"),
    ("How is it written in the standard?", "How is it said in your dialect?"),
]
EXTRAS = {
    "no": lambda row: str(row + 1),
    "pair_id": lambda row: f"p{row}",
    "Checked?": lambda row: ["yes", "no"][row % 2],
    "notes": lambda row: ["", "needs a second look", "checked twice by now"][row % 3],
}


def texts(path, **options):
    return [(pair.text_a, pair.text_b) for pair in load_contrast(path, **options)]


def write(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter="\t" if path.endswith("tsv") else ",").writerows(rows)
    return path


def random_table(rng):
    """Its rows, its pairs, whether it has a header, and the sides' column numbers."""
    marks, phrases, headers = SCRIPTS[rng.choice(list(SCRIPTS))]
    endings = rng.choice([[marks[:1]], [*marks, ""], [""], [*marks, ":"]])
    pairs = [
        tuple(text + ending for text in rng.choice(phrases)) for ending in rng.choices(endings, k=rng.randint(2, 12))
    ]
    header = rng.choice([None, None, rng.choice(headers), rng.choice(ANY_SCRIPT)])
    extras = rng.sample(list(EXTRAS), rng.choice([0, 0, 1, 2]))
    before = rng.randint(0, len(extras))

    def row(sides, others):
        return [*others[:before], *sides, *others[before:]]

    rows = [row(header, extras)] if header else []
    rows += [row(pair, [EXTRAS[name](number) for name in extras]) for number, pair in enumerate(pairs)]
    return rows, pairs, bool(header), [str(before + 1), str(before + 2)]


def test_a_table_gives_exactly_its_pairs_or_a_question_whose_answer_gives_them():
    rng, unasked = random.Random(0), 0
    for _ in range(600):
        rows, pairs, has_header, sides = random_table(rng)
        path, answers = write(rng.choice(["x.csv", "x.tsv"]), rows), {}
        while True:
            try:
                assert texts(path, **answers) == pairs, rows
                break
            except DialocError as question:
                asked = "header" if "--no-header" in str(question) else "columns"
                assert f"--{asked}" in str(question) and asked not in answers, rows
                answers[asked] = has_header if asked == "header" else sides
        unasked += not answers
    assert unasked > 300  # asking about everything would pass the rest


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_plain_table_needs_no_flag(script):
    marks, phrases, headers = SCRIPTS[script]
    pairs = [(a + marks[:1], b + marks[:1]) for a, b in phrases]
    for header in [headers[0], headers[1], *ANY_SCRIPT[:5]]:
        assert texts(write("x.csv", [header, *pairs])) == pairs, header
    assert texts(write("x.csv", pairs)) == pairs


@pytest.mark.parametrize(
    ("name", "count"), [("id_ms.tsv", 3), ("short_first_row.tsv", 4), ("zh_no_header.tsv", 3), ("zh_pairs.tsv", 10)]
)
def test_no_row_is_lost_or_added(name, count):
    lines = (FILES / name).read_text(encoding="utf-8").splitlines()
    assert texts(FILES / name) == [tuple(line.split("\t")) for line in lines[-count:]]


def test_sentences_under_a_labels_name_are_asked_about(capsys):
    base = ["contrasts", "import", FILES / "source_notes.csv", "--out", "x.jsonl"]
    message = refused(capsys, *base)
    assert "--columns" in message and "Jeg vet ikke hva hun heter." in message and not Path("x.jsonl").exists()
    command(*base, "--columns", "source", "translation")
    assert len(texts("x.jsonl")) == 3
    with pytest.raises(DialocError, match="--columns"):
        load_contrast(write("x.csv", [("source", "方言", "备注"), *((*pair, pair[0]) for pair in SCRIPTS["han"][1])]))


def test_tags_and_remarks_beside_two_sides_need_no_flag():
    contrast = load_contrast(FILES / "question_header.csv")
    assert len(contrast) == 3 and (contrast[0].text_b, contrast[0].columns) == ("I woaß ned.", {"Checked?": "yes"})
    pairs = SCRIPTS["devanagari"][1]
    assert texts(write("x.csv", [("टिप्पणी", "hi", "bho"), *(("ठीक है", *pair) for pair in pairs)])) == pairs


def test_labels_and_remarks_are_never_a_side():
    pairs = SCRIPTS["arabic"][1]
    labelled = [(f"p{n}", *pair, ["Wikipedia", "Tatoeba"][n % 2]) for n, pair in enumerate(pairs)]
    contrast = load_contrast(write("x.csv", [("id", "msa", "egy", "source"), *labelled]))
    assert [(p.id, p.text_a, p.text_b, p.source) for p in contrast] == labelled
    with pytest.raises(DialocError, match="'ملاحظات' seems to hold remarks"):
        load_contrast(write("x.csv", [("النص", "ملاحظات"), *pairs]))


@pytest.mark.parametrize(
    "first",
    [
        ("God morgen", "God morgon"),
        ("Han sa følgende:", "Han sa følgjande:"),
        ("Slik folk sier det", "Slik vi skriv det"),
    ],
)
def test_an_unclear_first_row_is_shown_and_either_flag_settles_it(first, capsys):
    write("x.csv", [first, ("Jeg vet ikke.", "Eg veit ikkje."), ("Hun kom hjem.", "Ho kom heim.")])
    base = ["contrasts", "import", "--out", "x.jsonl", "--overwrite"]
    message = refused(capsys, *base, "x.csv")
    assert " | ".join(first) in message and "--header" in message and "--no-header" in message
    assert not Path("x.jsonl").exists()
    for flags, count in [(["--header"], 2), (["--header", "yes"], 2), (["--no-header"], 3), (["--header", "no"], 3)]:
        command(*base, *flags, "x.csv")
        assert len(texts("x.jsonl")) == count
    assert "either" in refused(capsys, *base, "x.csv", "--header", "--no-header")


def test_a_list_of_words_needs_a_known_header_or_a_flag():
    pairs = [("color", "colour"), ("center", "centre"), ("gray", "grey")]
    for header in [("American", "British"), ("US", "UK"), ("en-US", "en-GB")]:
        assert texts(write("x.csv", [header, *pairs])) == pairs
    assert texts(write("x.csv", [("harbor", "harbour"), *pairs]))[1:] == pairs
    for first in [("truck", "lorry"), ("Harbor", "Harbour"), ("north", "south")]:
        with pytest.raises(DialocError, match="--no-header"):
            load_contrast(write("x.csv", [first, *pairs]))


@pytest.mark.parametrize("script", ["latin", "han"])
def test_a_corpus_takes_no_other_column_for_a_variety(script, caplog):
    pairs = SCRIPTS[script][1]
    with caplog.at_level(logging.INFO, "dialoc"):
        rows = [(f"p{n}", a, b, b[::-1]) for n, (a, b) in enumerate(pairs)]
        assert list(load_corpus(write("x.csv", [("pair_id", "src", "one", "two"), *rows])).columns) == [
            "src",
            "one",
            "two",
        ]
    assert "(pair_id) are not" in caplog.text
    for name, cell in [("notes", pairs[0][0]), ("topic", "home")]:
        write("x.csv", [("standard", "dialect", name), *((*pair, cell) for pair in pairs)])
        with pytest.raises(DialocError, match=f"'{name}' a variety"):
            load_corpus("x.csv")
        assert len(load_corpus("x.csv", ["standard", "dialect"]).columns) == 2


def test_a_stray_carriage_return_ends_no_row():
    corpus = read_aligned({code: FILES / f"stray_cr.{code}" for code in ("nob", "nno")})
    assert len(corpus) == 3 and [column[1] for column in corpus.columns.values()] == ["Hun sov.", "Ho sov."]
    assert read_sentences(FILES / "stray_cr.nob").texts == ["Jeg kom hjem.", "Hun sov.", "Vi spiste."]
    Path("x.tsv").write_bytes("他沒有\r錢。\t佢冇錢。\n我們不去。\t我哋唔去。\n".encode())
    assert texts("x.tsv") == [("他沒有\n錢。", "佢冇錢。"), ("我們不去。", "我哋唔去。")]
    Path("mac.tsv").write_bytes("他沒有錢。\t佢冇錢。\r我們不去。\t我哋唔去。\r".encode())
    assert texts("mac.tsv") == [("他沒有錢。", "佢冇錢。"), ("我們不去。", "我哋唔去。")]


@pytest.mark.parametrize("text", ["Hun går på tur.", "학교에 갑니다.", "がっこうへ行きます。"])
def test_two_encodings_of_one_sentence_are_identical(text):
    forms = [unicodedata.normalize(form, text) for form in ("NFC", "NFD")]
    assert forms[0] != forms[1]
    assert load_contrast(write("x.csv", [("text_a", "text_b"), forms]))[0].defect == "identical on both sides"


SENTENCES = [("Jeg vet ikke.", "Eg veit ikkje."), ("Hun kom hjem.", "Ho kom heim."), ("Vi spiste fisk.", "Vi åt fisk.")]
WORDS = [("jeg", "eg"), ("ikke", "ikkje"), ("hun", "ho")]


def beside(pairs, *cells):
    return [(*pair, cell) for pair, cell in zip(pairs, cells, strict=True)]


@pytest.mark.parametrize(
    ("rows", "pairs"),
    [
        (beside(SENTENCES, "-", "4", "5"), SENTENCES),
        ([("nb", "nn", *pair) for pair in SENTENCES], SENTENCES),
        (
            [SENTENCES[0], (), ("Auf Deutsch", "Uf Deutsch"), (), SENTENCES[1], (), SENTENCES[2]],
            [SENTENCES[0], ("Auf Deutsch", "Uf Deutsch"), *SENTENCES[1:]],
        ),
        ([("Author", "K. N."), ("id", "nb", "nn"), *((n, *pair) for n, pair in enumerate(SENTENCES))], SENTENCES),
        ([("Oslo speaker", "Trøndersk mål"), *SENTENCES], SENTENCES),
        ([("comment_standard", "comment_dialect"), *SENTENCES], SENTENCES),
        (
            [("nb", "nn", "document"), *beside(SENTENCES, "Et dukkehjem akt en", "Et dukkehjem akt to", "Sult del en")],
            SENTENCES,
        ),
        ([("nb", "nn", "source"), *beside(WORDS, "NRK", "VG", "Dag")], WORDS),
        ([("Oslo", "Voss"), *WORDS], WORDS),
        (
            [SENTENCES[0], (), ("Norsk", "Nynorsk"), *SENTENCES[1:]],
            [SENTENCES[0], ("Norsk", "Nynorsk"), *SENTENCES[1:]],
        ),
    ],
)
def test_other_cells_do_not_change_what_the_pairs_are(rows, pairs):
    assert texts(write("x.tsv", rows)) == pairs


@pytest.mark.parametrize(
    "rows",
    [
        [("comment", "translation", "author"), *beside(SENTENCES, "x", "y", "x")],
        [("standard", "dialect", "example", "translation"), *((*w, *s) for w, s in zip(WORDS, SENTENCES, strict=True))],
        [("arabizi", "arabic", "english"), ("3ayez", "عايز", "want"), ("7elw", "حلو", "nice"), ("ba7r", "بحر", "sea")],
        [("Kjære venn:", "Kjære ven,"), *SENTENCES],
        [("电话", "電話"), ("学校", "學校"), ("时间", "時間")],
    ],
)
def test_a_doubtful_table_is_asked_about(rows):
    with pytest.raises(DialocError, match="--columns|--no-header"):
        load_contrast(write("x.tsv", rows))
