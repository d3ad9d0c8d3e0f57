"""Whole runs of any method in float64, for one parameter on all replicas, written from docs/methods.md.

fp32 may decide a near tie or a near rounding boundary the other way. What such a decision touches is marked as
`unsure`, and stays so.
"""

import math
import zlib
from collections import defaultdict
from itertools import product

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


def compress_again(history, merged, keep, bits):
    """What an owner sends of a block's `merged` coefficients, and whether that is unsure. Adds to `history`."""
    errors = 0.99 * (history[-1] if history else 0) + merged.ravel()
    order, sent, keep = np.argsort(-np.abs(errors), kind="stable"), np.zeros(merged.size), min(2 * keep, merged.size)
    sent[order[:keep]], close = on_the_wire((1.4 if bits <= 2 else 1) * errors[order[:keep]], bits)
    history += [errors, errors - sent]
    # Values of few bits often tie. Those that have always been equal are equal in fp32 too.
    sizes, last = np.abs(history), order[keep - 1]
    near = np.abs(sizes[-2] - sizes[-2, last]) < CLOSE * sizes[-2].max()
    doubtful = near[order[keep:]].any() and (sizes[:-1, near] != sizes[:-1, [last]]).any()
    doubtful &= sizes[-2, last] > CLOSE * sizes[-2].max()  # which of the zeros are sent does not matter
    return sent.reshape(merged.shape), close.any() or doubtful


def send_blocks(settings, momenta, unsure, errors):
    """Changes `momenta`, `unsure` and `errors` in place, and returns the direction and then each replica's own."""
    dct, shape = settings["replicator"] == "demo", unsure.shape
    forward, inverse = (lambda x: dctn(x, norm="ortho"), lambda x: idctn(x, norm="ortho")) if dct else (np.copy,) * 2
    direction, *alone = (reference.as_matrix(np.zeros(shape)) for _ in range(1 + len(momenta)))
    for number, (index, keep) in enumerate(reference.blocks(shape, settings["chunk"], settings["topk"], dct)):
        sent = []
        for momentum, own_direction in zip(momenta, alone, strict=True):
            block = momentum.reshape(direction.shape)[index]
            coefficients = forward(block).ravel()
            order = np.argsort(-np.abs(coefficients), kind="stable")
            sizes, own = np.append(np.abs(coefficients[order]), 0), np.zeros(block.size)
            own[order[:keep]], close = on_the_wire(coefficients[order[:keep]], settings["value_bits"])
            doubts = unsure.reshape(direction.shape)[index]
            doubts |= doubts.any() or close.any() or sizes[keep - 1] - sizes[keep] < CLOSE * sizes[0]
            sent.append(own.reshape(block.shape))
            own_direction[index] = inverse(sent[-1])
            block -= settings["subtract"] * own_direction[index]
        merged = reference.merged(sent, settings["merge_rule"])
        if settings["merge_in_stages"]:
            merged, close = compress_again(errors.setdefault(number, []), merged, keep, settings["value_bits"])
            doubts |= close
        direction[index] = inverse(merged)
    return np.reshape([direction, *alone], (-1, *shape))


def send_samples(settings, momenta, unsure, exchange_index, number):
    places, bits = sampled(settings, unsure.size, exchange_index, number), settings.get("value_bits", 32)
    (mean, *alone), doubts = np.zeros((1 + len(momenta), unsure.size)), unsure.reshape(-1)
    for group in (places[start : start + 256] for start in range(0, len(places), 256)):
        for momentum, own in zip(momenta, alone, strict=True):
            sent, close = on_the_wire(momentum.flat[group], bits)
            doubts[group] |= close if bits >= 16 else close.any() or doubts[group].any()
            momentum.flat[group] -= settings.get("subtract", 1) * sent
            own[group] = sent
        mean[group] = np.mean([own[group] for own in alone], axis=0)
        if settings["merge_in_stages"] and bits < 32:
            mean[group], close = on_the_wire(mean[group], max(bits, 4))
            doubts[group] |= close
    return np.reshape([mean, *alone], (-1, *unsure.shape))


def gain(settings, like):
    applies = settings.get("grad_scaling") and settings["update"] == "sgd" and "topk" in settings and like.ndim > 1
    return np.clip((32 * settings["topk"] / settings["chunk"] ** 2) ** -0.25, 1, 2) if applies else 1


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
            self.velocity = self.settings["muon_momentum"] * self.velocity + u
            u = u + self.settings["muon_momentum"] * self.velocity
        close = np.zeros(u.shape, dtype=bool)
        if name == "muon" and self.hidden:
            u = reference.orthogonalised(u.reshape(len(u), -1)).reshape(u.shape)
        elif name in ("sign", "sign_adamw", "muon"):
            # Coefficients of one magnitude can cancel in the inverse DCT; any other zero is exact in fp32 too.
            inexact = (u != 0) | (self.settings["replicator"] == "demo")
            u, close = np.sign(u), inexact & (np.abs(u) < 10 * CLOSE * np.abs(u).max())
        if name.endswith("adamw"):
            (first, second), eps = self.settings["betas"], self.settings["eps"]
            self.mean, self.square = first * self.mean + (1 - first) * u, second * self.square + (1 - second) * u**2
            u = self.mean / (1 - first**self.steps) / (np.sqrt(self.square / (1 - second**self.steps)) + eps)
        return weight - lr * (gain(self.settings, u) * u + weight_decay * weight), close


class Simulation:
    """`phase` is the step of each round at which this parameter's fragment is exchanged."""

    def __init__(self, settings, weight, *, number, replicas, shard_size, hidden, phase, weight_decay):
        self.settings, self.number, self.phase, self.weight_decay = settings, number, phase, weight_decay
        self.local = "outer_lr" in settings
        self.anchor, self.outer_velocity = weight.astype(np.float64), 0
        self.weights = [self.anchor.copy() for _ in range(replicas)]
        self.momenta, self.errors = np.zeros((replicas, *weight.shape)), {}
        own_momentum = self.local or settings["replicator"] == "full"
        self.updates = [Update(settings, hidden, own_momentum) for _ in range(replicas)]
        rows = math.ceil(len(weight) / shard_size)
        self.shards = [slice(start, start + rows) for start in range(0, len(weight), rows)]
        self.shards = [slice(None)] if "chunk" in settings else self.shards  # blocks tile the whole tensor
        self.scalings = defaultdict(lambda: reference.Scaling(settings["betas"][1], settings["eps"]))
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

    def visible(self):
        """Each replica's weights as its model holds them."""
        if self.local or not self.settings.get("look_ahead"):
            return self.weights
        step = np.sign if self.settings["update"] == "sign" else np.copy
        # No row is marked before the first exchange is applied. Exact values without positions need no marks.
        marked = self.steps > self.settings["delay"] or ("rate" in self.settings and self.settings["value_bits"] == 32)
        ahead = [directions for _, directions in self.pending if marked]
        for directions in ahead if self.settings["update"] == "sign" else ():
            self.unsure_signs |= (np.abs(directions) < 10 * CLOSE * np.abs(directions).max()).any(axis=0)
        lr = self.lr * gain(self.settings, self.anchor)
        lr *= self._reach() if self.settings["update"] == "sgd" else 1
        return [w - lr * sum(step(each[1 + r]) for each in ahead) for r, w in enumerate(self.weights)]

    def finish(self):
        while self.pending:
            self._apply()
        if self.unsent:
            self._close_round()
            self._apply()

    def _reach(self):
        return np.clip(len(self.weights) / 2, 1, 2) if self.settings.get("merge_rule") == "agreement" else 1

    def _close_round(self):
        self.unsent = False
        self._send([self.anchor - weight for weight in self.weights])
        if self.settings.get("look_ahead"):  # no row is marked before the first exchange is applied
            lr = self.settings["outer_lr"] * self._reach() * (self.exchange_index > 1)
            self.guesses = [self.anchor - lr * own for own in self.pending[-1][1][1:]]
            self.weights = list(self.guesses)

    def _send(self, gradients):
        gradients = np.array(gradients, dtype=np.float64)
        for replica, (number, shard) in product(range(len(gradients)), enumerate(self.shards)):
            part = gradients[replica][shard]
            blocks = reference.blocks(part.shape, self.settings.get("chunk", 64), 1) * self.settings.get(
                "grad_scaling", 0
            )
            for block, (index, _) in enumerate(blocks):
                matrix = reference.as_matrix(part)
                matrix[index] = self.scalings[replica, number, block](matrix[index])
        self.momenta = self.settings.get("momentum_decay", 0) * self.momenta + gradients
        direction = np.zeros((1 + len(gradients), *self.anchor.shape))
        for shard in self.shards:
            parts = [momentum[shard] for momentum in self.momenta], self.unsure[shard]
            if "chunk" in self.settings:
                direction[:, shard] = send_blocks(self.settings, *parts, self.errors)
            else:
                direction[:, shard] = send_samples(self.settings, *parts, self.exchange_index, self.number)
        self.exchange_index += 1
        self.pending.append((self.steps + self.settings["delay"], direction))

    def _update(self, replica, direction):
        update = self.updates[replica]
        self.weights[replica], close = update(self.weights[replica], direction, self.lr, self.weight_decay)
        self.unsure_signs |= close
        if update.hidden and self.settings["update"] == "muon" and not self.local:
            self.unsure_signs |= self.unsure.any()

    def _apply(self):
        _, (u, *_) = self.pending.pop(0)
        if not self.local:
            for replica in range(len(self.weights)):
                self._update(replica, u)
            return
        self.outer_velocity = self.settings["outer_momentum"] * self.outer_velocity + u
        self.anchor = self.anchor - self.settings["outer_lr"] * (
            u + self.settings["outer_momentum"] * self.outer_velocity
        )
        if self.unsent and self.settings.get("look_ahead"):
            self.weights = [self.anchor + own - guess for own, guess in zip(self.weights, self.guesses, strict=True)]
            return
        self.weights = [(weight + self.anchor) / 2 if self.unsent else self.anchor.copy() for weight in self.weights]
