import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, strategies as st

import dialoc
from dialoc import Contrast, DialocError, Pair, contrasts
from tests.support import command, data, refused

FILES = Path(__file__).with_name("files")
CAUSES = FILES / "causes_id.jsonl", FILES / "causes_jakarta.jsonl"


def frames():
    return [pd.read_json(path, lines=True) for path in CAUSES]


def texts(contrast):
    return [(pair.text_a, pair.text_b) for pair in contrast]


def test_two_tables_are_joined_by_their_key_in_any_order_and_format():
    first, second = frames()
    second[::-1].assign(idx=lambda rows: rows["idx"].astype(float), note="x").to_csv(
        "jakarta.csv", index=False, sep=";"
    )
    command("contrasts", "import", CAUSES[0], "jakarta.csv", "--text", "premise", "--join", "idx", "--out", "c.jsonl")
    joined = dialoc.load_contrast("c.jsonl")
    assert texts(joined) == list(zip(first["premise"], second["premise"], strict=True))
    assert [(pair.id, pair.lang_a, pair.lang_b) for pair in joined] == [(n, "causes_id", "jakarta") for n in "123"]
    by_side = {
        f"choice{n}_{side}": rows[f"choice{n}"][1] for n in (1, 2) for side, rows in zip("ab", frames(), strict=True)
    }
    assert joined[1].columns == by_side | {"question": "effect", "label": 1, "note": "x"}


def test_keys_that_do_not_match_are_named_and_never_paired_by_guess(caplog):
    first, second = frames()
    second.assign(idx=[1, 3, 9]).to_csv("moved.csv", index=False)
    joined = contrasts.join_tables(CAUSES[0], "moved.csv", join="idx")
    assert texts(joined) == [(first["premise"][0], second["premise"][0]), (first["premise"][2], second["premise"][1])]
    assert joined.provenance["unmatched_keys"] == [["2"], ["9"]] and "[2]" in caplog.text and "[9]" in caplog.text
    for rows, options, message in [
        (second.assign(idx=[1, 3, 9]), {}, "different orders"),
        (first[::-1].drop(columns="idx"), {}, "premise in different orders"),
        (second[:2], {}, "3 and 2 rows"),
        (second.assign(idx=[1, 1, 2]), {"join": "idx"}, "line 3: the key '1' is also on line 2"),
        (second.assign(idx=[1, None, 2]), {"join": "idx"}, "line 3: the key 'idx' is empty"),
        (second.assign(idx=[7, 8, 9]), {"join": "idx"}, "No idx stands in both"),
        (second.rename(columns={"premise": "start"}), {}, "which column holds the text"),
    ]:
        rows.to_csv("bad.csv", index=False)
        with pytest.raises(DialocError, match=message):
            contrasts.join_tables(CAUSES[0], "bad.csv", **options)


def test_parallel_files_that_are_tables_give_their_texts():
    frames()[0][["premise"]].to_csv("one.csv", index=False)
    for number, files in enumerate([CAUSES, ("one.csv", CAUSES[1], "--text", "premise")]):
        command(
            "contrasts", "build", "parallel", "--varieties", "id", "jkt", "--out", f"{number}.jsonl", "--files", *files
        )
        built = dialoc.load_contrast(f"{number}.jsonl")
        assert (
            texts(built) == list(zip(*(rows["premise"] for rows in frames()), strict=True)) and built[0].lang_b == "jkt"
        )
    Path("noted.tsv").write_text("# A note\nid|text\n1|Ja, takk.\n")
    for table in (CAUSES[0], "one.csv", "noted.tsv"):
        with pytest.raises(DialocError, match="is a table"):
            contrasts.read_aligned({"a": table, "b": table})


def test_the_published_benchmarks_import_as_they_are():
    copa = contrasts.join_tables(
        *(data("dialect-copa", name, "train.jsonl") for name in ("copa-sl", "copa-sl-cer")), join="idx"
    )
    copal = contrasts.join_tables(
        *(data("copal-id", f"test_copal{end}.csv") for end in ("", "_colloquial")), join="idx"
    )
    assert (len(copa), len(copal), copa[0].lang_b) == (400, 559, "copa-sl-cer")
    assert all({"choice1_a", "choice2_b"} < set(pair.columns) for pair in [*copa, *copal])


@pytest.mark.parametrize("name", ["commented_words.tsv", "commented_fields.tsv"])
@pytest.mark.parametrize("header", [None, False])
def test_comments_are_no_pairs(name, header):
    expected = [("harbor", "harbour"), ("liter", "litre"), ("mold", "mould"), ("tire", "tyre")]
    assert texts(dialoc.load_contrast(FILES / name, header=header)) == expected


def test_a_comment_may_be_the_header_and_a_hashtag_or_a_heading_is_none():
    Path("a.csv").write_text("# Made by hand, in May\n# text_b,text_a\nEg veit,Jeg vet\n# later, more\nHo,Hun\n")
    assert texts(dialoc.load_contrast("a.csv")) == [("Jeg vet", "Eg veit"), ("Hun", "Ho")]
    Path("c.csv").write_text("# Word list: American, British\nus,uk\ngray,grey\n")
    assert texts(dialoc.load_contrast("c.csv")) == [("gray", "grey")]
    for first in [("#valg er i dag.", "#val er i dag."), ("# Jeg vet det.", "# Eg veit det.")]:
        Path("b.tsv").write_text("\t".join(first) + "\nHun er her.\tHo er her.\n")
        assert texts(dialoc.load_contrast("b.tsv"))[0] == first


def test_a_map_is_a_pair_for_each_key_and_a_record_is_one_pair():
    expected = json.loads((FILES / "word_map.json").read_text())
    assert texts(dialoc.load_contrast(FILES / "word_map.json")) == list(expected.items())
    for record in (
        {"text_a": "Jeg vet", "text_b": "Eg veit", "by": "x", "at": "y", "to": "z"},
        {"nb": "Jeg vet", "nn": "Eg veit"},
    ):
        Path("one.json").write_text(json.dumps(record))
        assert texts(dialoc.load_contrast("one.json")) == [("Jeg vet", "Eg veit")]


def test_labels_and_answers_are_no_side():
    with pytest.raises(DialocError, match="labelled sentences, and not pairs"):
        dialoc.load_contrast(FILES / "long_format.csv")
    long_labels = {"pt-BR": "Portuguese of southern Brazil", "pt-PT": "Portuguese of northern Portugal"}
    with pytest.raises(DialocError, match="labelled sentences"):
        contrasts.normalise(pd.read_csv(FILES / "long_format.csv").set_axis(["x", "y"], axis=1).replace(long_labels))
    first = dialoc.load_contrast(FILES / "answer_columns.csv")[0]
    assert first.text_b == "The capital of Italy is" and first.columns == {"answer_a": "Madrid", "answer_b": "Rome"}
    assert "spreadsheet's error" in Pair("Ja.", "#REF!").defect


def test_single_words_above_sentences_are_asked_about_in_a_way_that_every_command_can_follow(tiny, capsys):
    body = "The gray cat sat down.,The grey cat sat down.\nIt is my favorite one.,It is my favourite one.\n"
    for first in ("Truck,Lorry", "Yankee,Limey <i>"):
        Path("p.csv").write_text(f"{first}\n{body}")
        message = refused(capsys, "study", "--contrast", "p.csv", "--model", tiny)
        assert "text_a and text_b" in message and "--" not in message.partition("`dialoc contrasts import`")[0]


def built(entries, sentences, **options):
    return texts(contrasts.build_word_pairs(Contrast("list", entries), sentences, **options))


def test_whole_words_are_replaced_in_any_script_and_keep_their_case():
    sentences = ["Color me COLOR, colorful color.", "The Gas Station is gray.", "A grey sky.", "No such word."]
    assert built([("color", "colour"), ("gas station", "petrol station"), ("gray", "grey")], sentences) == [
        (sentences[0], "Colour me COLOUR, colorful colour."),
        (sentences[1], "The Petrol Station is gray."),
    ]
    assert built([("出租车", "计程车"), ("租", "借")], ["我坐出租车去。"]) == [("我坐出租车去。", "我坐计程车去。")]
    assert built([("ماذا", "إيه")], ["ماذا تريد؟", "لماذا تريد؟"]) == [("ماذا تريد؟", "إيه تريد؟")]
    assert built([("Straße", "Strasse")], ["Eine Strasse hier."]) == [("Eine Straße hier.", "Eine Strasse hier.")]


@given(
    st.lists(st.lists(st.sampled_from(["gray", "tire", "mold", "cat"]), min_size=1, max_size=4), min_size=1),
    st.integers(1, 3),
)
def test_each_pair_differs_in_one_word_of_which_there_are_only_so_many(sentences, most):
    entries = {"gray": "grey", "tire": "tyre", "mold": "mould"}
    pairs = built(entries.items(), [" ".join(words) for words in [["gray"], *sentences]], per_word=most)
    changes = [{(a, b) for a, b in zip(*map(str.split, pair), strict=True) if a != b} for pair in pairs]
    assert all(len(change) == 1 and change < entries.items() for change in changes)
    assert max(map(changes.count, changes)) <= most and len(dict(pairs)) == len(pairs)


def test_the_command_passes_on_the_lists_other_columns():
    Path("list.csv").write_text("american,british,feature\ncolor,colour,our\nrealize,realise,ise\n")
    Path("text.txt").write_text("I realize it.\nWhat a color!\nNothing here.\n")
    command("contrasts", "build", "words", "--words", "list.csv", "--sentences", "text.txt", "--out", "p.jsonl")
    first, second = dialoc.load_contrast("p.jsonl")
    assert (first.text_b, first.lang_b, second.columns["feature"]) == ("I realise it.", "british", "our")
