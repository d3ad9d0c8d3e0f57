"""torchrun's store listens on every interface, whatever address it is given."""

import os
import socket
from contextlib import AbstractContextManager
from functools import partial

from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

from .patching import changed


def serving_store_on(bound: socket.socket) -> AbstractContextManager[None]:
    store = partial(static_tcp_rendezvous.TCPStore, master_listen_fd=os.dup(bound.fileno()))
    return changed(static_tcp_rendezvous, "TCPStore", store)
