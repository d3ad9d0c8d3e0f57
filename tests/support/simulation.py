"""Whole runs of any method in float64, for one parameter on all replicas, written from docs/methods.md.

fp32 may decide a near tie or a near rounding boundary the other way. What such a decision touches is marked as
`unsure`, and stays so.
"""

import math
import zlib

import numpy as np
import reference
from scipy.fft import dctn, idctn

from hf_detonation.compression.kernels import positions

# Against a record's largest value; fp32 carries 6e-8, and a few steps and transforms add to that.
CLOSE = 1e-6


def sampled(settings, entries, exchange_index, number):
    keep = math.ceil(round({"full": 1, "none": 0}.get(settings["replicator"], settings.get("rate")) * entries, 9))
    if keep in (0, entries):
        return np.arange(keep)
    if settings["replicator"] == "slicing":
        return (exchange_index * keep + np.arange(keep)) % entries
    if settings["replicator"] == "striding":
        return (np.arange(keep) * entries // keep + exchange_index % math.ceil(entries / keep)) % entries
    # Any hash would do, so this one is the package's; the contract tests check what it must achieve.
    key = zlib.crc32(f"{settings['seed']} {number} 0".encode())
    phase = positions.phase_of(positions.RANDOM, entries, keep, key, exchange_index)
    return positions.position(positions.RANDOM, np.arange(keep), entries, *phase)


def on_the_wire(values, bits):
    nudge = CLOSE * np.abs(values).max()
    return reference.rounded(values, bits), reference.rounded(values, bits, nudge) != reference.rounded(
        values, bits, -nudge
    )


def send_blocks(settings, momenta, unsure):
    """Changes one shard's `momenta` and `unsure` in place, and returns the direction."""
    dct, shape = settings["replicator"] == "demo", unsure.shape
    forward, inverse = (lambda x: dctn(x, norm="ortho"), lambda x: idctn(x, norm="ortho")) if dct else (np.copy,) * 2
    direction = reference.as_matrix(np.zeros(shape))
    for index, keep in reference.blocks(shape, settings["chunk"], settings["topk"], dct):
        sent = []
        for momentum in momenta:
            block = momentum.reshape(direction.shape)[index]
            coefficients = forward(block).ravel()
            order = np.argsort(-np.abs(coefficients), kind="stable")
            sizes, own = np.append(np.abs(coefficients[order]), 0), np.zeros(block.size)
            own[order[:keep]], close = on_the_wire(coefficients[order[:keep]], settings["value_bits"])
            doubts = unsure.reshape(direction.shape)[index]
            doubts |= doubts.any() or close.any() or sizes[keep - 1] - sizes[keep] < CLOSE * sizes[0]
            sent.append(own.reshape(block.shape))
            block -= settings["subtract"] * inverse(sent[-1])
        direction[index] = inverse(sum(sent) / (np.maximum(np.count_nonzero(sent, axis=0), 1) if dct else len(sent)))
    return direction.reshape(shape)


def send_samples(settings, momenta, unsure, exchange_index, number):
    places, bits = sampled(settings, unsure.size, exchange_index, number), settings.get("value_bits", 32)
    direction, doubts = np.zeros(unsure.size), unsure.reshape(-1)
    for group in (places[start : start + 256] for start in range(0, len(places), 256)):
        for momentum in momenta:
            sent, close = on_the_wire(momentum.flat[group], bits)
            doubts[group] |= close if bits >= 16 else close.any() or doubts[group].any()
            momentum.flat[group] -= settings.get("subtract", 1) * sent
            direction[group] += sent / len(momenta)
    return direction.reshape(unsure.shape)


class Update:
    def __init__(self, settings, hidden, own_momentum):
        self.settings, self.hidden, self.own_momentum = settings, hidden, own_momentum
        self.mean = self.square = self.velocity = self.steps = 0

    def __call__(self, weight, u, lr, weight_decay):
        """The new weight, and where it took the sign of nearly nothing."""
        name, self.steps = self.settings["update"], self.steps + 1
        if name == "muon" and not self.hidden and "outer_lr" in self.settings:
            name = "adamw"
        if name == "muon" and self.own_momentum:
            self.velocity = 0.95 * self.velocity + u
            u = u + 0.95 * self.velocity
        close = np.zeros(u.shape, dtype=bool)
        if name == "muon" and self.hidden:
            u = reference.orthogonalised(reference.as_matrix(u)).reshape(u.shape)
        elif name in ("sign", "sign_adamw", "muon"):
            # Coefficients of one magnitude can cancel in the inverse DCT; any other zero is exact in fp32 too.
            inexact = (u != 0) | (self.settings["replicator"] == "demo")
            u, close = np.sign(u), inexact & (np.abs(u) < 10 * CLOSE * np.abs(u).max())
        if name.endswith("adamw"):
            (first, second), eps = self.settings["betas"], self.settings["eps"]
            self.mean, self.square = first * self.mean + (1 - first) * u, second * self.square + (1 - second) * u**2
            u = self.mean / (1 - first**self.steps) / (np.sqrt(self.square / (1 - second**self.steps)) + eps)
        return weight - lr * (u + weight_decay * weight), close


class Simulation:
    """`phase` is the step of each round at which this parameter's fragment is exchanged."""

    def __init__(self, settings, weight, *, number, replicas, shard_size, hidden, phase, weight_decay):
        self.settings, self.number, self.phase, self.weight_decay = settings, number, phase, weight_decay
        self.local = "outer_lr" in settings
        self.anchor, self.outer_velocity = weight.astype(np.float64), 0
        self.weights = [self.anchor.copy() for _ in range(replicas)]
        self.momenta = np.zeros((replicas, *weight.shape))
        own_momentum = self.local or settings["replicator"] == "full"
        self.updates = [Update(settings, hidden, own_momentum) for _ in range(replicas)]
        rows = math.ceil(len(weight) / shard_size)
        self.shards = [slice(start, start + rows) for start in range(0, len(weight), rows)]
        self.unsure, self.unsure_signs = np.zeros((2, *weight.shape), dtype=bool)
        self.pending, self.exchange_index, self.steps, self.unsent = [], 0, 0, False

    def step(self, gradients, lr):
        """`None` stands for a gradient that is not finite."""
        self.steps, self.lr = self.steps + 1, lr
        if self.local:
            self.unsent = True
            for replica, gradient in enumerate(gradients):
                if gradient is not None:
                    self._update(replica, gradient)
            if (self.steps - self.phase) % self.settings["sync_every"] == 0:
                self._close_round()
        else:
            self._send([np.zeros_like(self.anchor) if gradient is None else gradient for gradient in gradients])
        if self.pending and self.pending[0][0] == self.steps:
            self._apply()

    def finish(self):
        while self.pending:
            self._apply()
        if self.unsent:
            self._close_round()
            self._apply()

    def _close_round(self):
        self.unsent = False
        self._send([self.anchor - weight for weight in self.weights])

    def _send(self, gradients):
        self.momenta = self.settings.get("momentum_decay", 0) * self.momenta + np.float64(gradients)
        direction = np.zeros_like(self.anchor)
        for shard in self.shards:
            parts = [momentum[shard] for momentum in self.momenta], self.unsure[shard]
            if "chunk" in self.settings:
                direction[shard] = send_blocks(self.settings, *parts)
            else:
                direction[shard] = send_samples(self.settings, *parts, self.exchange_index, self.number)
        self.exchange_index += 1
        self.pending.append((self.steps + self.settings["delay"], direction))

    def _update(self, replica, direction):
        update = self.updates[replica]
        self.weights[replica], close = update(self.weights[replica], direction, self.lr, self.weight_decay)
        self.unsure_signs |= close
        if update.hidden and self.settings["update"] == "muon" and not self.local:
            self.unsure_signs |= self.unsure.any()

    def _apply(self):
        _, u = self.pending.pop(0)
        if not self.local:
            for replica in range(len(self.weights)):
                self._update(replica, u)
            return
        self.outer_velocity = self.settings["outer_momentum"] * self.outer_velocity + u
        self.anchor = self.anchor - self.settings["outer_lr"] * (
            u + self.settings["outer_momentum"] * self.outer_velocity
        )
        self.weights = [(weight + self.anchor) / 2 if self.unsent else self.anchor.copy() for weight in self.weights]
