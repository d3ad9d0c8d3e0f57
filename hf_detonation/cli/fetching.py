"""What `hf-detonation fetch` takes from which node, and when."""

import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from .. import checkpoint
from ..elastic.coordinator.status import as_text
from ..elastic.fetching.conversation import POLL_SECONDS
from ..elastic.fetching.node_files import NodeFiles, NoRoom, Saved, Unavailable
from ..elastic.fetching.offers import BEST, CHECKPOINT, MODEL, PRESENT
from ..elastic.transport.addresses import Address
from ..elastic.transport.calls import Client, Unreachable
from ..elastic.transport.node import NodeTransport
from .fetched_folder import FetchedFolder
from .node_paths import PortFlags, check_line
from .node_processes import FINISHED

_LOOKING_SECONDS, _ALIVE_SECONDS, _PRINTING_SECONDS = 1.0, 5.0, 10.0
# A node is asked again for the same thing after this time, and only so often.
_RETRY_SECONDS, _TRIES, _FULL_SECONDS = 2.0, 3, 10.0
_WORDS = {CHECKPOINT: "checkpoint", BEST: "best model", MODEL: "model", PRESENT: "model"}


def fetch(address: Address, root: Path, follows: bool, flags: PortFlags) -> None:
    client, folder = Client(address), FetchedFolder(root)
    with suppress(*[Unreachable] * follows):
        if (state := client.call("status")["state"]) == FINISHED or (state == "stopped" and not follows):
            raise OSError(
                f"The run has {state}, and its nodes have ended. Its model is on their disks, in the script's output "
                "folder. To have it outlive them, start `fetch --follow` while the run goes on."
            )
    with folder.in_use(), NodeTransport(secrets.token_hex(8), address, *flags, is_node=False) as transport:
        with suppress(*[Unreachable] * follows):
            check_line(transport, client)
        fetching = _Fetching(client, transport, folder)
        try:
            fetching.follow() if follows else fetching.take_present()
        finally:
            fetching.close()


class _Fetching:
    """It stays connected to every node, since a node whose script has ended waits only for those who are."""

    def __init__(self, client: Client, transport: NodeTransport, folder: FetchedFolder) -> None:
        self._client, self._transport, self._folder = client, transport, folder
        self._nodes: dict[str, NodeFiles] = {}
        self._ended: set[str] = set()
        self._failures: dict[tuple[object, ...], list[float]] = {}
        self._taken: set[tuple[str, Saved]] = set()
        self._final: Saved | None = None
        """The last model that a finished script has saved, once it is here."""
        self._is_final_offered = False
        self._state, self._looked, self._said = "", 0.0, ""

    def close(self) -> None:
        for node in self._nodes.values():
            node.close()

    def take_present(self) -> None:
        while True:
            training = [node for node in self._look() if node.news.get("trains")]
            if any(self._try(node, PRESENT) for node in training):
                return
            if training and all(self._has_given_up(node, PRESENT) for node in training):
                raise OSError("No node could give the model. Mend the cause above, or use --follow for checkpoints.")
            if any(node.news.get("ending") for node in self._nodes.values()) and not training:
                self._take_saved(with_best=False)
                if self._let_go() is not None and self._folder.held(MODEL):
                    return
            if not self._nodes and self._state in (FINISHED, "stopped"):
                raise OSError(f"The run has {self._state} before a node could give its model.")
            if not training:
                self._say_once("Waiting for a node that trains.")

    def follow(self) -> None:
        has_finished = False
        while True:
            self._look()
            try:
                self._take_saved(with_best=True)
            except NoRoom as error:
                self._say_once(f"{error} Make room; the nodes keep it meanwhile.")
                time.sleep(_FULL_SECONDS)
                continue
            has_finished |= FINISHED in (self._let_go() or ())
            if not self._nodes and (has_finished or self._state == FINISHED) and self._state != "training":
                break
            if not self._nodes:
                self._say_once("Waiting for a node that trains.")
        model = self._final if self._is_final_offered else self._folder.held(MODEL)
        if not (has_finished and model):
            raise OSError(f"The run has finished, and no node has given its final model. {self._folder.root} stays.")
        _say(f"The run has finished. Its final model, of step {model.step}, is in {self._folder.root}.")

    def _look(self) -> list[NodeFiles]:
        """Connects to the nodes that have come, and forgets those that have gone."""
        time.sleep(POLL_SECONDS)
        for launch in [launch for launch, node in self._nodes.items() if not node.is_alive]:
            self._nodes.pop(launch).close()
        if time.monotonic() - self._looked > _LOOKING_SECONDS:
            self._looked = time.monotonic()
            with suppress(Unreachable):  # direct paths go on without it
                self._state = self._client.call("status")["state"]
                for launch, name in self._client.call("launches", seconds=_ALIVE_SECONDS).items():
                    if launch not in self._nodes and launch not in self._ended:
                        self._nodes[launch] = NodeFiles(self._transport, launch, name)
        return list(self._nodes.values())

    def _take_saved(self, with_best: bool) -> None:
        for kind in (CHECKPOINT, *[BEST] * with_best, MODEL):
            offered = [(saved, node) for node in self._nodes.values() if (saved := self._wanted_of(node, kind))]
            any(self._try(node, kind, saved) for saved, node in sorted(offered, key=lambda each: each[0].age)[::-1])

    def _wanted_of(self, node: NodeFiles, kind: str) -> Saved | None:
        news = node.news
        if (told := news.get("offers", {}).get(kind)) is None:
            return None
        self._folder.check_run((saved := Saved.of(told)).run)
        # That is taken whatever its step, and once more, since the script may add a tokenizer after the weights.
        is_final = kind == MODEL and news["ending"] == FINISHED
        self._is_final_offered |= is_final
        if self._has_given_up(node, kind, saved) or (kind == MODEL and self._final and self._final.age >= saved.age):
            return None
        held, is_new = self._folder.held(kind), (kind, saved._replace(name="")) not in self._taken
        is_later = held is None or saved.age > held.age or (kind == MODEL and saved.age == held.age)
        return saved if is_final or (is_new and is_later) else None

    def _let_go(self) -> list[str] | None:
        """Lets the nodes end that have nothing more to give, and gives how their scripts have ended."""
        endings = {launch: ending for launch, node in self._nodes.items() if (ending := node.news.get("ending"))}
        kinds = (CHECKPOINT, MODEL)
        done = [each for each in endings if not any(self._wanted_of(self._nodes[each], kind) for kind in kinds)]
        for launch in done:
            self._ended.add(launch)
            self._nodes.pop(launch).close()
        return [endings[launch] for launch in done] or None

    def _has_given_up(self, *key: object) -> bool:
        return len(self._failures.get((*key, None)[:3], ())) >= _TRIES

    def _try(self, node: NodeFiles, kind: str, offered: Saved | None = None) -> bool:
        failures = self._failures.setdefault((node, kind, offered), [])
        if len(failures) >= _TRIES or (failures and time.monotonic() - failures[-1] < _RETRY_SECONDS):
            return False
        is_final = kind == MODEL and node.news.get("ending") == FINISHED
        try:
            saved = self._take(node, kind)
        except (Unavailable, checkpoint.Damaged) as error:
            failures.append(time.monotonic())
            _say(f"Node {node.name} cannot give the {_WORDS[kind]}: {str(error).rstrip('.')}.")
            return False
        self._taken.add((kind, saved._replace(name="")))
        self._final = saved if is_final else self._final
        return True

    def _take(self, node: NodeFiles, kind: str) -> Saved:
        folder, (saved, sizes) = self._folder, node.open(kind)
        folder.check_run(saved.run)
        is_checkpoint, of_model = checkpoint.MANIFEST in sizes, BEST if kind == BEST else MODEL
        what = f"{_WORDS[kind]} of step {saved.step}"
        if not (is_checkpoint and folder.has_checkpoint(saved)):
            with (
                folder.scratch() as copy,
                _showing(f"The {what}, from node {node.name}", sum(sizes.values())) as advance,
            ):
                node.copy(sizes, copy, folder.place_of(of_model), advance)
                folder.add_checkpoint(copy, saved) if is_checkpoint else folder.add_model(copy, saved, of_model)
        if not is_checkpoint:
            _say(f"The {what} is in {folder.place_of(of_model)}.")
            return saved
        folder.keep_checkpoint(kind, saved)
        if kind == BEST or (not self._final and ((held := folder.held(MODEL)) is None or held.age < saved.age)):
            try:
                folder.export(saved, of_model)
            except ValueError as error:
                _say(f"The {what} stays a checkpoint, which from_pretrained cannot load. {error}")
        _say(f"The {what} is in {folder.root / saved.name}.")
        return saved

    def _say_once(self, text: str) -> None:
        if text != self._said:
            _say(text)
        self._said = text


@contextmanager
def _showing(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar in a terminal, and elsewhere a line now and then."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, TimeRemainingColumn(), transient=True, disable=not sys.stdout.isatty()) as progress:
        task, printed = progress.add_task(as_text(what), total=total), -_PRINTING_SECONDS

        def advance(nbytes: int) -> None:
            nonlocal printed
            progress.advance(task, nbytes)
            if progress.disable and time.monotonic() - printed > _PRINTING_SECONDS:
                printed = time.monotonic()
                _say(f"{what}: {progress.tasks[0].completed / 1e6:,.1f} of {total / 1e6:,.1f} MB.")

        yield advance


def _say(text: str) -> None:
    print(as_text(text), flush=True)
