"""A job of two steps for each row, through a real framework: python -m tests.streams.frameworks NAME HOW URL

It runs as it is, then with a mended parser, and then with another second prompt. Each run prints its results.
"""

import asyncio
import json
import os
import sys

from taskqueue import http_queue
from tests.http.one_line import OFFLINE

KEY = "a-secret-of-the-client"
ROWS = ["ant", "bee", "cat"]
SECOND = "Then"
CASE = "lower"


def messages(text):
    return [{"role": "user", "content": text}]


def langchain(url):
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="small", base_url=url, api_key=KEY)
    chain = ChatPromptTemplate.from_template("{text}") | model | StrOutputParser()

    async def stream_async(text):
        return "".join([part async for part in chain.astream(text)])

    return chain.invoke, lambda text: "".join(chain.stream(text)), chain.ainvoke, stream_async


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def look_up(text: str) -> str:
        return f"found {text}"

    def agent():
        model = OpenAIChatModel("small", provider=OpenAIProvider(base_url=url, api_key=KEY))
        return Agent(model, tools=[look_up])

    async def ask_async(text):
        return (await agent().run(text)).output

    async def stream_async(text):
        async with agent().run_stream(text) as run:
            return await run.get_output()

    def ask(text):
        return agent().run_sync(text).output

    return ask, lambda text: asyncio.run(stream_async(text)), ask_async, stream_async


def litellm(url):
    import litellm

    litellm.telemetry = False
    options = {"model": "openai/small", "api_base": url, "api_key": KEY}

    def ask(text):
        return litellm.completion(messages=messages(text), **options).choices[0].message.content

    def stream(text):
        chunks = litellm.completion(messages=messages(text), stream=True, **options)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    async def ask_async(text):
        return (await litellm.acompletion(messages=messages(text), **options)).choices[0].message.content

    async def stream_async(text):
        chunks = await litellm.acompletion(messages=messages(text), stream=True, **options)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    return ask, stream, ask_async, stream_async


def anthropic(url):
    import anthropic

    from tests.support.llm import ask, ask_async

    blocking = anthropic.Anthropic(api_key=KEY, base_url=url)
    awaiting = anthropic.AsyncAnthropic(api_key=KEY, base_url=url)
    return (
        lambda text: ask(blocking, text),
        lambda text: ask(blocking, text, stream=True),
        lambda text: ask_async(awaiting, text),
        lambda text: ask_async(awaiting, text, stream=True),
    )


def bedrock(url):
    import aiobotocore.session
    import boto3

    options = {"endpoint_url": url, "region_name": "us-east-1", "aws_access_key_id": KEY}
    options["aws_secret_access_key"] = options["aws_session_token"] = KEY
    client = boto3.client("bedrock-runtime", **options)
    session = aiobotocore.session.get_session()

    def call(text):
        return {"modelId": "small", "messages": [{"role": "user", "content": [{"text": text}]}]}

    def ask(text):
        return client.converse(**call(text))["output"]["message"]["content"][0]["text"]

    def stream(text):
        events = list(client.converse_stream(**call(text))["stream"])
        return events[0]["contentBlockDelta"]["delta"]["text"]

    async def ask_async(text):
        async with session.create_client("bedrock-runtime", **options) as client:
            reply = await client.invoke_model(modelId="small", body=json.dumps({"prompt": text}))
            return json.loads(await reply["body"].read())["generation"]

    async def stream_async(text):
        async with session.create_client("bedrock-runtime", **options) as client:
            events = [event async for event in (await client.converse_stream(**call(text)))["stream"]]
            return events[0]["contentBlockDelta"]["delta"]["text"]

    return ask, stream, ask_async, stream_async


FRAMEWORKS = {it.__name__: it for it in (langchain, pydantic_ai, litellm, anthropic, bedrock)}
HOW = ["plain", "streamed", "async", "async streamed"]


async def main(name, how, url):
    global CASE, SECOND
    ask = FRAMEWORKS[name](url)[HOW.index(how)]

    def label(row):
        return getattr(ask(f"{SECOND} {ask(row)}"), CASE)()

    async def label_async(row):
        return getattr(await ask(f"{SECOND} {await ask(row)}"), CASE)()

    async def run(**options):
        async with http_queue() as queue:
            if "async" in how:
                pairs = [pair async for pair in queue.stream_async(label_async, ROWS, **journal, **options)]
            else:
                pairs = await asyncio.to_thread(lambda: list(queue.stream(label, ROWS, **journal, **options)))
        print(json.dumps([task.result() for _, task in pairs]))

    journal = {"journal": "job.db", "ordered": True}
    await run()
    CASE = "upper"
    await run(if_changed="redo")
    SECOND = "Next"
    await run(if_changed="redo")


if __name__ == "__main__":
    os.environ.update(OFFLINE)
    asyncio.run(main(*sys.argv[1:]))
