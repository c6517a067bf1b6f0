"""A coding agent's whole errand, through the SDK's client, with an LLM advising the search."""

import asyncio
import json
import os

import pytest
from mcp import Client, StdioServerParameters

from tests.conftest import AUTOTUNE, PRIVACY, Project
from tests.servers import advice, scripted_llm

pytestmark = pytest.mark.alone
SPACE = {
    "runtime": "onnxruntime",
    "quantization": ["none", "dynamic", "int4"],
    "pruning": 0,
    "escalation": 0,
    "recovery": False,
    "fusion": True,
    "threads": 1,
    "spared": [0, 0.25, 0.5, 0.75],
}


async def errand(project):
    shell = {key: value for key, value in os.environ.items() if not PRIVACY.search(key)}
    command = StdioServerParameters(command=AUTOTUNE, args=["mcp"], cwd=project.folder, env=shell)
    async with Client(command) as client:

        async def call(tool, **arguments):
            answer = await client.call_tool(tool, arguments)
            return answer.content[0].text if answer.is_error else answer.structured_content

        assert len((await client.list_tools()).tools) == 7
        assert "No search is on record" in await call("status")
        assert "--budget must be" in await call("start_search", budget="soon")
        assert "absent.yaml does not exist" in await call("profile", config="absent.yaml")

        assert (await call("start_search", budget="2m"))["state"] == "starting"
        states = []
        while (status := await call("status"))["state"] in ("starting", "running"):
            states.append(status["state"])
            await asyncio.sleep(8)
        assert (status["state"], "running" in states) == ("finished", True)
        listed = await call("list_trials", most=2)
        assert (listed["count"], len(listed["trials"])) == (status["trials"], 2)
        assert status["outcome"]["champion"]["label"] in (await call("explain"))["Result"][1]

        wish = {"runtime": "onnxruntime", "quantization": "dynamic", "spared": 0.75}
        assert "can be 1 here" in await call("try_recipe", recipe=wish | {"threads": 2})
        tried = await call("try_recipe", recipe=wish)
        assert (tried["state"], tried["trial"]) == ("scored", status["trials"])
        promoted = await call("promote", trial=tried["trial"])
        assert (promoted["promoted"], promoted["champion"]["label"]) == (True, tried["recipe"])
        return status["outcome"]["run_id"], promoted["champion"]["version"]


@pytest.mark.slow
def test_search_try_and_promote(tmp_path):
    suggested = {"runtime": "onnxruntime", "quantization": "dynamic", "spared": 0.5}
    with scripted_llm(advice(suggested)) as (url, requests):
        project = Project(tmp_path, space=SPACE, agent={"model": "local:test", "url": url})
        run_id, version = asyncio.run(errand(project))
    assert project.aliases()["champion"] == version
    assert "The bottleneck is" in json.dumps(requests[0][1])
    assert project.mlflow.list_artifacts(run_id, "llm")[0].path == "llm/exchange-1.json"
    assert "the LLM: why  not" in {run.data.tags["reason"] for run in project.runs()[1]}
