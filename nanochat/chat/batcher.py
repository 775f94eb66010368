"""Writes the replies of all the server's requests together. A request joins or leaves between two tokens."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from nanochat.chat.engine import PROMPT_CHUNK, Draft, Piece, Reply, next_logits
from nanochat.model.gpt import GPT
from nanochat.model.shared_pass import lay_out_for_few_rows

MOST_DRAFTS = 16  # each holds a cache. Past this many, a request's choices take turns
MOST_UNSENT = 64  # pieces; a client that is this far behind is left out of the passes until it reads


class _Job:
    def __init__(self, replies: Sequence[Reply]) -> None:
        self.waiting = deque(enumerate(replies))
        self.drafts: dict[int, Draft] = {}
        self.unsent: deque[tuple[int, Piece | None]] = deque()
        self.error: Exception | None = None


@contextmanager
def _failing_only(*jobs: _Job) -> Iterator[None]:
    """A failure, such as a lack of memory, reaches only the requests that it spoils."""
    try:
        yield
    except Exception as error:
        for job in jobs:
            job.error = error


class Batcher:
    def __init__(self, model: GPT) -> None:
        lay_out_for_few_rows(model)
        self._model, self._worker, self._jobs = model, ThreadPoolExecutor(1), list[_Job]()
        self._round: asyncio.Future[None] | None = None

    async def write(
        self, replies: Sequence[Reply], check: Callable[[], Awaitable[None]]
    ) -> AsyncGenerator[tuple[int, Piece | None], None]:
        """Each reply's index with its pieces, and with None at its end. `check` may raise before each round."""
        self._jobs.append(job := _Job(replies))
        unfinished = len(replies)
        try:
            while unfinished:
                await check()
                if not self._round or self._round.done():  # whoever first needs a round starts it, for all
                    self._round = asyncio.wrap_future(self._worker.submit(self._advance, list(self._jobs)))
                await asyncio.shield(self._round)
                while job.unsent:
                    index, piece = job.unsent.popleft()
                    unfinished -= piece is None
                    yield index, piece
                if job.error:
                    raise job.error
        finally:
            self._jobs.remove(job)

    def _advance(self, jobs: list[_Job]) -> None:
        """A token for each reply that is under way, and a share of the prompts that are yet to be read."""
        free = MOST_DRAFTS - sum(len(job.drafts) for job in jobs)
        jobs = [job for job in jobs if len(job.unsent) < MOST_UNSENT and not job.error]
        for job in jobs:
            with _failing_only(job):
                while job.waiting and (free > 0 or not job.drafts):
                    index, reply = job.waiting.popleft()
                    job.drafts[index], free = Draft(reply), free - 1
        rows = [(job, index, draft) for job in jobs for index, draft in job.drafts.items()]
        passes, budget = [[row for row in rows if not row[2].unread]], PROMPT_CHUNK
        for row in sorted((row for row in rows if row[2].unread), key=lambda row: row[2].unread):
            if budget > 0:  # the shortest first, and so little that those under way are not held up
                passes.append([row])
                budget -= row[2].unread
        for sharing in filter(None, passes):
            with _failing_only(*(job for job, _, _ in sharing)):
                self._pass(sharing)

    def _pass(self, rows: list[tuple[_Job, int, Draft]]) -> None:
        outputs = next_logits(self._model, [draft for _, _, draft in rows])
        for (job, index, draft), logits in zip(rows, outputs, strict=True):
            with _failing_only(job):
                job.unsent.extend([(index, piece) for piece in draft.take(logits) if any(piece)])
                if draft.finished:
                    del job.drafts[index]
                    job.unsent.append((index, None))
