"""`hf-detonation launch`: takes a seat in an open run, and starts this node's processes with `accelerate launch`."""

import re
import socket
import sys
import tempfile
import time
from argparse import REMAINDER, Namespace
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.flags import add_setting_flags, export_settings
from ..config.validation import check_whole
from ..distributed.gpu_driver import check_gpu_is_usable, environment_asks_for_cpu, environment_hides_gpus
from ..distributed.sigterm import exit_at_stop_signals
from ..elastic.launching.run_record import FINISHED_ELSEWHERE, finished_message
from ..elastic.launching.seat import Seat
from ..elastic.launching.status_files import StatusFiles
from ..elastic.transport.addresses import Address
from ..takeover.command import find_command
from .finished_commands import Command, Note
from .launch_config import read_launch_config
from .node_output import NodeOutput
from .node_paths import PortFlags, add_port_flags, check_line, examine_paths
from .node_processes import FINISHED, LEFT, Outcome, node_command, run_node

if TYPE_CHECKING:
    from ..elastic.launching.applicant import Applicant
    from ..elastic.transport.node import NodeTransport

# In this time the other nodes fail too, if the cause is the script's.
_SETTLING_SECONDS = 2.0
# A node that is told to stop may soon be killed.
_TELLING_SECONDS = 3.0
_MOST_RESTARTS, _STEPS_OF_PROGRESS = 3, 10
_NAME = r"[\w.-]{1,64}"


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "launch",
        help="train on this machine, as one node of an open run",
        description="Run the same line on every node, with the coordinator's HF_DETONATION_KEY. The script or command "
        "needs no change: its Trainer, or its Accelerator and AdamW, then train with hf_detonation.",
        allow_abbrev=False,
    )
    parser.add_argument("--join", required=True, metavar="ADDRESS", help="the coordinator, as in 10.0.0.1:29510")
    parser.add_argument("--num_processes", type=int, help="on this node (default: its GPUs, or else 1)")
    parser.add_argument("--start_nodes", type=int, default=1, help="how many the first step waits for (default: 1)")
    parser.add_argument("--min_nodes", type=int, default=1, help="with fewer than these, training pauses (default: 1)")
    parser.add_argument("--name", help="of this node in logs and in `status` (default: its host name)")
    parser.add_argument(
        "--fresh", action="store_true", help="start anew where an earlier run could go on, or has ended"
    )
    add_port_flags(parser)
    parser.add_argument("--config_file", help="a config of `accelerate launch`; its layout is ignored")
    parser.add_argument("--mixed_precision", choices=("no", "fp16", "bf16"), help="as for `accelerate launch`")
    add_setting_flags(parser)
    parser.add_argument("-m", "--module", action="store_true", help="run the script as `python -m` would")
    parser.add_argument("script", help="a file, or a command such as `trl`")
    parser.add_argument("script_flags", nargs=REMAINDER, metavar="its flags")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    node = _Node(arguments)
    exit_at_stop_signals()
    sys.exit(node.take_part())


class _Node:
    """Starts the script, and again as long as that may help."""

    def __init__(self, arguments: Namespace) -> None:
        from ..elastic.transport.calls import Client

        self._arguments, self._name = arguments, arguments.name or name_from(socket.gethostname())
        if not re.fullmatch(_NAME, self._name):
            raise ValueError(
                f"--name {self._name!r} is not allowed; use up to 64 letters, digits, dots, dashes and underscores."
            )
        find_command(arguments.script, arguments.module)
        export_settings(arguments)
        self._command = Command(self._name, [arguments.script, *arguments.script_flags], arguments.module)
        self._config = {} if arguments.config_file is None else read_launch_config(arguments.config_file)
        _check_gpu(self._command)
        self._processes = count_processes(arguments.num_processes)
        self._nodes = max(
            check_whole(f"--{flag}", getattr(arguments, flag), 1) for flag in ("start_nodes", "min_nodes")
        )
        self._port_flags = PortFlags.of(arguments)
        self._client, self._is_fresh = Client(Address.parse(arguments.join)), arguments.fresh
        self._output = NodeOutput(self._name, Client(self._client.address, _TELLING_SECONDS))

    def take_part(self) -> int:
        """Gives the exit code."""
        try:
            return self._start_as_needed()
        finally:
            self._output.send()

    def _start_as_needed(self) -> int:
        from ..elastic.launching.applicant import Applicant, RunOver

        note = Note() if self._is_fresh else self._command.read_note()
        founds = "anew" if self._is_fresh else "with others" if note.finished else "always"
        code, crashes = 1, _Crashes()
        while True:
            applicant = Applicant(self._client, self._name, self._processes, self._nodes, self._arguments.min_nodes)
            try:
                outcome, step, settled = self._attempt(applicant, founds, note.run)
            except RunOver as error:
                if founds != "with others":
                    self._output.say(FINISHED_ELSEWHERE if error.ending == FINISHED else str(error))
                    return code or 1
                if not (outcome := self._check_finished(applicant, note)).again:
                    return outcome.code
                founds, note = "always", Note()
                continue
            code = outcome.code
            if outcome.again:
                self._output.say("This node waits again.")
                founds = "never" if founds == "never" and not crashes.is_past(step) else "unless finished"
                founds = "with others" if note.finished and self._command.read_note().finished else founds
            elif outcome.crashed and crashes.allow(step, settled):
                # A script that has raised an error would most likely do so again in a run of its own.
                founds, condition = ("unless finished", "") if outcome.killed else ("never", ", if the run goes on")
                self._output.say(f"This node has {outcome.ending}. It starts again{condition}.")
                time.sleep(_SETTLING_SECONDS)
            else:
                return code

    def _attempt(self, applicant: "Applicant", founds: str, earlier: str) -> tuple[Outcome, int, bool]:
        """Also gives the run's step, and whether this node had taken some steps."""
        from ..elastic.fetching.file_server import FileServer

        outcome, name, has_model = Outcome(1, LEFT), self._name, founds == "with others"
        with self._transport(applicant) as transport, tempfile.TemporaryDirectory() as folder:
            server = FileServer(transport, files := StatusFiles(folder))
            try:
                seat = applicant.wait_for_seat(self._output.say, founds, earlier)
                seat = replace(seat, has_model=has_model)
                name = self._output.name = seat.names[seat.node]
                self._output.start_sending()
                place = ". It joins the run once its script is ready" if seat.late else f", of {', '.join(seat.names)}"
                self._output.say(f"This is node {name}{place}.")
                self._test_paths(transport, name)
                if not has_model:
                    self._command.note_seat(seat)
                outcome = self._run_script(seat, Path(folder), transport)
            except OSError as error:
                outcome = Outcome(1, f"gave up: {error}")
                raise
            finally:
                told = self._tell_end(applicant.id, name, outcome.ending, files.finished.exists(), server.has_readers)
            if outcome.code == 0 and not (files.connected.exists() or outcome.again):
                self._output.say(
                    "The script has ended without joining the other nodes, so whatever it trained, it trained alone. "
                    "It must use a Trainer, an Accelerator or FlexDeMo."
                )
                outcome = outcome._replace(code=1)
            if outcome.ending == FINISHED and (files.finished.exists() or told.get("finished")):
                self._command.note_finished(seat, files)
            elif files.member.exists():
                self._command.note_seat(seat)
            self._is_fresh &= not files.member.exists()  # or a restart would throw this run's work away
            if told.get("stopped"):
                outcome = outcome._replace(again=False, crashed=False)
            if server.has_readers and not outcome.again and (files.finished.exists() or not outcome.crashed):
                self._output.say("This node ends once `hf-detonation fetch` has what it needs.")
                server.serve_to_the_end(outcome.ending)
            if told.get("stopped"):
                self._tell_end(applicant.id, name, outcome.ending, files.finished.exists(), serves=False)
            return outcome, told.get("step", 0), files.settled.exists()

    def _check_finished(self, applicant: "Applicant", note: Note) -> Outcome:
        """Only the script knows its data and arguments, and the other nodes need not come back for it to tell."""
        if not note.can_tell:
            self._output.say(finished_message("This command's run"))
            return Outcome(0, FINISHED)
        self._output.say(
            "This command has finished a run before. Its script now checks whether there is more to train."
        )
        with self._transport(applicant) as transport, tempfile.TemporaryDirectory() as folder:
            return self._run_script(applicant.trial_seat(note.first_rank, note.founding), Path(folder), transport)

    def _transport(self, applicant: "Applicant") -> "NodeTransport":
        from ..elastic.transport.node import NodeTransport

        return NodeTransport(applicant.id, self._client.address, *self._port_flags)

    def _test_paths(self, transport: "NodeTransport", name: str) -> None:
        from ..elastic.transport.calls import Unreachable

        with suppress(Unreachable):  # the coordinator has just gone, and the script waits for the next
            line_seconds = check_line(transport, self._client)
            for line in examine_paths(transport, self._client, name, line_seconds):
                self._output.say(line)

    def _run_script(self, seat: Seat, folder: Path, transport: "NodeTransport") -> Outcome:
        arguments = self._arguments
        seat = replace(seat, folder=str(folder), fresh=self._is_fresh, command=self._command.checksum)
        command, environment = node_command(self._processes, self._config, folder)
        command += ["--mixed_precision", arguments.mixed_precision] if arguments.mixed_precision else []
        command += ["--module", "hf_detonation", *["--module"] * arguments.module]
        command += [arguments.script, *arguments.script_flags]
        environment |= seat.as_environment()
        return run_node(command, environment, StatusFiles(folder), lambda: transport.asked_to_leave, self._output)

    def _tell_end(self, node: str, name: str, ending: str, sure: bool, serves: bool) -> dict[str, Any]:
        from ..elastic.transport.calls import Client

        failed = {} if ending in (FINISHED, LEFT) else {"name": name, "processes": self._processes}
        self._output.send()
        self._client.close()  # its connections have lain idle, and a NAT may have forgotten them
        with suppress(OSError, ValueError), closing(Client(self._client.address, _TELLING_SECONDS)) as client:
            return client.call("end", node=node, ending=ending, sure=sure, serves=serves, **failed)
        return {}


class _Crashes:
    def __init__(self) -> None:
        self._in_a_row, self._furthest = 0, 0

    def is_past(self, step: int) -> bool:
        """Whether the run has come well beyond the last crash."""
        return step >= self._furthest + _STEPS_OF_PROGRESS

    def allow(self, step: int, settled: bool) -> bool:
        """Whether to start again."""
        self._in_a_row = 1 if settled and self.is_past(step) else self._in_a_row + 1
        self._furthest = max(self._furthest, step)
        return self._in_a_row <= _MOST_RESTARTS


def _check_gpu(command: Command) -> None:
    """Before this node takes a seat. A script that may ask for the CPU is checked later, by its plugin."""
    if not any(re.search(r"use[_-]cpu|\bcpu\s*=", text) for text in command.texts):
        check_gpu_is_usable()


def name_from(host: str) -> str:
    return re.sub(r"[^\w.-]", "-", host)[:64]


def count_processes(asked: int | None) -> int:
    gpus = 0
    if not environment_hides_gpus():
        import torch

        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0  # it also counts those it cannot use
    processes = max(gpus, 1) if asked is None else check_whole("--num_processes", asked, 1)
    if 0 < gpus < processes and not environment_asks_for_cpu():
        raise ValueError(f"--num_processes {processes} needs as many GPUs, and this machine has {gpus}; lower it.")
    return processes
