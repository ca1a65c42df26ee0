import json
import threading
from pathlib import Path

import pytest
import requests
from werkzeug import Response

from dialoc import DialocError, load_contrast
from dialoc.contrasts import ChatEndpoint, build_paraphrases
from dialoc.contrasts.sources import network
from dialoc.contrasts.sources.paraphrase import PROMPT, rejection
from dialoc.models import LocalChat
from tests.support import command, downloaded, refused

SOURCE = "Jeg vet ikke hvor mye fisk de fikk i garnet i natt."
GOOD = "Hvor stor nattens garnfangst ble for dem, aner jeg ikke."


def reply(text, finish="stop"):
    return Response(json.dumps({"choices": [{"message": {"content": text}, "finish_reason": finish}]}))


def serve(httpserver, responses):
    queue = iter(responses)
    httpserver.expect_request("/v1/chat/completions", method="POST").respond_with_handler(lambda _: next(queue))
    return httpserver.url_for("/v1")


def test_bad_replies_are_rejected_and_counted(httpserver):
    replies = [
        reply(f'"{GOOD}"'),
        reply("I'm sorry, but I can't help with that."),
        reply("Beklager, jeg kan ikke hjelpe med dette."),
        reply(None),
        reply(f"Her er en omskrivning: {GOOD}"),
        reply(f"Gjerne!\n\n{GOOD}"),
        reply(SOURCE.lower()),
        reply(GOOD, "length"),
        reply(GOOD[:30]),
        reply("I do not know how much fish they caught in the net last night."),
    ]
    contrast = build_paraphrases([SOURCE] * 10, ChatEndpoint(serve(httpserver, replies), "m"), language="nob")
    assert contrast.texts_b == [GOOD]
    expected = {"refusal": 3, "preamble": 2, "copy": 1, "cut off": 2, "another language": 1}
    assert contrast.provenance["steps"][-1]["rejected"] == expected


def test_real_paraphrases_pass_and_translations_do_not():
    def share_rejected(name):
        return sum(bool(rejection(pair.text_a, pair.text_b, True)) for pair in load_contrast(name)) / 200

    assert share_rejected("d3") < 0.03 and share_rejected("d2") > 0.97


def test_retry_after_is_honoured(httpserver, monkeypatch):
    waits = []
    monkeypatch.setattr("urllib3.util.retry.time.sleep", waits.append)
    url = serve(httpserver, [Response("slow down", 429, {"Retry-After": "7"}), reply(GOOD)])
    assert len(build_paraphrases([SOURCE], ChatEndpoint(url, "m"), language="nob")) == 1
    assert 7 in waits


def test_retries_are_bounded_paid_answers_are_kept_and_the_key_is_not(httpserver, monkeypatch, quick_retries, capsys):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    failures = [Response("failed for sk-secret", 500)] * (network.RETRIES + 1)
    url = serve(httpserver, [reply(GOOD), *failures, reply(GOOD)])
    Path("s.txt").write_text(f"{SOURCE}\n{SOURCE}\n")
    build = ["contrasts", "build", "paraphrase", "--sentences", "s.txt", "--language", "nob", "--model", "m"]
    build += ["--key-variable", "MY_KEY"]
    message = refused(capsys, *build, "--server", url, "--out", "x.jsonl")
    assert "answered 500" in message and "sk-secret" not in message and not Path("x.jsonl").exists()
    command(*build, "--server", url, "--out", "x.jsonl")
    assert len(load_contrast("x.jsonl")) == 2 and len(httpserver.log) == len(failures) + 2
    assert httpserver.log[0][0].headers["Authorization"] == "Bearer sk-secret"
    assert "sk-secret" not in Path("x.jsonl.meta.json").read_text()


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (Response("Could not finish: max_tokens or model output limit was reached.", 400), "--max-new-tokens"),
        (Response("no", 401), "--key-variable"),
        (Response('{"choices": []}'), "wrong form"),
        (reply(SOURCE), "copy: 1"),
    ],
)
def test_a_useless_server_is_explained(response, message, httpserver):
    with pytest.raises(DialocError, match=message):
        build_paraphrases([SOURCE], ChatEndpoint(serve(httpserver, [response]), "m"), language="nob")


def test_a_silent_server_times_out(httpserver, monkeypatch):
    monkeypatch.setattr(network, "RETRIES", 0)
    release = threading.Event()
    httpserver.expect_request("/chat/completions").respond_with_handler(lambda _: release.wait(5) and reply(GOOD))
    with pytest.raises(DialocError, match="no answer in 0.1 s"):
        build_paraphrases([SOURCE], ChatEndpoint(httpserver.url_for("/"), "m", timeout=0.1), language="nob")
    release.set()
    # The server answers in turn. Without this, the late request could land in the next test's log.
    requests.post(httpserver.url_for("/chat/completions"), timeout=30)


@pytest.mark.slow
def test_a_local_model_answers_as_it_does_in_transformers_and_every_reply_is_accounted_for():
    from dialoc.models.loading import load_weights

    source = downloaded("smollm2-135m")
    chat = LocalChat("smollm2-135m", device="cpu", temperature=0, max_new_tokens=24)
    sentences = load_contrast("d2").texts_b[:6]
    prompt, tokenizer = PROMPT.format(language="English", sentence=sentences[0]), source.tokenizer()
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    output = load_weights(source).generate(**inputs, max_new_tokens=24, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    assert chat([prompt], 0)[0][0] == tokenizer.decode(output, skip_special_tokens=True)
    contrast = build_paraphrases(sentences, chat, language="eng")
    assert len(contrast) + sum(contrast.provenance["steps"][-1]["rejected"].values()) == 6


def error(status, message, **more):
    return Response(json.dumps({"error": {"message": message, **more}}), status)


def test_a_reasoning_model_gets_the_parameters_that_it_takes(httpserver):
    def handler(request):
        if "max_tokens" in request.json:
            message = (
                "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
            )
            return error(400, message, param="max_tokens")
        if "temperature" in request.json:
            return error(400, "Unsupported value: 'temperature' does not support 0.7 with this model.")
        return (
            reply(f"<think>Hm.\nSo.</think>\n{GOOD}")
            if request.json["max_completion_tokens"] > 500
            else reply("", "length")
        )

    httpserver.expect_request("/chat/completions").respond_with_handler(handler)
    url = httpserver.url_for("/")
    contrast = build_paraphrases([SOURCE] * 3, ChatEndpoint(url, "m", max_new_tokens=2000), language="nob")
    assert contrast.texts_b == [GOOD] * 3 and len(httpserver.log) == 5
    assert "the model's own temperature" in contrast.provenance["steps"][-1]["asked_with"]
    with pytest.raises(DialocError, match="budget of 256 tokens.*--max-new-tokens"):
        build_paraphrases([SOURCE], ChatEndpoint(url, "m"), language="nob")


@pytest.mark.parametrize(
    ("refusal", "reason"),
    [
        (error(400, "The prompt was filtered.", code="content_filter"), "The prompt was filtered."),
        (error(403, "Your input was flagged, sk-secret."), "Your input was flagged, ***."),
        (error(400, "输入内容可能包含不适当的内容"), "不适当"),
        (Response(json.dumps({"choices": [{"message": {}, "finish_reason": "content_filter"}]})), "content_filter"),
    ],
)
def test_a_filtered_sentence_is_counted_and_the_build_goes_on(refusal, reason, httpserver, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    handler = httpserver.expect_request("/chat/completions").respond_with_handler
    handler(lambda request: refusal if "Forbudt" in request.json["messages"][0]["content"] else reply(GOOD))
    contrast = build_paraphrases(
        ["Forbudt.", SOURCE], ChatEndpoint(httpserver.url_for("/"), "m", "MY_KEY"), language="nob"
    )
    ((stated, count),) = contrast.provenance["steps"][-1]["rejected"].items()
    assert contrast.texts_a == [SOURCE] and reason in stated and count == 1


@pytest.mark.parametrize(
    ("status", "message"), [(400, "answered 400.*No such model"), (403, "No such model.*valid key")]
)
def test_a_refusal_of_every_request_stops_the_build_at_once(status, message, httpserver):
    httpserver.expect_request("/chat/completions").respond_with_response(
        error(status, "No such model, or the key was flagged.")
    )
    with pytest.raises(DialocError, match=message):
        build_paraphrases([SOURCE] * 9, ChatEndpoint(httpserver.url_for("/"), "m"), language="nob")
    assert len(httpserver.log) == 2


@pytest.mark.parametrize("end", ["", "/", "/chat/completions"])
def test_azures_query_and_key_header_are_sent_and_not_recorded(end, httpserver, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret")
    path, query = "/openai/deployments/m", "api-version=2024-10-21"
    expected = httpserver.expect_request(f"{path}/chat/completions", query_string=query, headers={"api-key": "secret"})
    expected.respond_with_response(reply(GOOD))
    contrast = build_paraphrases(
        [SOURCE], ChatEndpoint(f"{httpserver.url_for(path)}{end}?{query}", "m", "MY_KEY"), language="nob"
    )
    assert contrast.texts_b == [GOOD] and query not in json.dumps(contrast.provenance)


def test_openais_key_goes_to_no_other_server(httpserver, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    Path("s.txt").write_text(f"{SOURCE}\n")
    build = ["contrasts", "build", "paraphrase", "--sentences", "s.txt", "--language", "nob", "--model", "m"]
    command(*build, "--server", serve(httpserver, [reply(GOOD)]) + "?api-version=1", "--out", "x.jsonl")
    assert httpserver.log and not any("sk-secret" in str(request.headers) for request, _ in httpserver.log)


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://api.openai.com@host.example/v1", False),
        ("https://host.example/https://api.openai.com/v1", False),
    ],
)
def test_openai_gets_its_key_over_https_alone(url, is_sent, monkeypatch):
    """No request is made."""
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    sent = []
    monkeypatch.setattr(network, "request", lambda *_, headers, **__: sent.append(headers) or requests.Response())
    ChatEndpoint(url, "m")._post("Hei", 0)
    assert sent == [{"Authorization": "Bearer sk-secret"} if is_sent else {}]
