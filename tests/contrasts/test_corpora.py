import gzip
import io
import json
import tarfile
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from dialoc import Corpus, DialocError, load_contrast, load_corpus
from dialoc.contrasts import load_hub_corpus, read_aligned, wikipedia_sentences
from dialoc.contrasts.corpus import independent_groups
from dialoc.contrasts.sources import published
from dialoc.contrasts.varieties import groups, members, variety
from tests.support import command, data, refused


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def hub_folder(name, tables):
    """A data set as the hub lays it out, from {(config, split): rows}."""
    configs = {}
    for (config, split), rows in tables.items():
        write(f"{name}/{config}/{split}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        configs.setdefault(config, []).append({"split": split, "path": f"{config}/{split}.jsonl"})
    card = {"configs": [{"config_name": config, "data_files": splits} for config, splits in configs.items()]}
    write(f"{name}/README.md", f"---\n{json.dumps(card)}\n---\n")
    return Path(name).resolve()


@pytest.fixture(autouse=True)
def datasets_stays_local(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


def assert_disjoint(train, test):
    def texts(corpus):
        return {text for column in corpus.columns.values() for text in column} | set(filter(None, corpus.documents))

    assert len(train) and len(test) and not texts(train) & texts(test)


def test_real_flores():
    corpus = load_corpus("flores", ["arabic"], path=data("flores200_dataset.tar.gz"))
    assert len(corpus.columns) == 9 and (len(corpus), sum(corpus.held_out)) == (997 + 1012, 1012)
    train, test = load_corpus("norwegian", path=data("flores200_dataset.tar.gz")).split()
    assert_disjoint(train, test)
    assert len(test) == 1012 and all(row.startswith("dev-") for row in train.ids)
    with pytest.raises(DialocError, match="Did you mean 'nno_Latn'"):
        load_corpus("flores", ["nob", "nno_latin"], path=data("flores200_dataset.tar.gz"))


def test_real_ntrex():
    corpus = load_corpus("ntrex", ["por-BR", "por", "eng"], path=data("ntrex"))
    assert len(corpus) == 1997 and not any("\r" in text for text in corpus.columns["por"])
    assert corpus.variety("por").name == "European Portuguese" and corpus.column("pt-BR") == "por-BR"
    assert_disjoint(*corpus.split())


def test_real_tatoeba():
    german, kven = (load_corpus(group, path=data("tatoeba")) for group in ("german", "finnish-kven"))
    assert (len(german), len(kven)) == (9999, 389)
    for corpus, sizes in [(german, [1000, 1000]), (kven, [243, 146])]:
        assert [len(part) for part in corpus.split()] == sizes
        assert_disjoint(*corpus.split())


@given(st.lists(st.tuples(*[st.integers(0, 60)] * 3), min_size=8, max_size=25), st.integers(0, 9))
def test_a_split_shares_nothing_and_is_seeded(rows, seed):
    rows = [*rows, *((n, n, n) for n in range(100, 125))]
    a, b, documents = (
        [f"{side}{n}" for n in column] for side, column in zip("abd", zip(*rows, strict=True), strict=True)
    )
    corpus = Corpus("x", {"a": a, "b": b}, documents=documents)
    assert_disjoint(*corpus.split(seed=seed))
    assert corpus.split(seed=seed) == corpus.split(seed=seed) != corpus.split(seed=seed + 1)


def test_a_limit_keeps_the_publishers_split_and_documents_are_units_only_if_there_are_enough():
    rows = [str(n) for n in range(60)]
    corpus = Corpus("x", {"a": rows}, documents=[str(n // 2) for n in range(60)], held_out=[n >= 50 for n in range(60)])
    assert corpus.first(2).columns["a"] == ["0", "1", "50", "51"]
    assert [len(set(independent_groups(part))) for part in (corpus, corpus[:10])] == [30, 10]


def test_a_corpus_too_small_to_split():
    with pytest.raises(DialocError, match="too small to split"):
        Corpus("x", {"a": ["same"] * 4, "b": list("wxyz")}).split()


def test_the_flores_download_is_checked_and_cached_and_equals_the_folder(httpserver, monkeypatch):
    buffer = io.BytesIO()
    for split in ("dev", "devtest"):
        for code in ("nob_Latn", "nno_Latn"):
            write(f"flores200_dataset/{split}/{code}.{split}", f'"{code} {split} 1\n{code} {split} 2\n')
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.add("./flores200_dataset")
    httpserver.expect_request("/f.tar.gz").respond_with_data(buffer.getvalue())
    monkeypatch.setitem(published.URLS, "flores", httpserver.url_for("/f.tar.gz"))
    with pytest.raises(DialocError, match="checksum"):
        load_corpus("norwegian")
    monkeypatch.setattr(published, "FLORES_SHA256", sha256(buffer.getvalue()).hexdigest())
    assert load_corpus("norwegian") == load_corpus("norwegian") == load_corpus("norwegian", path="flores200_dataset")
    assert load_corpus("norwegian").columns["nno"][2] == '"nno_Latn devtest 1' and len(httpserver.log) == 2


def test_ntrex_and_tatoeba_downloads(httpserver, monkeypatch):
    served = {
        "/NTREX-128/newstest2019-src.eng.txt": b"Yes.\r\n",
        "/NTREX-128/newstest2019-ref.nob.txt": b"Ja.\r\n",
        "/DOCUMENT_IDS.tsv": b"bbc.1\r\n",
        "/test/v2023-09-26/tatoeba-test-v2023-09-26.fin-fkv.txt.gz": gzip.compress(b'fin\tfkv_Latn\t"On.\tOon.\n'),
    }
    for path, content in served.items():
        httpserver.expect_request(path).respond_with_data(content)
    httpserver.expect_request("/NTREX-128/newstest2019-ref.nbo.txt").respond_with_data("", 404)
    for source in ("ntrex", "tatoeba"):
        monkeypatch.setitem(published.URLS, source, httpserver.url_for("").rstrip("/"))
    assert load_corpus("ntrex", ["nob", "eng"]).columns == {"nob": ["Ja."], "eng": ["Yes."]}
    assert load_corpus("tatoeba", ["fkv", "fin"]).columns == {"fkv": ["Oon."], "fin": ['"On.']}
    with pytest.raises(DialocError, match="404.*Did you mean"):
        load_corpus("ntrex", ["nbo", "eng"])


def test_frmt_joins_on_the_english(httpserver, monkeypatch):
    for bucket in ("lexical", "entity", "random"):
        for split in ("exemplars", "dev", "test"):
            for region, order in [("BR", "123"), ("PT", "21")]:
                name = f"{bucket}_bucket/pt_{bucket}_{split}_en_pt-{region}.tsv"
                text = "".join(f'"{bucket} {split} {n}\t{region} {bucket} {split} {n}\n' for n in order)
                write(f"frmt/{name}", text)
                httpserver.expect_request(f"/{name}").respond_with_data(text)
    monkeypatch.setitem(published.URLS, "frmt", httpserver.url_for("").rstrip("/"))
    corpus = load_corpus("portuguese", path="frmt")
    assert corpus == load_corpus("portuguese") and [len(part) for part in corpus.split()] == [12, 6]
    assert all(pair.text_a[2:] == pair.text_b[2:] for pair in corpus.contrast("pt-BR", "pt-PT"))


def test_madar_joins_on_the_id_and_matches_splits_exactly():
    splits = ["corpus-6-train", *(f"corpus-6-test-corpus-26-{split}" for split in ("train", "dev", "test"))]
    for city, step in [("MSA", 1), ("Cairo", -1)]:
        rows = [f"{n}\t{split}\tX\t{city} {n}\n" for n, split in enumerate(splits)][::step]
        write(f"madar/MADAR.corpus.{city}.tsv", "sentID.BTEC\tsplit\tlang\tsent\n" + "".join(rows))
    corpus = load_corpus("madar", ["MSA", "CAI"], path="madar")
    assert corpus.columns["CAI"] == ["Cairo 1", "Cairo 2", "Cairo 3"] and corpus.held_out == [
        False,
        False,
        True,
    ]
    with pytest.raises(DialocError, match="registration"):
        load_corpus("arabic")


def test_flores_plus_and_any_hub_data_set():
    rows = {
        code: [{"id": n, "text": f"{code}{n}"} for n in order]
        for code, order in [("nob_Latn", [0, 1]), ("nno_Latn", [1, 0])]
    }
    folder = hub_folder("plus", {(code, "dev"): table for code, table in rows.items()})
    assert load_corpus("flores-plus", ["nob", "nno"], path=folder, split="dev").columns["nno"] == [
        "nno_Latn0",
        "nno_Latn1",
    ]
    folder = hub_folder("opus", {("all", "train"): [{"translation": {"nb": "Jeg", "nn": "Eg"}}]})
    assert load_hub_corpus(str(folder), ["translation.nb", "translation.nn"]).columns == {
        "nb": ["Jeg"],
        "nn": ["Eg"],
    }
    with pytest.raises(DialocError, match="Did you mean 'translation'"):
        load_hub_corpus(str(folder), ["translaton.nb", "translation.nn"])


def test_wikipedia_leads_keep_ordinals_and_abbreviations_whole():
    leads = [
        f"Skipet nr. {n} (sjøsatt 12. september 1958 i St. Petersburg) var bl.a. ca. 30 meter langt." for n in range(30)
    ]
    articles = [{"text": f"{lead} Det sank senere.\n\nHistorie"} for lead in leads] + [
        {"text": "Kort."},
        {"text": ""},
    ]
    options = {"dataset": str(hub_folder("wiki", {("20231101.no", "train"): articles}))}
    assert sorted(wikipedia_sentences("nob", 30, **options).texts) == sorted(leads)
    first, again, other = (wikipedia_sentences("no", 5, seed=seed, **options).texts for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(DialocError, match="only 30 lead sentences"):
        wikipedia_sentences("no", 31, **options)
    with pytest.raises(DialocError, match="Did you mean '20231101.no'"):
        wikipedia_sentences("noo", 1, **options)


def test_aligned_files_keep_blank_lines_in_place_and_must_be_equally_long(capsys):
    write("a.txt", "En.\n\nTre\u2028her.\n\n")
    write("b.txt", "Ein.\r\nTo.\r\nTri.")
    assert read_aligned({"a": "a.txt", "b": "b.txt"}).columns["a"] == ["En.", "", "Tre\u2028her."]
    build = [
        "contrasts",
        "build",
        "parallel",
        "--files",
        "a.txt",
        "b.txt",
        "--varieties",
        "nob",
        "nno",
        "--out",
    ]
    command(*build, "x.jsonl")
    assert load_contrast("x.jsonl")[2].text_b == "Tri."
    write("b.txt", "Ein.\n")
    assert "nob has 3, nno has 1" in refused(capsys, *build, "y.jsonl")


def test_the_seven_groups_can_be_extended(monkeypatch):
    assert len(groups()) == 7 and len(members(groups()["arabic"], "madar")) == 26
    write(
        "mine.toml",
        '[varieties]\nswg = {name = "Swabian"}\n'
        '[groups]\nsouth = {dominant = "deu", others = ["swg"], source = "tatoeba"}',
    )
    monkeypatch.setenv("DIALOC_VARIETIES", "mine.toml")
    write("t.txt", "deu\tswg\tIch.\tI.\n")
    assert load_corpus("south", path="t.txt").columns["swg"] == ["I."] and variety("swg").name == "Swabian"


@pytest.mark.parametrize(
    ("pair", "codes", "third"),
    [("nor-nor", ["nob", "nno"], "nor"), ("eng-nor", ["nob", "eng"], "nno"), ("ara-ara", ["arz", "arb"], "apc")],
)
def test_tatoeba_files_a_variety_under_its_macrolanguage(pair, codes, third, httpserver, monkeypatch):
    a, b = codes
    text = f"{a}\t{b}\tA1.\tB1.\n{b}\t{third}\tB2.\tC2.\n{b}\t{a}\tB3.\tA3.\n"
    name = f"tatoeba-test-v2023-09-26.{pair}.txt"
    httpserver.expect_request(f"/test/v2023-09-26/{name}.gz").respond_with_data(gzip.compress(text.encode()))
    monkeypatch.setitem(published.URLS, "tatoeba", httpserver.url_for("").rstrip("/"))
    write(f"copy/{name}", text)
    for path in (None, "copy"):
        assert load_corpus("tatoeba", codes, path=path).columns == {a: ["A1.", "A3."], b: ["B1.", "B3."]}


@pytest.mark.parametrize("levant", [("apc_Arab_nort3139", "apc_Arab_sout3123"), ("apc_Arab", "ajp_Arab")])
def test_the_arabic_group_loads_from_flores_plus(levant):
    codes = [*levant, *(f"{code}_Arab" for code in ("arb", "acm", "acq", "aeb", "ars", "ary", "arz"))]
    folder = hub_folder("plus", {(code, "dev"): [{"id": 0, "text": code}] for code in codes})
    columns = load_corpus("flores-plus", ["arabic"], path=folder, split="dev").columns
    assert len(columns) == 9 and (*columns["apc"], *columns["ajp"]) == levant


def test_wikipedia_counts_words_without_spaces_and_says_how_it_sampled():
    leads = {"zh": "这座城市位于河的北岸，是一个有很多工厂的地方。", "th": "เมืองนี้ตั้งอยู่ทางเหนือของแม่น้ำและมีโรงงานจำนวนมาก"}
    folder = hub_folder("wiki", {(f"20231101.{code}", "train"): [{"text": lead}] for code, lead in leads.items()})
    for code, lead in leads.items():
        sentences = wikipedia_sentences(code, 1, dataset=str(folder))
        assert sentences.texts == [lead] and "not a random sample" in sentences.provenance["sources"][0]["sampling"]
