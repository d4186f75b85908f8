"""Running the single-process code on Ray Data, with one model to a worker.

A worker that dies is replaced and its unit is done again. That is safe: a shard is written whole
or not at all, and screening changes nothing.
"""

import logging
import math
import os
import site
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from endlens import progress
from endlens.errors import EndlensError, InputError, MissingExtraError, PromptError, ResourceError
from endlens.guard import Guard, Verdict
from endlens.model import Model
from endlens.prompts.messages import Prompt
from endlens.study.tracing import Plan

Tool = TypeVar("Tool")
Unit = TypeVar("Unit")
Outcome = TypeVar("Outcome")

_SCREEN_UNIT = 256
_EMBEDDED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps every port on loopback
    "RAY_BACKEND_LOG_LEVEL": "fatal",
}


@dataclass(frozen=True)
class Cluster:
    address: str
    """A running cluster's address, or "local" for an embedded one."""
    workers: int | None = None
    """By default one for each GPU, or else one for each machine and at least two."""

    def __post_init__(self) -> None:
        if not find_spec("ray"):
            raise MissingExtraError("--ray", "ray")
        if self.address.startswith("ray://"):
            raise InputError(
                "Ray Data does not run through a ray:// client. Run endlens on a machine of the "
                "cluster, or by `ray job submit`, with --ray auto."
            )

    def trace(self, plan: Plan, load: Callable[[], Model]) -> None:
        """Make the plan's missing shards. Its folder must be at the same path on every worker."""
        self._map("Tracing", load, lambda model, shard: shard.make(model), plan.missing)
        if lost := plan.store.missing():
            raise ResourceError(
                f"{plan.store.path(lost[0])} is not here, though a worker wrote it. "
                "Choose a folder that every machine shares."
            )
        plan.store.sweep()

    def screen(self, prompts: Sequence[Prompt], load: Callable[[], Guard]) -> list[Verdict]:
        units = [(i, prompts[i : i + _SCREEN_UNIT]) for i in range(0, len(prompts), _SCREEN_UNIT)]
        return [each for unit in self._map("Scoring", load, _screen, units) for each in unit]

    def _map(
        self,
        title: str,
        load: Callable[[], Tool],
        work: Callable[[Tool, Unit], Outcome],
        units: Sequence[Unit],
    ) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        if not units:
            return []
        with self._connected() as ray, progress.step(title, len(units)) as advance:
            workers, cpus, gpus = shares(ray.nodes(), self.workers)
            rows = [{"number": i, "unit": ray.cloudpickle.dumps(u)} for i, u in enumerate(units)]
            done = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
                _Worker,
                fn_constructor_args=(load, work),
                compute=ray.data.ActorPoolStrategy(size=min(workers, len(units))),
                num_cpus=cpus,
                num_gpus=gpus,
            )
            for row in done.iter_rows():
                outcome = ray.cloudpickle.loads(row["outcome"])
                if isinstance(outcome, EndlensError):
                    raise outcome
                outcomes[row["number"]] = outcome
                advance(1)
        return [outcomes[number] for number in range(len(units))]

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        local = self.address == "local"
        with _environment(_EMBEDDED if local else {}), tempfile.TemporaryDirectory() as home:
            import ray

            options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            if local:
                options["include_dashboard"] = False
            try:
                with _environment(_stand_in_home(home) if local else {}):
                    ray.init(self.address, **options)
            except (ConnectionError, ValueError) as error:
                raise ResourceError(
                    f"No Ray cluster answers at {self.address}. Check it, or use --ray local."
                ) from error
            try:
                ray.data.DataContext.get_current().enable_progress_bars = False
                logging.getLogger("ray.data").setLevel(logging.ERROR)
                yield ray
            finally:
                ray.shutdown()


def shares(nodes: Sequence[dict[str, Any]], workers: int | None) -> tuple[int, float, float]:
    """How many workers, and each one's CPUs and GPUs: the most with which all find a machine."""
    alive = [node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("CPU")]
    machines = [each for each in alive if each.get("GPU")] or alive
    if not machines:
        raise ResourceError("No machine of the Ray cluster offers a CPU. Start a worker first.")
    cpus, gpus = ([int(each.get(kind, 0)) for each in machines] for kind in ("CPU", "GPU"))
    workers = workers or sum(gpus) or min(max(len(machines), 2), sum(cpus)) or 1
    to_a_gpu = math.ceil(workers / sum(gpus)) if any(gpus) else 0
    places = [count * to_a_gpu or workers for count in gpus]

    def fits(share: float) -> bool:
        return sum(map(min, places, (count // share for count in cpus))) >= workers

    whole, fractions = range(max(cpus), 0, -1), (2.0**-n for n in range(1, 14))
    share = next(filter(fits, (*whole, *fractions)), 0)
    return workers, share, to_a_gpu and math.floor(1e4 / to_a_gpu) / 1e4


class _Worker:
    def __init__(self, load: Callable[[], Any], work: Callable[[Any, Any], Any]) -> None:
        self._load, self._work = load, work
        self._tool: Any = None

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        from ray import cloudpickle

        try:
            self._tool = self._tool or self._load()
            outcome = self._work(self._tool, cloudpickle.loads(row["unit"]))
        except EndlensError as error:  # raised again by the driver, as the one line that it is
            outcome = error
        return {"number": row["number"], "outcome": cloudpickle.dumps(outcome)}


def _screen(guard: Guard, unit: tuple[int, Sequence[Prompt]]) -> list[Verdict]:
    start, prompts = unit
    try:
        return guard.screen(prompts)
    except PromptError as error:
        raise PromptError(start + error.args[0], error.args[1]) from None


def _stand_in_home(folder: str) -> dict[str, str]:
    """Even with reporting off, Ray asks the cloud metadata addresses who hosts it, unless its home
    has this file. So its processes get a home that does, with the user's caches and packages."""
    (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}")
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    home = {"HOME": folder, "USERPROFILE": folder}  # Windows reads only the second
    return home | {"XDG_CACHE_HOME": cache, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
