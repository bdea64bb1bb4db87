"""The requests of five kinds of client. Answers are scripted, so that every server gets the same prompts."""

from __future__ import annotations

import io
import random
from dataclasses import dataclass
from typing import Any

import media
from harness import texts

Chat = list[dict[str, Any]]

_QUESTIONS = ("Why is that?", "Give an example.", "What else should I know?", "Say that more briefly.")


@dataclass(frozen=True)
class Client:
    name: str
    requests: list[Chat]
    reuses_edits: bool = False
    sends_images: bool = False


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


class Script:
    """Makes the clients' requests. Lengths are in characters, of which a token has about four, times `scale`."""

    def __init__(self, prose: str, scale: float) -> None:
        self._prose = io.StringIO(prose)
        self._code = io.StringIO(texts.source_code().content)
        self._scale = scale
        self._dice = random.Random(0)

    def _read(self, source: io.StringIO, mean_length: int) -> str:
        """Return text that no other message has."""
        return source.read(round(mean_length * self._scale * self._dice.uniform(0.5, 1.5))).strip()

    def _agent_prompt(self, length: int) -> str:
        return texts.agent_prompt().content[: round(length * self._scale)]

    def _question(self) -> dict[str, Any]:
        return _message("user", f"{self._read(self._prose, 60)} {self._dice.choice(_QUESTIONS)}")

    def _answer(self, mean_length: int) -> dict[str, Any]:
        return _message("assistant", self._read(self._prose, mean_length))

    def tool_loop(self) -> Client:
        """Two tasks under one system prompt, each of six requests that add a tool's call and its result."""
        requests = []
        for _ in range(2):
            chat = [_message("system", self._agent_prompt(8000)), self._question()]
            for call in range(6):
                requests.append(list(chat))
                chat.append(_message("assistant", f'{{"name": "read", "arguments": {{"part": {call}}}}}'))
                chat.append(_message("tool", self._read(self._code, 500)))
        return Client("A tool loop", requests)

    def changing_header(self) -> Client:
        """A chat whose system prompt opens with a line that no two requests share."""
        requests = []
        chat: Chat = []
        for _ in range(12):
            header = f"Build {self._dice.getrandbits(24):06x}"
            chat.append(self._question())
            requests.append([_message("system", f"{header}\n{self._agent_prompt(5000)}"), *chat])
            chat.append(self._answer(200))
        return Client("A changing header", requests, reuses_edits=True)

    def sliding_chat(self) -> Client:
        """A long chat, of which the system prompt and the last twelve turns are sent."""
        system = _message("system", self._read(self._prose, 1200))
        chat = [each for _ in range(12) for each in (self._question(), self._answer(350))]
        requests = []
        for _ in range(12):
            chat = [*chat[2:], self._question()]
            requests.append([system, *chat])
            chat.append(self._answer(350))
        return Client("A sliding chat", requests, reuses_edits=True)

    def retrieval(self) -> Client:
        """A chat whose system prompt has four of eight notes, in any order. Note n is retrieved as often as 1/n."""
        instructions = "Answer the user's questions from these notes. If they do not say, say so."
        notes = [f"# Note {number}\n{self._read(self._prose, 1100)}" for number in range(1, 9)]
        requests = []
        chat: Chat = []
        for _ in range(12):
            by_relevance = sorted(range(len(notes)), key=lambda index: self._dice.expovariate(1 / (index + 1)))
            chat.append(self._question())
            system = "\n\n".join([instructions, *(notes[index] for index in by_relevance[:4])])
            requests.append([_message("system", system), *chat])
            chat.append(self._answer(120))
        return Client("Retrieval", requests, reuses_edits=True)

    def images(self) -> Client:
        """A chat about a picture and a text, to which a second picture is added halfway."""
        chat = [media.user(media.image(seed=0), self._read(self._prose, 1500))]
        requests = []
        for turn in range(12):
            requests.append(list(chat))
            chat.append(self._answer(150))
            chat.append(media.user(media.image(seed=1), "And this one?") if turn == 5 else self._question())
        return Client("Images", requests, sends_images=True)

    def clients(self) -> list[Client]:
        return [self.tool_loop(), self.changing_header(), self.sliding_chat(), self.retrieval(), self.images()]
