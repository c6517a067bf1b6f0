"""An LLM that suggests recipes, off the search's path. It sees figures and settings, never rows."""

import json
import os
import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field

from autotune.agent.allowed import Allowed, Wish
from autotune.agent.evidence import Evidence
from autotune.agent.proposal import Proposal
from autotune.config import Llm
from autotune.errors import require_extra, summarise
from autotune.measure.profile import Profile
from autotune.trial import Result

KEY_VARIABLE = "AUTOTUNE_LLM_API_KEY"
TRIALS_A_CALL, SHOWN_TRIALS, MOST_SUGGESTIONS = 5, 40, 3
REPLY_TOKENS, TIMEOUT_S = range(100, 4001), 180
# A prompt's tokens are known only afterwards, so the cap is held against a high guess.
CHARACTERS_A_TOKEN, SCHEMA_TOKENS = 2, 1200
MOST_MISSES, REASON_CHARACTERS = 2, 200  # calls in a row that give nothing usable
INSTRUCTIONS = f"""You help to find the best variant of a neural network on one machine.
You get the objective, the hardware, a profile of the original, the allowed settings and the trials so far.
`kept` is the share of the original's score. Suggest up to {MOST_SUGGESTIONS} untried recipes that
could beat the best trial and keep the floor. Use only allowed values, and give a short reason."""


class Suggestion(BaseModel):
    recipe: Wish
    reason: str


class Advice(BaseModel):
    suggestions: list[Suggestion] = Field(max_length=10 * MOST_SUGGESTIONS)


@dataclass
class Exchange:
    number: int
    prompt: str
    tokens: int  # as the server counted them, or else the most that it could have used
    reply: str = ""
    error: str | None = None  # its kind alone, since its text may quote a key
    accepted: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)


class Advisor:
    def __init__(self, llm: Llm, allowed: Allowed, profile: Profile | None) -> None:
        self._llm = llm
        self._allowed = allowed
        self._profile = profile
        self._answers: queue.SimpleQueue[tuple[Exchange, Advice | Exception]] = queue.SimpleQueue()
        self._waiting = False
        self._calls = self._tokens = self._misses = 0
        self._due_at = 1  # trials

    def consult(self, evidence: Evidence) -> None:
        """Starts a call, if one is due and the caps allow it. Never waits."""
        is_due = len(evidence.tried) >= self._due_at and not self._waiting
        if not is_due or self._calls >= self._llm.max_calls or self._misses >= MOST_MISSES:
            return
        self._due_at, prompt = len(evidence.tried) + TRIALS_A_CALL, self._briefing(evidence)
        prompt_tokens = SCHEMA_TOKENS + len(INSTRUCTIONS + prompt) // CHARACTERS_A_TOKEN
        reply_tokens = min(self._llm.max_tokens - self._tokens - prompt_tokens, REPLY_TOKENS[-1])
        if reply_tokens in REPLY_TOKENS:
            self._calls, self._waiting = self._calls + 1, True
            exchange = Exchange(self._calls, prompt, prompt_tokens + reply_tokens)
            threading.Thread(target=self._ask, args=(exchange, reply_tokens), daemon=True).start()

    def collect(self, evidence: Evidence) -> Iterator[tuple[Exchange, list[Proposal], str]]:
        """A finished call, its recipes that the space holds, and a notice about it."""
        if self._answers.empty():
            return
        exchange, answer = self._answers.get()
        self._waiting, self._tokens = False, self._tokens + exchange.tokens
        if isinstance(answer, Exception):
            exchange.error, proposals = type(answer).__name__, []
            notice = f"The LLM gave no advice ({summarise(answer)})."
        else:
            proposals = list(self._validated(answer, exchange, evidence))
            notice = f"The LLM suggests {'; '.join(exchange.accepted) or 'nothing that is new'}."
        self._misses = 0 if proposals else self._misses + 1
        ending = " It is not asked again." if self._misses >= MOST_MISSES else ""
        yield exchange, proposals, notice + ending

    @property
    def is_waiting(self) -> bool:
        return self._waiting

    def _validated(
        self, advice: Advice, exchange: Exchange, evidence: Evidence
    ) -> Iterator[Proposal]:
        for suggestion in advice.suggestions[:MOST_SUGGESTIONS]:
            recipe = self._allowed.recipe(suggestion.recipe)
            if isinstance(recipe, str) or recipe in evidence.tried:
                exchange.refused.append(recipe if isinstance(recipe, str) else f"{recipe} is tried")
                continue
            exchange.accepted.append(str(recipe))
            words = "".join(each if each.isprintable() else " " for each in suggestion.reason)
            yield Proposal(recipe, f"the LLM: {words[:REASON_CHARACTERS]}")

    def _ask(self, exchange: Exchange, reply_tokens: int) -> None:
        try:
            answer: Advice | Exception = _ask(self._llm, exchange, reply_tokens)
        except Exception as error:
            answer = error
        self._answers.put((exchange, answer))

    def _briefing(self, evidence: Evidence) -> str:
        goal, facts, profile = evidence.goal, self._allowed.facts, self._profile
        briefing = {
            "objective": goal.objective,
            "floor": goal.floor,
            "limits": goal.limits.model_dump(exclude_none=True),
            "hardware": self._allowed.hardware.describe(),
            "model": {"task": facts.scoring.task, "weights_mb": round(facts.weights_mb, 2)},
            "profile": profile and profile.sentences(),
            "operators_ms": profile and {e.name: round(e.ms, 3) for e in profile.operators[:6]},
            "allowed": self._allowed.choices(),
            "trials": list(map(_row, evidence.notable[-SHOWN_TRIALS:])),
        }
        return json.dumps(briefing, separators=(",", ":"))


def _row(result: Result) -> dict[str, Any]:
    row: dict[str, Any] = {"recipe": str(result.recipe)}
    if found := result.measurement:
        row |= {"ms": float(f"{found.steady_ms:.3g}"), "mb": round(found.memory_mb)}
    if result.quality:
        row["kept"] = round(result.quality.kept, 4)
    # Not the cause, in which a library may have quoted a row.
    return row | ({"failed": result.failure.kind} if result.failure else {})


def _ask(llm: Llm, exchange: Exchange, reply_tokens: int) -> Advice:
    require_extra("llm", "pydantic_ai", needer="`agent`")
    import pydantic_ai

    model: Any = llm.model
    output: Any = Advice
    if llm.url:
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

        provider, _, name = llm.model.partition(":")
        key = os.environ.get(KEY_VARIABLE)
        server = OpenAICompatibleProvider(provider, base_url=llm.url, api_key=key)
        server.client.max_retries = 0
        model = OpenAIChatModel(name, provider=server)
        output = pydantic_ai.PromptedOutput(Advice)  # many such servers cannot call tools
    agent = pydantic_ai.Agent(model, output_type=output, instructions=INSTRUCTIONS, retries=0)
    with pydantic_ai.capture_run_messages() as messages:
        try:
            found = agent.run_sync(
                exchange.prompt,
                model_settings={"max_tokens": reply_tokens, "timeout": TIMEOUT_S},
                usage_limits=pydantic_ai.UsageLimits(request_limit=1),
            )
        finally:
            for reply in (e for e in messages if isinstance(e, pydantic_ai.ModelResponse)):
                calls = [each.args_as_json_str() for each in reply.tool_calls]
                exchange.reply = "\n".join([reply.text or "", *calls]).strip()
                exchange.tokens = reply.usage.total_tokens or exchange.tokens
    return Advice.model_validate(found.output)
