"""Who is who in a run on parameter servers."""

from dataclasses import dataclass

COORDINATOR, EVALUATOR = 0, 1


@dataclass(frozen=True)
class ServerRanks:
    """Ranks go to the coordinator, the evaluator, the workers and the servers, in that order."""

    worker_count: int
    server_count: int

    @property
    def workers(self) -> range:
        return range(EVALUATOR + 1, EVALUATOR + 1 + self.worker_count)

    @property
    def servers(self) -> range:
        return range(self.workers.stop, self.workers.stop + self.server_count)
