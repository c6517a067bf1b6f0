"""The LLM: its logic on scripted replies, and the wire against a real server."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from autotune.agent.advisor import KEY_VARIABLE, TRIALS_A_CALL, Advisor
from autotune.agent.evidence import Evidence
from autotune.config import Llm, load_config
from autotune.errors import InputError
from autotune.recipe import Recipe
from autotune.trial import Failure, Result
from tests.figures import goal, result
from tests.plans import allowed_for
from tests.servers import advice, free_port, scripted_llm, serving

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Consultation:
    def __init__(self, bundle, url, model="local:test", **caps):
        self.advisor = Advisor(Llm(model=model, url=url, **caps), allowed_for(bundle), None)
        self.evidence = Evidence(goal(), Recipe())
        self.evidence.add(result(Recipe("onnxruntime", fusion=True, threads=2)))
        self.evidence.add(Result(Recipe(), failure=Failure("error", "bad row: 'my diagnosis'")))

    def start(self):
        for _ in range(TRIALS_A_CALL):
            self.evidence.add(result(Recipe(batch_size=len(self.evidence.tried))))
        self.advisor.consult(self.evidence)

    def ask(self):
        """The exchange, proposals and notice; or None if no call was made."""
        self.start()
        while self.advisor.is_waiting:
            for answer in self.advisor.collect(self.evidence):
                return answer
            time.sleep(0.02)
        return None


def test_only_new_recipes_of_the_space_are_proposed(bundle):
    reply = advice({"runtime": "openvino"}, {"runtime": "tvm"}, {"runtime": "onnxruntime"})
    with scripted_llm(reply) as (url, _):
        exchange, [proposal], notice = Consultation(bundle, url).ask()
    assert (str(proposal.recipe), proposal.reason) == (
        "openvino fp32 threads-2",
        "the LLM: why  not",
    )
    assert ["not tvm" in exchange.refused[0], "is tried" in exchange.refused[1]] == [True, True]
    assert (exchange.reply, exchange.tokens, str(proposal.recipe) in notice) == (reply, 3000, True)


def test_it_gets_no_causes_and_no_key_but_its_own(bundle, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for another service")
    monkeypatch.setenv(KEY_VARIABLE, "its-own")
    with scripted_llm(advice()) as (url, requests):
        exchange, *_ = Consultation(bundle, url).ask()
    [(key, body)] = requests
    assert (key, "diagnosis" in json.dumps(body), "tools" in body) == (
        "Bearer its-own",
        False,
        False,
    )
    assert {"recipe": "torch fp32 threads-1", "failed": "error"} in json.loads(exchange.prompt)[
        "trials"
    ]
    assert "its-own" not in str(vars(exchange))


@pytest.mark.parametrize(
    "reply", ["Sure! rm -rf /", advice({"runtime": "torch", "code": "1"}), 500]
)
def test_nonsense_costs_a_notice_and_two_calls(bundle, reply):
    with scripted_llm(reply, reply) as (url, requests):
        consultation = Consultation(bundle, url)
        first, second, third = (consultation.ask() for _ in range(3))
    assert (first[1], "gave no advice" in first[2], bool(first[0].error)) == ([], True, True)
    assert ("not asked again" in second[2], third, len(requests)) == (True, None, 2)


def test_an_absent_server_or_provider_costs_a_notice(bundle):
    for url, model in ((f"http://127.0.0.1:{free_port()}/v1", "local:test"), (None, "nobody:test")):
        assert "gave no advice" in Consultation(bundle, url, model).ask()[2]


def test_a_slow_one_is_not_waited_for(bundle):
    with scripted_llm(None) as (url, _):
        consultation = Consultation(bundle, url)
        for _ in range(2):
            consultation.start()
        assert consultation.advisor.is_waiting
        assert not list(consultation.advisor.collect(consultation.evidence))


@pytest.mark.parametrize(("caps", "calls"), [({"max_calls": 3}, 3), ({"max_tokens": 7000}, 2)])
def test_calls_and_tokens_are_capped(bundle, caps, calls):
    with scripted_llm(*[advice({"runtime": "openvino"})] * 5) as (url, requests):
        consultation = Consultation(bundle, url, **caps)
        assert sum(consultation.ask() is not None for _ in range(5)) == len(requests) == calls


def test_a_url_with_a_secret_is_refused_unquoted():
    agent = {"model": "local:test", "url": "http://me:hunter2@127.0.0.1/v1"}
    with pytest.raises(InputError, match=KEY_VARIABLE) as refusal:
        load_config(None, {"model": "hf:m", "data": "d", "agent": agent})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
def test_a_real_server_with_a_small_model(bundle, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", SMALL_MODEL]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    with serving(subprocess.Popen([*command, *options], start_new_session=True), port) as address:
        consultation = Consultation(
            bundle, f"{address}/v1", f"local:{SMALL_MODEL}", max_tokens=2200
        )
        exchange, proposals, _ = consultation.ask()
    # It is too small to give sound advice, but whatever it says must arrive and be judged.
    assert exchange.reply and 0 < exchange.tokens <= 2200
    assert exchange.error in (None, "UnexpectedModelBehavior", "OutputTokenLimitExceeded")
    assert len(proposals) == len(exchange.accepted)
