"""`accelerate launch`, with torchrun's store on the loopback interface. That store lets anyone in who reaches it."""

import socket
import sys

from accelerate.commands import launch

from .._upstream.torchrun_store import serving_store_on

if __name__ == "__main__":
    with socket.socket() as unopened:
        unopened.bind(("127.0.0.1", 0))
        host, port = unopened.getsockname()
        sys.argv[1:1] = ["--main_process_ip", host, "--main_process_port", str(port), "--max_restarts", "0"]
        with serving_store_on(unopened):
            launch.main()
