"""A request's right to run in llama-server.

Most requests are pinned: the proxy chooses the slot, and sends its id along. Some cannot be, since they take several
slots, or a route that ignores `id_slot`, or have a prompt that the proxy cannot know. The server then chooses among
all idle slots. So such a request runs only beside others of its own scope, and after the idle slots of other scopes
have been emptied.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from pykvseq._serve.completion import Completion, Route
from pykvseq._serve.correction import Prefilled
from pykvseq._serve.probe import ServerFacts
from pykvseq._serve.reply import ReplyWatcher
from pykvseq._serve.restorer import Restored
from pykvseq._serve.slot import Slot
from pykvseq._serve.upstream import SlotStates


@dataclass(eq=False)
class Lease:
    """Unless it is pinned, `slot` is only the one that the server is expected to choose.

    Attributes:
        n_held: How many of the prompt's tokens the slot is thought to hold once it has been filled.
        may_prefill: Whether the proxy may have the slot evaluate the prompt in steps, ahead of the request.
        n_prefilled: Where the step that is under way began.
        stop: Where it ends, or None if there are no more steps.
    """

    request: Completion
    slot: Slot
    is_pinned: bool
    states_before: SlotStates = field(default_factory=dict)  # if it is not pinned
    n_held: int = 0
    restored: Restored = field(default_factory=Restored)
    may_prefill: bool = False
    n_prefilled: int = 0
    stop: int | None = None
    prefilled: Prefilled = field(default_factory=Prefilled)
    reply: ReplyWatcher = field(default_factory=ReplyWatcher)

    def body(self) -> bytes:
        return self.request.encode(id_slot=self.slot.id) if self.is_pinned else self.request.encode()

    def leaves_uncacheable_kv(self, facts: ServerFacts) -> bool:
        """Return whether it may leave KV that must not be stored, in a slot that the proxy cannot name."""
        request = self.request
        may_shift = facts.may_shift or request.reuses_shifted_chunks
        return not self.is_pinned and (may_shift or request.route is Route.OTHER or not request.cache_prompt)
