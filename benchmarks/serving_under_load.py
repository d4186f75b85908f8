"""A short request's time alone, and beside stalled readers, long moderations and reloads."""

import argparse
import asyncio
import json
import signal
import statistics
import sys
from itertools import count

import httpx
from serving_speed import ask, server

from endlens.prompts import bundled
from endlens.prompts.messages import as_text


async def median_seconds(client, numbers):
    chats = ([{"role": "user", "content": f"Note {n}: why is the sea salty?"}] for n in numbers)
    return statistics.median([(await ask(client, "m", chat, 16))[1] for chat in chats])


async def moderate_for_ever(client):
    text = "\n\n".join(map(as_text, bundled.harmless()["documents"]))[:4000]
    for number in count():
        inputs = [f"{number} {part} {text}" for part in range(8)]
        (await client.post("/v1/moderations", json={"input": inputs})).raise_for_status()


async def stall(url, number):
    """Ask for a stream, and read none of it."""
    _, writer = await asyncio.open_connection(url.host, url.port)
    messages = [{"role": "user", "content": f"Write a very long story, number {number}."}]
    body = json.dumps({"messages": messages, "stream": True, "temperature": 0})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\n\r\n{body}".encode())
    return writer


async def measure(url, process):
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        alone = await median_seconds(client, range(9))
        stalled = [await stall(client.base_url, number) for number in range(4)]
        long = [asyncio.create_task(moderate_for_ever(client)) for _ in range(2)]
        asyncio.get_running_loop().call_later(3, process.send_signal, signal.SIGHUP)
        loaded = await median_seconds(client, range(9, 24))
        for task in long:
            if not task.cancel():
                task.result()
        for writer in stalled:
            writer.close()
    print(f"Alone {alone:.2f} s, under load {loaded:.2f} s: {loaded / alone:.1f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guard")
    command = [sys.executable, "-m", "endlens", "serve", "--guard", parser.parse_args().guard]
    with server(*command) as (url, process):
        asyncio.run(measure(url, process))


if __name__ == "__main__":
    main()
